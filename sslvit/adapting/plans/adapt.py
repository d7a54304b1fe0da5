"""`sslvit adapt`: the size to train at, and which blocks."""

import math
from dataclasses import dataclass, replace
from typing import Self

from sslvit.adapting.plans.base import RUN_AT, Plan, Setting
from sslvit.adapting.start import Start
from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import Size
from sslvit.data.sources.source import Source
from sslvit.run.config import RunConfig

_ENOUGH_IMAGES = 2500  # to train on. Past that, a larger size gains more than further steps.
_TRAINED_SHARE = 1 / 3  # of the blocks
_BATCH = 32


@dataclass(frozen=True)
class Adapting(Plan):
    command = "adapt"
    steps_at_full_rate = 128  # or it would forget its start

    trained_blocks: int | None  # None trains the patch embedding too
    stretch: bool

    @classmethod
    def make(cls, setting: Setting) -> Self:
        start, given = setting.start, setting.given_size

        def views(size: Size) -> float:
            return setting.training_seconds * setting.start_speed(size) / _passes(start.own)

        options = [given] if given else setting.sizes(RUN_AT)
        size = next((each for each in options if views(each) >= _ENOUGH_IMAGES), options[-1])
        why = "the largest that the time allows"
        if size == options[0]:
            why = "as asked" if given else "the time allows the largest that suits the start"
        reasons = {"Size": "{}x{} px; {}.".format(*size, why)}

        symmetries = setting.symmetries()
        blocks, reasons["Trained"] = _what_to_train(start.own, setting.images)
        batch = setting.batch_size(views(size), len(setting.images), _BATCH)
        return cls(
            *setting.contest(size, trained=setting.start_cost(size)),
            turns=symmetries.turns,
            flip=symmetries.flip,
            batch_size=batch,
            steps=math.ceil(views(size) / batch),
            reasons=reasons | symmetries.reasons,
            trained_blocks=blocks,
            stretch=start.stretched,
        )

    def as_scored(self, trained: Backbone, start: Start) -> Backbone:
        return start.seen_alike(trained)

    def applied_to(self, recipe: RunConfig, minutes: float) -> RunConfig:
        backbone = replace(
            recipe.backbone, trained_blocks=self.trained_blocks, stretch=self.stretch
        )
        return super().applied_to(replace(recipe, backbone=backbone), minutes)


def _passes(backbone: Backbone) -> float:
    """Forward passes that training on an image is worth: two views, of half the patches or all."""
    return (1 if backbone.drops_patches else 2) * (1 + 2 * _TRAINED_SHARE)


def _what_to_train(start: Backbone, images: Source) -> tuple[int | None, str]:
    bands = len(start.spec.bands or ()) or images.survey(start.spec.value_range).bands
    if bands not in (1, 3, start.spec.channels):
        return None, f"everything, since the patch embedding must learn to read {bands} bands."
    depth = len(start.blocks())
    count = math.ceil(_TRAINED_SHARE * depth)
    return count or None, f"the last {count} of {depth} blocks, to match two views of an image."
