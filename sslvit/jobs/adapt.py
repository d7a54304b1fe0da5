"""`sslvit adapt`: the size to train the start at, and which of its blocks."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from sslvit.backbones.spec import Size
from sslvit.jobs import planning
from sslvit.jobs.command import Command
from sslvit.jobs.measuring import Bench
from sslvit.jobs.planning import Measurements, ModelCost, Plan, Planner
from sslvit.run.config import RunConfig, load_config
from sslvit.runtime import yaml_config

_ENOUGH_VIEWS = 2500  # to train on. Past that, a larger size gains more than further steps.
_MOST_EPOCHS = 100
_TRAINED_SHARE = 1 / 3  # of the blocks
_BATCH = 32  # images, which is as many as the recipe's loss compares


class Training(NamedTuple):
    """How the start is trained, at any size."""

    blocks: int | None  # None trains the patch embedding too
    why: str
    passes: float  # the forward passes that training on an image is worth
    stretch: bool = False
    size_is_given: bool = False


@dataclass(frozen=True, kw_only=True)
class AdaptPlan(Plan):
    least_steps, steps_at_full_rate = 20, 128  # a longer run would forget its start

    trained_blocks: int | None
    stretch: bool

    def _own_settings(self, recipe: RunConfig) -> RunConfig:
        changed = replace(recipe.backbone, trained_blocks=self.trained_blocks, stretch=self.stretch)
        return replace(recipe, backbone=changed)


class Adapt(Command):
    name, Plan, trains_the_start = "adapt", AdaptPlan, True

    def recipe(self, start: str, settings: list[str]) -> RunConfig:
        return load_config(yaml_config.recipes()["adapt"], [*settings, f"backbone.weights={start}"])

    def measure(self, bench: Bench, size: Size | None) -> tuple[Measurements, Planner]:
        start, bands = bench.start.own, bench.start.bands_in_training
        depth = len(start.blocks())
        blocks, share = math.ceil(_TRAINED_SHARE * depth) or None, _TRAINED_SHARE
        why = f"the last {blocks} of {depth} blocks, to match two views of an image."
        if bands not in (1, 3, start.spec.channels):
            blocks, share = None, 1
            why = f"everything, since the patch embedding must learn to read {bands} bands."
        # There are two views, each of half the patches or of all. Backward takes twice as long.
        passes = (1 if start.drops_patches else 2) * (1 + 2 * share)
        training = Training(blocks, why, passes, bench.start.stretched, bool(size))
        return bench.measure(size), partial(plan, training)


def plan(training: Training, measured: Measurements, seconds: float) -> AdaptPlan:
    """Take the largest size at which the budget trains on enough images."""
    machine, most = measured.machine, _MOST_EPOCHS * measured.images

    def time_for(size: ModelCost) -> float:
        return planning.training_seconds(measured, size, size, seconds)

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
    size = planning.first_that(measured.options, lambda size: views(size) >= enough)
    why = "the largest that the time allows"
    if size == measured.options[0]:
        why = "as asked" if training.size_is_given else "the largest that suits the start"
    batch = planning.batch_size(machine, views(size), measured.images, _BATCH)
    if _BATCH < batch < _BATCH * machine.ranks:  # which would leave some ranks without a pass
        batch = planning.batch_size(machine, views(size), measured.images, _BATCH * machine.ranks)
    return AdaptPlan(
        trained=size,
        start=size,
        batch_size=batch,
        steps=planning.steps(views(size), batch, time_for(size)),
        most_steps=most // batch,
        workers=workers(size),
        reasons={"Size": "{}x{} px; {}.".format(*size.image_size, why), "Trained": training.why},
        trained_blocks=training.blocks,
        stretch=training.stretch,
    )
