"""What every command must choose, and what it has to go by."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

from sslvit.adapting import looking
from sslvit.adapting.held_out import HeldOut
from sslvit.adapting.start import Start
from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import Size
from sslvit.data.sources.source import Source
from sslvit.evaluation import speed
from sslvit.evaluation.features import Extractor
from sslvit.run.config import RunConfig

Cost = dict[str, Any]  # a model's `image_size`, how large it is and how fast

# Sizes are shares of the start's own.
RUN_AT = (1, 0.75, 0.5, 0.375, 0.25)
_SCORED_AT = (0.25, 0.5, 1)
_LARGER = 1.5  # joins both, if the images have more pixels than the start sees
_SCORING_SHARE, _TRAINING_SHARE = 0.2, 0.7  # of the budget
_UPRIGHT = 0.7  # if more turns than this are noticed, the images have an up
_LARGEST_BATCH = 256  # for each process
_MOST_STEPS = 4000  # past that, the batch grows
_CHECKPOINTS = 10


class Symmetries(NamedTuple):
    turns: bool
    flip: bool
    reasons: dict[str, str]


@dataclass(frozen=True)
class Setting:
    recipe: RunConfig
    start: Start
    images: Source  # of a stream, only the first tars
    streamed: bool
    labels: HeldOut | None
    seconds: float
    given_size: Size | None
    extractor: Extractor
    _costs: dict[Size, Cost] = field(default_factory=dict)

    @cached_property
    def side(self) -> float:
        return looking.usual_side(self.images)

    @property
    def for_masks(self) -> bool:
        return bool(self.labels and self.labels.scored.task.dense)

    @property
    def ranks(self) -> int:
        return self.extractor.world.num_processes

    @property
    def training_seconds(self) -> float:
        """Summed over the devices."""
        return _TRAINING_SHARE * self.seconds * self.ranks

    def sizes(self, shares: tuple[float, ...]) -> list[Size]:
        """Those that the start can take, largest first."""
        larger = [_LARGER] if self.side > max(self.start.own.image_size) else []
        return list(filter(None, map(self.start.scaled, sorted([*shares, *larger], reverse=True))))

    def cost_of(self, model: Backbone) -> Cost:
        weights = list(model.parameters())  # an ONNX file shows none
        return {
            "image_size": list(model.image_size),
            "parameters": sum(tensor.numel() for tensor in weights) or None,
            "megabytes": sum(tensor.nbytes for tensor in weights) / 1e6 or None,
            "latency_ms": 1000 / speed.images_per_second(model, self.images, self.extractor, 1),
            "images_per_second": speed.images_per_second(model, self.images, self.extractor),
        }

    def start_cost(self, size: Size) -> Cost:
        if size not in self._costs:
            self._costs[size] = self.cost_of(self.start.at(size))
        return self._costs[size]

    def start_speed(self, size: Size) -> float:
        return self.start_cost(size)["images_per_second"]

    def contest(self, used: Size, trained: Cost) -> tuple[list[Cost], int]:
        """The models to score, of which the start at the `used` size is one; and on how many."""
        sizes = sorted({used, *self.sizes(_SCORED_AT)} if self.labels else {used}, key=math.prod)
        costs = [*map(self.start_cost, sizes), trained]
        per_image = sum(1 / cost["images_per_second"] for cost in costs) / self.ranks
        return costs, int(_SCORING_SHARE * self.seconds / per_image)

    def batch_size(self, views: float, images: int, least: int) -> int:
        """No image comes twice in it."""
        wanted = 2 ** math.ceil(math.log2(max(views / _MOST_STEPS / self.ranks, least)))
        return self.ranks * max(2, min(wanted, _LARGEST_BATCH, images // self.ranks))

    def symmetries(self) -> Symmetries:
        start, extractor, choosing = (
            self.start,
            self.extractor,
            self.labels and self.labels.choosing,
        )
        small = start.at(start.scaled(0.375, square=True) or start.own.image_size)
        turns, why_turns = False, "no; the model takes no square image to try them on."
        if small.image_size[0] == small.image_size[1]:
            noticed = looking.turns_noticed(small, self.images, extractor)
            turns = noticed <= _UPRIGHT
            why_turns = (
                f"{'yes; the images have no up' if turns else 'no; the images have an up'}. A turn "
                f"is noticed {noticed:.0%} of the time, where guessing gives 50%."
            )
        flip, why_flip = True, "yes; no labels could be spared to try them."
        if choosing:
            changes = [looking.flipped, *[looking.turned] * turns]
            flip, *turned = looking.labels_survive(changes, small, choosing, extractor)
            why_flip = "yes; the labels survive them." if flip else "no; they change the labels."
            if turned == [False]:
                turns, why_turns = False, "no; they change the labels."
        return Symmetries(turns, flip, {"Quarter turns": why_turns, "Flips": why_flip})


@dataclass(frozen=True)
class Plan(ABC):
    """It is stored as JSON, so that a resumed command chooses nothing anew."""

    command: ClassVar[str]
    steps_at_full_rate: ClassVar[int]  # a longer run learns more slowly

    costs: list[Cost]  # of the start at each size that it is scored at, then of the trained model
    scored_images: int  # that the budget allows
    turns: bool
    flip: bool
    batch_size: int
    steps: int  # roughly. The run times its real ones.
    reasons: dict[str, str]

    @classmethod
    @abstractmethod
    def make(cls, setting: Setting) -> Self: ...

    def training_set(self, images: Source) -> Source:
        return images

    @abstractmethod
    def as_scored(self, trained: Backbone, start: Start) -> Backbone:
        """With the view of an image that it is scored and handed over with."""

    def applied_to(self, recipe: RunConfig, minutes: float) -> RunConfig:
        backbone = replace(recipe.backbone, image_size=self.costs[-1]["image_size"])
        train = replace(
            recipe.train,
            minutes=minutes,
            batch_size=self.batch_size,
            checkpoint_every=max(50, self.steps // _CHECKPOINTS),
        )
        slower = math.sqrt(min(1, self.steps_at_full_rate / self.steps))
        optim = replace(recipe.optim, lr=recipe.optim.lr * slower)
        objective = replace(recipe.objective, turns=self.turns, flip=self.flip)  # type: ignore[call-arg]
        return replace(recipe, backbone=backbone, objective=objective, optim=optim, train=train)
