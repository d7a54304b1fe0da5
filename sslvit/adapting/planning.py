"""Chooses the size, the augmentations and what to train, from the images and the machine."""

import math
from dataclasses import dataclass, replace
from typing import Any

from sslvit.adapting import looking
from sslvit.adapting.held_out import HeldOut
from sslvit.adapting.start import Start
from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import Size
from sslvit.data.sources.source import Source
from sslvit.evaluation import speed
from sslvit.evaluation.features import Extractor
from sslvit.run.config import RunConfig

# Sizes are shares of the start's own.
_TRAINED_AT = (1, 0.75, 0.5, 0.375, 0.25)
_SCORED_AT = (0.25, 0.5, 1)
_LARGER = 1.5  # joins both, if the images have more pixels than the start sees
_ENOUGH_IMAGES = 2500  # to train on. Past that, a larger size gains more than further steps.
_SCORING_SHARE, _TRAINING_SHARE = 0.2, 0.7  # of the budget
_UPRIGHT = 0.7  # if more turns than this are noticed, the images have an up
_TRAINED_SHARE = 1 / 3  # of the blocks
_BATCH, _LARGEST_BATCH = 32, 256  # for each process
_MOST_STEPS = 4000  # past that, the batch grows
_STEPS_AT_FULL_RATE = 128  # a longer run learns more slowly, or it would forget its start
_CHECKPOINTS = 10


@dataclass(frozen=True)
class Plan:
    image_size: Size
    turns: bool
    flip: bool
    trained_blocks: int | None  # None trains the patch embedding too
    batch_size: int
    steps: int  # roughly. The run times its real ones.
    start_sizes: list[Size]  # to score the start at
    start_speeds: list[float]  # in images per second on one device
    scored_images: int  # that the budget allows
    reasons: dict[str, str]

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Plan":
        sizes = [tuple(size) for size in stored["start_sizes"]]
        return replace(cls(**stored), image_size=tuple(stored["image_size"]), start_sizes=sizes)

    def speed_at(self, size: Size) -> float:
        return self.start_speeds[self.start_sizes.index(size)]

    def applied_to(self, recipe: RunConfig, minutes: float, stretch: bool) -> RunConfig:
        backbone = replace(
            recipe.backbone,
            image_size=list(self.image_size),
            trained_blocks=self.trained_blocks,
            stretch=stretch,
        )
        train = replace(
            recipe.train,
            minutes=minutes,
            batch_size=self.batch_size,
            checkpoint_every=max(50, self.steps // _CHECKPOINTS),
        )
        slower = math.sqrt(min(1, _STEPS_AT_FULL_RATE / self.steps))
        optim = replace(recipe.optim, lr=recipe.optim.lr * slower)
        objective = replace(recipe.objective, turns=self.turns, flip=self.flip)  # type: ignore[call-arg]
        return replace(recipe, backbone=backbone, objective=objective, optim=optim, train=train)


def plan(
    start: Start,
    images: Source,
    labels: HeldOut | None,
    seconds: float,
    given_size: Size | None,
    extractor: Extractor,
) -> Plan:
    ranks, side = extractor.world.num_processes, looking.usual_side(images)
    speeds: dict[Size, float] = {}

    def speed_at(size: Size) -> float:
        if size not in speeds:
            speeds[size] = speed.images_per_second(start.at(size), images, extractor)
        return speeds[size]

    def trained_on(size: Size) -> float:
        return _TRAINING_SHARE * seconds * ranks * speed_at(size) / _passes(start.own)

    options = [given_size] if given_size else _sizes(start, _TRAINED_AT, side)
    size = next((each for each in options if trained_on(each) >= _ENOUGH_IMAGES), options[-1])
    why = "the largest that the time allows"
    if size == options[0]:
        why = "as asked" if given_size else "the time allows the largest that suits the start"
    reasons = {"Size": "{}x{} px; {}.".format(*size, why)}

    small = start.at(start.scaled(0.375, square=True) or start.own.image_size)
    turns, flip, why_by_name = _symmetries(small, images, labels, extractor)
    blocks, reasons["Trained"] = _what_to_train(start.own, images)
    batch = _batch_size(trained_on(size), len(images), ranks)

    sizes = sorted({size, *_sizes(start, _SCORED_AT, side)} if labels else {size}, key=math.prod)
    per_image = sum(1 / speed_at(each) for each in [*sizes, size]) / ranks
    return Plan(
        size,
        turns,
        flip,
        blocks,
        batch,
        steps=math.ceil(trained_on(size) / batch),
        start_sizes=sizes,
        start_speeds=[speeds[each] for each in sizes],
        scored_images=int(_SCORING_SHARE * seconds / per_image),
        reasons=reasons | why_by_name,
    )


def _passes(backbone: Backbone) -> float:
    """Forward passes that training on an image is worth: two views, of half the patches or all."""
    return (1 if backbone.drops_patches else 2) * (1 + 2 * _TRAINED_SHARE)


def _sizes(start: Start, shares: tuple[float, ...], side: float) -> list[Size]:
    """Those that it can take, largest first."""
    larger = [_LARGER] if side > max(start.own.image_size) else []
    return list(filter(None, map(start.scaled, sorted([*shares, *larger], reverse=True))))


def _symmetries(
    backbone: Backbone, images: Source, labels: HeldOut | None, extractor: Extractor
) -> tuple[bool, bool, dict[str, str]]:
    """Whether to turn and to flip, and why."""
    turns, why_turns = False, "no; the model takes no square image to try them on."
    if backbone.image_size[0] == backbone.image_size[1]:
        noticed = looking.turns_noticed(backbone, images, extractor)
        turns = noticed <= _UPRIGHT
        why_turns = (
            f"{'yes; the images have no up' if turns else 'no; the images have an up'}. A turn is "
            f"noticed {noticed:.0%} of the time, where guessing gives 50%."
        )
    flip, why_flip = True, "yes; no labels could be spared to try them."
    if labels and labels.choosing:
        changes = [looking.flipped, *[looking.turned] * turns]
        flip, *turned = looking.labels_survive(changes, backbone, labels.choosing, extractor)
        why_flip = "yes; the labels survive them." if flip else "no; they change the labels."
        if turned == [False]:
            turns, why_turns = False, "no; they change the labels."
    return turns, flip, {"Quarter turns": why_turns, "Flips": why_flip}


def _what_to_train(start: Backbone, images: Source) -> tuple[int | None, str]:
    bands = len(start.spec.bands or ()) or images.survey(start.spec.value_range).bands
    if bands not in (1, 3, start.spec.channels):
        return None, f"everything, since the patch embedding must learn to read {bands} bands."
    depth = len(start.blocks())
    count = math.ceil(_TRAINED_SHARE * depth)
    return count or None, f"the last {count} of {depth} blocks, to match two views of an image."


def _batch_size(trained_on: float, images: int, ranks: int) -> int:
    """An image must not meet itself among its negatives, so it is at most the dataset."""
    wanted = 2 ** math.ceil(math.log2(max(trained_on / _MOST_STEPS / ranks, _BATCH)))
    return ranks * max(2, min(wanted, _LARGEST_BATCH, images // ranks))
