"""`sslvit distill`: the student's size, the teacher's, and how often the teacher runs."""

import io
import math
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from sslvit.adapting.plans.base import RUN_AT, Cost, Plan, Setting
from sslvit.adapting.start import Start
from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import Size
from sslvit.data.loading.order import Ints
from sslvit.data.sources.source import Source
from sslvit.data.sources.subset import Subset
from sslvit.evaluation import speed
from sslvit.evaluation.features import ample_resolution, decoder_for
from sslvit.objectives.distill import Distill, DistillConfig
from sslvit.objectives.parts.frozen import Frozen
from sslvit.run import assembly, teaching
from sslvit.run.config import RunConfig
from sslvit.runtime import hardware, seeds

_SIDES = (224, 128, 64, 32)  # of a student that is built to suit
_MOST_ENLARGED = 1.15  # times the images' own side
_ENOUGH_VIEWS = 30_000  # to train on. A smaller student is chosen to allow them.
_ENOUGH_TARGETS = 5000  # images that the teacher sees. It runs at a smaller size to allow them.
_TEACHER_SHARE = 0.45  # of the training time, at most, goes into filling the cache
_MOST_STEPS_A_SECOND = 50  # however small the student, a GPU's kernels take time to launch
_FEWEST_SHARDS = 8
_BATCH = {"cached": 128, "live": 32}
_FEWEST_STEPS, _SMALLEST_BATCH = 1000, 16  # a short run trades its batch for steps


