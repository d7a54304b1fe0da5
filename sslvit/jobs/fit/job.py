"""What `sslvit fit` tries on given images and labels, and how it words the outcome."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar

from sslvit import tasks
from sslvit.backbones.base import Backbone
from sslvit.backbones.build import check_head
from sslvit.backbones.spec import Size
from sslvit.data.sources.source import Source
from sslvit.errors import require
from sslvit.interchange.load import load_weights
from sslvit.jobs.base import Job, Role
from sslvit.jobs.distill import DistillJob, DistillPlan
from sslvit.jobs.fit.comparison import may_keep
from sslvit.jobs.fit.plan import FitPlan, StudentPlanner, Training, plan
from sslvit.jobs.planning import JobPlan, Measurements, Planner
from sslvit.jobs.pretrained import Pretrained
from sslvit.jobs.profiling import Profiler, median_side
from sslvit.jobs.result import HEAD, JobResult, Outcome
from sslvit.objectives.classify import ClassifyConfig
from sslvit.run.config import RunConfig, load_config
from sslvit.runtime import yaml_config

FINE_TUNED = Role("finetuned", "fine-tuned model")
SELF_TRAINED = Role("selftrained", "self-trained model")
_SIZES = 1.5, 1, 0.75, 0.625, 0.5, 0.375, 0.25  # as shares of the pretrained model's own
_AMPLE = 0.45  # such a share too
_PATCH_WEIGHT = 0.5  # A student's head reads only the pooled features.
_MANY_LABELS = 1000  # with fewer, training the early blocks costs time and gains nothing
_MOST_PARAMETERS, _STUDENT_WIDTH = 2_000_000, 128


class FitJob(Job):
    name, recipe_name = "fit", "finetune/few_labels"
    Plan: ClassVar[type[JobPlan]] = FitPlan
    baseline, trained = Role("probe", "probe"), FINE_TUNED
    headlines: ClassVar = {
        "better": "Better: fine-tuning beats the probe of the pretrained model at its best size.",
        "cannot tell": "Cannot tell from these labels whether fine-tuning beats the probe.",
        "worse": "Worse: fine-tuning did not help, so the probe is handed over.",
    }

    def flags(self) -> dict[str, str]:
        return {"--small": "no"}

    def title_of(self, key: str) -> str:
        return dict([self.baseline, FINE_TUNED, SELF_TRAINED, self.trained])[key]

    def load(self, model: str | Path) -> Backbone:
        backbone = load_weights(model)
        check_head(backbone, on_patches=False)
        return backbone

    def recipe(self, pretrained: str, settings: list[str]) -> RunConfig:
        settings = [*settings, f"backbone.weights={pretrained}", "data.calibration_fraction=0"]
        return load_config(yaml_config.recipes()[self.recipe_name], settings)

    def measure(self, profiler: Profiler, size: Size | None) -> tuple[Measurements, Planner]:
        assert profiler.split
        pretrained, train = profiler.pretrained, profiler.split.train
        sizes, why = ([size], "as asked") if size else _sizes(pretrained, train.source)
        assert isinstance(profiler.recipe.objective, ClassifyConfig)
        training = training_of(profiler, why, profiler.recipe.objective.mask_ratio)
        student = self._student(profiler)
        return profiler.measure(*sizes), partial(plan, training, student)

    def _student(self, profiler: Profiler) -> StudentPlanner | None:
        return None

    def keeps_trained(self, outcome: Outcome) -> bool:
        return may_keep(outcome.tests[HEAD])

    def remarks(self, result: JobResult) -> list[str]:
        lines = []
        if result.verdict == "cannot tell":
            lines.append(
                f"The {self.title_of(result.winner.model)} is handed over: it is usually better."
                if result.winner.model != self.baseline.key
                else "The probe is far enough ahead to be the better bet, so it is handed over."
            )
        return lines + _what_the_pool_added(result) + _whose_estimate(result) + _by_chance(result)


class SmallFitJob(FitJob):
    """`sslvit fit --small`, which distils the fine-tuned model into a student."""

    trained = DistillJob.trained
    headlines: ClassVar = {
        "better": "Better: the student beats the probe of the pretrained model at its best size.",
        "cannot tell": "Cannot tell from these labels whether the student beats the probe.",
        "worse": "Worse: the student is less accurate than the probe of the pretrained model.",
    }

    def flags(self) -> dict[str, str]:
        return {"--small": "yes"}

    def keeps_trained(self, outcome: Outcome) -> bool:
        return True  # a student is wanted for its size

    def remarks(self, result: JobResult) -> list[str]:
        teacher, student = (row.cost for row in result.models[-2:])
        speed = student.images_per_second / teacher.images_per_second
        lines = [f"The student has {speed:,.1f} times the speed of its teacher, finetuned/."]
        if result.test_set and result.test_set.cross_validated:
            lines.append(
                "The student's score is a cautious one. Its teacher learned all labels, so each "
                "image counts by the worse of the student and the fold's model that never saw it. "
                "For the student's own score, give other labelled images as --val."
            )
        return lines + _by_chance(result)

    def _student(self, profiler: Profiler) -> StudentPlanner:
        assert profiler.split
        recipe = student_recipe(profiler.recipe, str(profiler.pretrained.model))
        planner = DistillJob("vit").planner(replace(profiler, recipe=recipe, split=None), None)
        outputs = len(profiler.split.train.task.outputs)

        def checked(measured: Measurements, seconds: float) -> DistillPlan:
            found = planner(measured, seconds)
            parameters = (found.trained.parameters or 0) + outputs * (_STUDENT_WIDTH + 1)
            require(
                parameters < _MOST_PARAMETERS,
                f"With {outputs:,} outputs and these bands, the student has {parameters:,} "
                "parameters, and --small promises under 2M. Leave it out, or use sslvit distill.",
            )
            return found

        return checked


def student_recipe(recipe: RunConfig, teacher: str) -> RunConfig:
    """Return the config of the student's run, which lies beside that of `recipe`."""
    settings = [f"output_dir={recipe.folder.path.with_name('student')}", f"seed={recipe.seed}"]
    settings.append(f"objective.patch_weight={_PATCH_WEIGHT}")
    student = DistillJob("vit").recipe(teacher, settings)
    return student.with_settings({"data.train": recipe.data.train, "data.bands": recipe.data.bands})


