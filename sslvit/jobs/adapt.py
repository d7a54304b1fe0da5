"""`sslvit adapt`: trains the last blocks of a pretrained model further, without labels."""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple

from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import Size
from sslvit.data.sources.streamed import StreamedTars
from sslvit.features import graph
from sslvit.interchange.load import load_weights
from sslvit.jobs import planning
from sslvit.jobs.base import Job, Role
from sslvit.jobs.planning import JobPlan, Measurements, ModelCost, Planner
from sslvit.jobs.profiling import Profiler
from sslvit.jobs.result import NOT_SCORED, JobResult
from sslvit.objectives.neighbours import MASKED_UNTIL, NeighboursConfig
from sslvit.run.config import RunConfig, load_config
from sslvit.runtime import yaml_config

_ENOUGH_VIEWS = 2500  # to train on. Past that, a larger size gains more than further steps.
_MOST_EPOCHS = 100
_TRAINED_SHARE = 1 / 3  # of the blocks
_BATCH = 32  # images, which is as many as InfoNCE compares
_BANK_SHARE = 0.3  # of the training time, at most


class Training(NamedTuple):
    """How the pretrained model is trained, at any size."""

    blocks: int | None  # None trains the patch embedding too
    why: str  # what is trained, in words for the report
    passes: float  # the forward passes that training on an image is worth
    stretch: bool = False
    size_is_given: bool = False
    has_bank: bool = False


@dataclass(frozen=True, kw_only=True)
class AdaptPlan(JobPlan):
    least_steps, steps_at_full_rate = 20, 128  # a longer run would forget its pretraining

    trained_blocks: int | None
    stretch: bool
    bank_size: int | None = None  # None trains by InfoNCE

    def _with_job_settings(self, recipe: RunConfig) -> RunConfig:
        if self.bank_size:
            ours = load_config(yaml_config.recipes()["adapt_neighbours"])
            recipe = replace(recipe, objective=ours.objective, optim=ours.optim, train=ours.train)
            recipe = recipe.with_settings({"objective.bank_size": self.bank_size})
        changed = replace(recipe.backbone, trained_blocks=self.trained_blocks, stretch=self.stretch)
        return replace(recipe, backbone=changed)


class AdaptJob(Job):
    name, Plan = "adapt", AdaptPlan
    baseline, trained = Role("start", "pretrained model"), Role("adapted", "adapted model")
    headlines: ClassVar = {
        "better": "Better: the adapted model beats the pretrained one at its best size.",
        "cannot tell": "Cannot tell whether adapting helped, so the pretrained model is kept.",
        "worse": "Worse: adapting did not help, so the pretrained model is kept.",
        "split": "Split: adapting won by one method and lost by the other, so it is not kept.",
        NOT_SCORED: "Not scored: without labels, nothing shows whether adapting helped.",
    }

    def load(self, model: str | Path) -> Backbone:
        return load_weights(model)

    def remarks(self, result: JobResult) -> list[str]:
        kept = "Adapting can do harm, so the pretrained model is kept. The adapted one is in run/."
        return [kept] if result.verdict == NOT_SCORED and not result.models[-1].winner else []

    def recipe(self, pretrained: str, settings: list[str]) -> RunConfig:
        settings = [*settings, f"backbone.weights={pretrained}"]
        return load_config(yaml_config.recipes()["adapt"], settings)

    def measure(self, profiler: Profiler, size: Size | None) -> tuple[Measurements, Planner]:
        model, bands = profiler.pretrained.own, profiler.pretrained.bands_in_training
        depth = len(model.blocks())
        blocks, share = math.ceil(_TRAINED_SHARE * depth) or None, _TRAINED_SHARE
        last, stretch = f"the last {blocks} of {depth} blocks", profiler.pretrained.stretched
        # The start's neighbours could teach nothing of new bands, and a stream cannot be sampled.
        has_bank = bool(model.middle_dim) and not profiler.pretrained.has_new_bands
        has_bank &= not isinstance(profiler.data, StreamedTars)
        aim = "draw neighbours together" if has_bank else "match two views of an image"
        why = f"{last}, to {aim}."
        if profiler.pretrained.has_new_bands:
            blocks, share = None, 1
            why = f"everything, since the patch embedding must learn to read {bands} bands."
        whole = 1 + 2 * share  # backward takes twice as long as forward
        if has_bank:  # the start sees one view, and the student some of another's patches
            masked = MASKED_UNTIL * NeighboursConfig.mask_ratio * model.drops_patches
            passes = 1 + whole * (1 - masked)
        else:  # there are two views, each of half the patches or of all
            passes = whole * (1 if model.drops_patches else 2)
        training = Training(blocks, why, passes, stretch, bool(size), has_bank)
        return profiler.measure(size), partial(plan, training)


def plan(training: Training, measured: Measurements, seconds: float) -> AdaptPlan:
    """Take the largest size at which the budget trains on enough images."""
    machine, most = measured.machine, _MOST_EPOCHS * measured.images

    def bank(size: ModelCost) -> int:
        left = planning.training_seconds(measured, size, size, seconds)
        afforded = int(_BANK_SHARE * left / measured.embedding(size, measured.decoding))
        return min(afforded, measured.images, graph.MOST_IMAGES) * training.has_bank

    def time_for(size: ModelCost) -> float:
        embedding = bank(size) * measured.embedding(size, measured.decoding)
        return planning.training_seconds(measured, size, size, seconds) - embedding

    def network(size: ModelCost) -> float:
        # Each forward pass takes only the images that the loss compares.
        return max(training.passes / size.images_per_second, 1 / (_BATCH * planning.MOST_PASSES))

    def workers(size: ModelCost) -> int:
        return planning.loader_workers(machine, network(size), measured.decoding)

    def views(size: ModelCost) -> float:
        each = machine.seconds_per_image(network(size), measured.decoding, workers(size))
        return min(time_for(size) / each, most)

    # Where loading is the limit, a smaller size would hardly allow more.
    enough = min(_ENOUGH_VIEWS, most, views(measured.options[-1]) * 0.75)
    size = planning.first_fitting(measured.options, lambda size: views(size) >= enough)
    why = "the largest that the time allows"
    if size == measured.options[0]:
        suits = "the largest that suits the pretrained model"
        why = "as asked" if training.size_is_given else suits
    batch = planning.batch_size(machine, views(size), measured.images, _BATCH)
    if _BATCH < batch < _BATCH * machine.ranks:  # which would leave some ranks without a pass
        batch = planning.batch_size(machine, views(size), measured.images, _BATCH * machine.ranks)
    reasons = {"Size": "{}x{} px; {}.".format(*size.image_size, why), "Trained": training.why}
    if bank(size):
        reasons["Neighbours"] = f"among {bank(size):,} of the {measured.images:,} images."
    return AdaptPlan(
        trained=size,
        pretrained=size,
        batch_size=batch,
        steps=planning.steps(views(size), batch, time_for(size)),
        most_steps=most // batch,
        workers=workers(size),
        reasons=reasons,
        trained_blocks=training.blocks,
        stretch=training.stretch,
        bank_size=bank(size) or None,
    )