@dataclass(frozen=True)
class Distilling(Plan):
    command = "distill"
    steps_at_full_rate = 2000

    patch_size: int | None
    teacher_size: list[int]
    targets: str
    images: int | None  # to train on, if not all
    workers: int | None

    @classmethod
    def make(cls, setting: Setting) -> Self:
        seconds, total = setting.training_seconds, len(setting.images)
        student, cost, why_student = _student(setting)
        size, why_size = _teacher_size(setting)
        teacher, recipe = setting.start.at(size), setting.recipe.objective
        assert isinstance(recipe, DistillConfig)
        objective = Distill(recipe, student, Frozen(teacher))

        # All in images per second. Large files can take longer to decode than to learn from.
        decoder = decoder_for(teacher, setting.images, ample_resolution(teacher))
        decoded = speed.decoded_per_second(setting.images, decoder)
        learned = _views_per_second(cost, objective.visible.share)
        workers = _workers(setting, learned / decoded)
        loaded = decoded * max(workers, 1)
        rate, learned = min(setting.start_speed(size), loaded), min(learned, loaded)

        live = seconds / (1 / rate + 3 / cost["images_per_second"])  # views
        images = min(total, int(_TEACHER_SHARE * seconds * rate), teaching.room_for(objective))
        views = (seconds - images / rate) * learned
        targets, why = "cached", f"cached, for {images:,} of the {total:,} images"
        if setting.streamed:
            targets, why, views = "live", "live, since a cache needs sslvit index", live
        elif images < 2 or views < 2 * live or not teaching.worth_caching(seconds * rate / images):
            targets, why, views, images = "live", "live, for every view", live, total

        symmetries = setting.symmetries()
        wanted = np.clip(views / setting.ranks // _FEWEST_STEPS, _SMALLEST_BATCH, _BATCH[targets])
        batch = setting.batch_size(views, images, int(wanted))
        views = min(views, batch * _MOST_STEPS_A_SECOND * seconds / setting.ranks)
        reasons = {
            "Student": why_student,
            "Teacher": "at {}x{} px; {}.".format(*size, why_size),
            "Its features": f"{why}. The student trains on about {round(views, -2):,.0f} views.",
        }
        return cls(
            *setting.contest(size, trained=cost),
            turns=symmetries.turns,
            flip=symmetries.flip,
            batch_size=batch,
            steps=math.ceil(views / batch),
            reasons=reasons | symmetries.reasons,
            patch_size=student.patch_size if setting.recipe.backbone.patch_size else None,
            teacher_size=list(size),
            targets=targets,
            images=None if targets == "live" else images,
            workers=workers if targets == "cached" else None,
        )

    def training_set(self, images: Source) -> Source:
        return images if self.images is None else Subset(images, _some(images, self.images))

    def as_scored(self, trained: Backbone, start: Start) -> Backbone:
        return trained

    def applied_to(self, recipe: RunConfig, minutes: float) -> RunConfig:
        changes = {"teacher_size": self.teacher_size, "targets": self.targets}
        if self.targets == "live":  # the student's work is the lesser part, and crops give variety
            changes |= {"mask_ratio": 0.0, "crop_area": [0.25, 1.0]}  # type: ignore[dict-item]
        objective = replace(recipe.objective, **changes)  # type: ignore[arg-type]
        backbone = replace(recipe.backbone, patch_size=self.patch_size)
        data = replace(recipe.data, workers=self.workers)
        recipe = replace(recipe, objective=objective, backbone=backbone, data=data)
        return super().applied_to(recipe, minutes)


def _some(images: Source, count: int) -> Ints:
    if not images.is_fetched:
        return np.sort(images.spread(count))
    # A choice from all over would fetch every shard, and the first ones may hold a single class.
    sizes = np.array(images.shard_sizes)
    shards = np.argsort([seeds.derive("distill", shard) >> 1 for shard in range(len(sizes))])
    enough = max(_FEWEST_SHARDS, np.searchsorted(sizes[shards].cumsum(), count) + 1)
    pool = np.flatnonzero(np.isin(np.arange(len(sizes)), shards[:enough]).repeat(sizes))
    return pool[np.arange(count) * len(pool) // count]


def _workers(setting: Setting, busy: float) -> int:
    """Decoding for the student would keep `busy` cores at work."""
    device, spare = setting.extractor.world.device, hardware.cores() - 1
    if device.type != "cpu":
        return hardware.default_workers(device)
    # So small a student spends a third of its time on loading, or more.
    return min(spare, max(math.ceil(spare / 3), round(hardware.cores() * busy / (1 + busy))))


def _views_per_second(student: Cost, share: float) -> float:
    """In training, on that share of its patches. The rest of a step costs about one pass more."""
    return student["images_per_second"] / (3 * share + 1)


def _student(setting: Setting) -> tuple[Backbone, Cost, str]:
    suited = bool(setting.recipe.backbone.patch_size)  # others have a size and patches of their own
    options: list[Size | None] = [setting.given_size]
    if not setting.given_size and suited:
        fitting = [side for side in _SIDES if side <= _MOST_ENLARGED * setting.side]
        options = [(side, side) for side in fitting or _SIDES[-1:]]
    if setting.for_masks:  # a smaller size would have as fine a grid, and save nothing
        options = options[:1]
    for size in options:
        student = _built(setting, size, suited)
        cost = setting.cost_of(student)
        if setting.training_seconds * _views_per_second(cost, 0.25) >= _ENOUGH_VIEWS:
            break
    why = "the largest size that the time allows"
    if size == options[0]:
        why = "as asked" if setting.given_size else "to suit the images" if suited else "its own"
    words = f"a {student.family} of {cost['parameters'] / 1e6:.2g}M parameters"
    return student, cost, "{} at {}x{} px; {}.".format(words, *student.image_size, why)


def _built(setting: Setting, size: Size | None, suited: bool) -> Backbone:
    backbone = replace(setting.recipe.backbone, image_size=size and list(size))
    if size and suited:
        backbone = replace(backbone, patch_size=_patch_size(min(size), setting.for_masks))
    with redirect_stdout(io.StringIO()):  # the run says all that again
        return assembly.build_backbone(replace(setting.recipe, backbone=backbone), setting.images)


def _patch_size(side: int, masks: bool) -> int:
    """About eight to a side; masks need a finer grid."""
    wanted = side / (16 if masks else 8)
    return max(size for size in (4, 8, 16) if size <= max(wanted, 4))


def _teacher_size(setting: Setting) -> tuple[Size, str]:
    options, wanted = setting.sizes(RUN_AT), min(len(setting.images), _ENOUGH_TARGETS)
    seconds = _TEACHER_SHARE * setting.training_seconds
    enough = (size for size in options if seconds * setting.start_speed(size) >= wanted)
    size = next(enough, options[-1])
    if size == options[0]:
        return size, "the time allows the largest that suits it"
    return size, "the largest that the time allows"