def _sizes(pretrained: Pretrained, images: Source) -> tuple[list[Size], str]:
    """Return the sizes to train at, largest first, and the reason for the first."""
    own, aspect = pretrained.own.image_size, pretrained.aspect_for(images)
    scale = median_side(images) / math.sqrt(math.prod(own))
    largest, why = 1.0, "as large as the pretrained model's own"
    if scale >= _SIZES[0]:
        largest, why = _SIZES[0], "above the pretrained model's own, since the images are larger"
    for shape in (aspect, None) if aspect else (None,):
        sizes = [pretrained.scaled(share, shape) for share in _SIZES if share <= largest]
        if found := [size for size in sizes if size]:
            return found, why + (", in the images' shape" if shape else "")
    return [own], "the only one that the pretrained model takes"


def training_of(profiler: Profiler, why_size: str, mask_ratio: float = 0) -> Training:
    assert profiler.split
    pretrained, train = profiler.pretrained, profiler.split.train
    model, measures = pretrained.own, train.targets.kind == "numbers"
    depth, blocks, share = len(model.blocks()), None, 1.0
    if pretrained.has_new_bands:
        bands = pretrained.bands_in_training
        why = f"everything, since the patch embedding must learn to read {bands} bands."
    elif measures:
        why = "everything, which measurements gain from."
    elif len(train) >= _MANY_LABELS or depth < 2:
        why = "everything, since there are labels enough."
    else:
        blocks, share = math.ceil(depth / 2), 0.5
        why = f"the last {blocks} of {depth} blocks; with few labels, more gain nothing."
    return Training(
        blocks,
        why,
        passes=1 + 2 * share,  # backward takes twice as long as forward
        patch_size=model.stride,
        mask_ratio=mask_ratio if model.drops_patches and not measures else 0,
        ample_area=_AMPLE**2 * math.prod(model.image_size),
        has_new_bands=pretrained.has_new_bands,
        has_groups=any(train.source.groups() or ()),
        has_classes=train.targets.kind == "classes",
        why_size=why_size,
        labels_are_of_data=train.source.name == profiler.data.name,
    )


def _what_the_pool_added(result: JobResult) -> list[str]:
    if not (result.pool and result.metric):
        return []
    pool, metric = result.pool, tasks.by_metric(result.metric).metrics[0]
    text = (
        f"Self-training on {pool.learned:,} unlabelled images took the score from "
        f"{metric.format(pool.alone)} to {metric.format(pool.with_pool)} (p = {pool.p:.2g})."
    )
    if foreign := pool.images - pool.learned:
        text += f" It left out {foreign:,} more, which are unreadable or unlike all labelled ones."
    if not pool.kept:
        text += " That is likely harm, so the labels alone count."
    return [text]


def _by_chance(result: JobResult) -> list[str]:
    if not (drawn := result.by_chance):
        return []
    chosen = "Most of the scored images were chosen by sslvit select, and are no fair sample."
    if not (drawn.metric and drawn.interval) or drawn.score is None:
        return [f"{chosen} Too few were drawn at random to say what new images will score."]
    metric = tasks.by_metric(drawn.metric).metrics[0]
    low, high = (metric.format(end, unit="") for end in drawn.interval)
    return [
        f"{chosen} On the {drawn.images:,} that it drew at random, {metric.title} is "
        f"{metric.format(drawn.score)}. On new images, expect {low} to {high} (95% interval)."
    ]


def _whose_estimate(result: JobResult) -> list[str]:
    """Say whether the score is that of the very model that is handed over."""
    test = result.test_set
    if not (test and test.cross_validated):
        return ["The scores belong to the very models, which saw no label of --val."]
    is_trained = result.winner.model != FitJob.baseline.key
    if is_trained and result.images < test.labelled:
        return ["The score belongs to the model that is handed over, which never saw those images."]
    learned = "that part too" if test.probed and not is_trained else "all"
    return [
        "The scores belong to models that each learned without a part of the labels. The one that "
        f"is handed over learned from {learned}, so it is likely a little better."
    ]
