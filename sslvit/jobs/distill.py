"""`sslvit distill`: plans the student's size, the teacher's, and whether to cache the teacher."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import timm

from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import Size
from sslvit.data.sources.source import Source, Subset
from sslvit.errors import InputError, require, suggestion
from sslvit.interchange.locate import locate
from sslvit.jobs import planning
from sslvit.jobs.base import Job, Role
from sslvit.jobs.planning import JobPlan, Measurements, ModelCost, Planner
from sslvit.jobs.profiling import Profiler
from sslvit.jobs.result import NOT_SCORED, JobResult, Outcome
from sslvit.objectives import distill
from sslvit.objectives.base import Frozen
from sslvit.run import assembly
from sslvit.run.config import RunConfig, load_config
from sslvit.runtime import yaml_config
from sslvit.runtime.console import quiet

_SMALL = {"vit": "eurosat/distill_vit", "swin": "eurosat/distill_swin"}
_PRETRAINED_LR = 3e-4  # a tenth of a fresh model's
_SIDES = (224, 128, 64, 32)  # of a student that is built to suit
_MOST_ENLARGED = 1.15  # times the images' own side
_ENOUGH_VIEWS = 30_000  # to train on. A smaller student is chosen to allow them.
_ENOUGH_TARGETS = 5000  # images that the teacher sees. It runs at a smaller size to allow them.
_FEWEST_TARGETS = 64  # that are worth a cache
_MOST_EPOCHS = 400
_TEACHER_SHARE = 0.45  # of the training time, at most, goes into filling the cache
_BATCH = {"cached": 128, "live": 32}
_FEWEST_STEPS, _SMALLEST_BATCH = 1000, 16  # a short run trades its batch for steps


class Student(NamedTuple):
    """A student at one size."""

    cost: ModelCost
    family: str
    patch_size: int | None  # if it is built to suit the images
    visible: float  # the share of its patches that it sees, with cached targets
    cacheable: int  # images, for whose targets the cache has room


@dataclass(frozen=True, kw_only=True)
class DistillPlan(JobPlan):
    least_steps, steps_at_full_rate = 100, 2000

    patch_size: int | None
    targets: str  # "cached" or "live"
    images: int | None  # to train on, if not all

    def training_set(self, images: Source) -> Source:
        return images if self.images is None else Subset(images, images.pick(self.images))

    def _with_job_settings(self, recipe: RunConfig) -> RunConfig:
        changes: dict[str, Any] = {"teacher_size": list(self.pretrained.image_size)}
        if self.targets == "live":  # the student's work is the lesser part, and crops give variety
            changes |= {"mask_ratio": 0.0, "crop_area": [0.25, 1.0]}
        objective = replace(recipe.objective, **changes | {"targets": self.targets})
        backbone = replace(recipe.backbone, patch_size=self.patch_size)
        return replace(recipe, objective=objective, backbone=backbone)


@dataclass
class DistillJob(Job):
    name, Plan = "distill", DistillPlan
    baseline, trained = Role("teacher", "teacher"), Role("student", "student")
    headlines: ClassVar = {
        "better": "Better: the student beats its teacher at the teacher's best size.",
        "cannot tell": "Cannot tell whether the student or its teacher is more accurate.",
        "worse": "Worse: the student is less accurate than its teacher.",
        "split": "Split: the student wins by one method, and its teacher by the other.",
        NOT_SCORED: "Not scored: without labels, nothing shows how good the student is.",
    }
    student: str

    def flags(self) -> dict[str, str]:
        return {"--student": self.student}

    def keeps_trained(self, outcome: Outcome) -> bool:
        return True  # a student is wanted for its size

    def remarks(self, result: JobResult) -> list[str]:
        *teachers, student = (row.cost for row in result.models)
        best = teachers[result.best_baseline]
        speed = student.images_per_second / best.images_per_second
        text = f"The student has {speed:,.1f} times the speed of the teacher at "
        text += best.describe_input()
        if best.parameters and student.parameters:
            text += f", and {student.parameters / best.parameters:.0%} of its parameters"
        return [f"{text}."]

    def recipe(self, pretrained: str, settings: list[str]) -> RunConfig:
        name = self.student.strip().lower()
        recipe = yaml_config.recipes()[_SMALL.get(name, "distill_vit_t")]
        # The student sees all of an image, as the teacher does when its features are cached.
        settings = [*settings, f"objective.teacher={pretrained}", "backbone.stretch=true"]
        config = load_config(recipe, settings)
        if name in _SMALL:
            return config
        require(name, "--student is empty. Name vit, swin, one of timm's architectures or a MODEL.")
        backbone = replace(config.backbone, pool=None, image_size=None)
        if name in timm.list_models():
            return replace(config, backbone=replace(backbone, name=name))
        try:
            locate(self.student)
        except InputError as error:
            raise InputError(
                f"--student {self.student} is not vit, swin or one of timm's architectures."
                f"{suggestion(name, [*_SMALL, *timm.list_models()])} Nor is it a MODEL: {error}"
            ) from None
        optim = replace(config.optim, lr=_PRETRAINED_LR, freeze_backbone=0.1, head_lr_scale=10)
        return replace(config, backbone=replace(backbone, weights=self.student), optim=optim)

    def measure(self, profiler: Profiler, size: Size | None) -> tuple[Measurements, Planner]:
        planner = self.planner(profiler, size)
        return profiler.measure(), planner

    def planner(
        self, profiler: Profiler, size: Size | None
    ) -> Callable[[Measurements, float], DistillPlan]:
        """Time the students that there are to choose from."""
        # Other students have a size and patches of their own.
        suited = bool(profiler.recipe.backbone.patch_size)
        masks = bool(profiler.split and profiler.split.train.task.dense)
        sizes: list[Size | None] = [size]
        if suited and not size:
            fitting = [side for side in _SIDES if side <= _MOST_ENLARGED * profiler.side]
            sizes = [(side, side) for side in fitting or _SIDES[-1:]]
        students, config = [], profiler.recipe.objective
        assert isinstance(config, distill.DistillConfig)
        # For masks, a smaller size would have as fine a grid, and save nothing.
        for each in sizes[:1] if masks else sizes:
            patch = _patch_size(min(each), masks) if each and suited else None
            model = _build_student(profiler, each, patch)
            objective = distill.Distill(config, model, Frozen(profiler.pretrained.own))
            cost, room = profiler.cost_of(model), objective.cacheable_images()
            students.append(Student(cost, model.family, patch, objective.visible.share, room))
        why = "as asked" if size else "to suit the images" if suited else "its own"
        return partial(plan, students, why)


def plan(students: list[Student], why: str, measured: Measurements, seconds: float) -> DistillPlan:
    """Take the largest student that gets enough views. `why` says how the first was found."""
    plans = [_plan_for(student, measured, seconds) for student in students]
    views = [each.steps * each.batch_size for each in plans]
    # Where loading or the limit on epochs decides, a smaller student would hardly get more.
    enough = min(_ENOUGH_VIEWS, 0.75 * max(views))
    merits = [(each.is_long_enough, n >= enough) for each, n in zip(plans, views, strict=True)]
    chosen = merits.index(max(merits))
    cost, family = students[chosen][:2]
    millions, (height, width) = (cost.parameters or 0) / 1e6, cost.image_size
    why = "the largest size that the time allows" if chosen else why
    words = f"a {family} of {millions:.2g}M parameters at {height}x{width} px; {why}."
    return replace(plans[chosen], reasons={"Student": words} | plans[chosen].reasons)


def _plan_for(student: Student, measured: Measurements, seconds: float) -> DistillPlan:
    """Take the largest teacher that sees enough images, and leaves time for enough steps."""
    cacheable = 0 if measured.streamed else min(measured.images, student.cacheable)
    may_cache = cacheable >= min(measured.images, _FEWEST_TARGETS)

    def seen_by(teacher: ModelCost) -> int:
        """Count the images that a teacher has time for. A live one has nearly all the time."""
        left = planning.training_seconds(measured, teacher, student.cost, seconds)
        share = _TEACHER_SHARE if may_cache else 1
        return int(share * left / measured.embedding(teacher, measured.decoding))

    def with_teacher(teacher: ModelCost) -> DistillPlan:
        return _plan_with(student, teacher, min(seen_by(teacher), cacheable), measured, seconds)

    # Where loading is the limit, a smaller size would hardly allow more.
    most_seen = seen_by(measured.options[-1])
    enough = max(0.75 * most_seen, min(most_seen, _FEWEST_TARGETS))
    enough = min(enough, _ENOUGH_TARGETS, cacheable if may_cache else math.inf)

    def suffices(teacher: ModelCost) -> bool:
        return seen_by(teacher) >= enough and with_teacher(teacher).is_long_enough

    return with_teacher(planning.first_fitting(measured.options, suffices))


def _plan_with(
    student: Student, teacher: ModelCost, count: int, measured: Measurements, seconds: float
) -> DistillPlan:
    """Choose between a live teacher, and its cached features of `count` images."""
    machine, total, decoding = measured.machine, measured.images, measured.decoding
    left = planning.training_seconds(measured, teacher, student.cost, seconds)
    forward = 1 / student.cost.images_per_second

    def trained_on(images: int, network: float, seconds: float, targets: str) -> DistillPlan:
        # A small student takes about a third of its time for cropping and for reading targets.
        loading = decoding + (forward * student.visible if machine.on_cpu else 0)
        workers = planning.loader_workers(machine, network, loading)
        each, most = machine.seconds_per_image(network, loading, workers), _MOST_EPOCHS * images
        views = min(seconds / each, most)
        least = int(np.clip(views // _FEWEST_STEPS, _SMALLEST_BATCH, _BATCH[targets]))
        batch = planning.batch_size(machine, views, images, least)
        return DistillPlan(
            trained=student.cost,
            pretrained=teacher,
            batch_size=batch,
            steps=planning.steps(views, batch, seconds),
            most_steps=most // batch,
            workers=workers,
            patch_size=student.patch_size,
            targets=targets,
            images=images if targets == "cached" else None,
        )

    best = trained_on(total, 1 / teacher.images_per_second + 3 * forward, left, "live")
    how = "live, since a cache needs sslvit index" if measured.streamed else "live, for every view"
    if count >= min(total, _FEWEST_TARGETS):
        left -= count * measured.embedding(teacher, decoding)
        # Besides the visible patches, a step costs about one forward pass.
        cached = trained_on(count, (3 * student.visible + 1) * forward, left, "cached")
        doubles = cached.steps * cached.batch_size >= 2 * best.steps * best.batch_size
        if (cached.is_long_enough, doubles) > (best.is_long_enough, False):
            best, how = cached, f"cached, for {count:,} of the {total:,} images"
    why = "suits it" if teacher == measured.options[0] else "the time allows"
    size = "at {}x{} px; the largest that {}.".format(*teacher.image_size, why)
    return replace(best, reasons={"Teacher": size, "Its features": f"{how}."})


def _build_student(profiler: Profiler, size: Size | None, patch_size: int | None) -> Backbone:
    recipe = profiler.recipe
    backbone = replace(recipe.backbone, image_size=size and list(size), patch_size=patch_size)
    with quiet():  # the run prints all that again
        return assembly.build_backbone(replace(recipe, backbone=backbone), profiler.data.preview())


def _patch_size(side: int, masks: bool) -> int:
    """Return a patch size that gives about 8 patches to a side, or 16 for masks."""
    wanted = side / (16 if masks else 8)
    return max(size for size in (4, 8, 16) if size <= max(wanted, 4))
