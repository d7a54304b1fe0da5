"""Divides a job's time budget, by arithmetic on measured rates: no model, clock or file."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

from sslvit.backbones.spec import Size
from sslvit.data.sources.source import Source
from sslvit.evaluation.splits import FOLDS
from sslvit.features.speed import Machine
from sslvit.run.config import RunConfig
from sslvit.runtime import clock
from sslvit.runtime.storage import Json

# Images that decide on turns and flips, at most: unlabelled ones, and labelled ones.
ROT90_IMAGES, SELECTION_IMAGES = 96, 128
_SCORING_SHARE, _SEARCH_SHARE = 0.25, 0.04  # of the budget, at most
_MOST_TRAIN_LABELS = 2000  # past that, fitting the probes would take much of the budget
_MOST_SEARCHED = 250_000  # images, whose thumbnails are all in memory
# A run's set-up, checkpoints and report, and writing the job's own: seconds, and images embedded.
_RUN_SECONDS, _RUN_IMAGES = 8, 200
_LARGEST_BATCH = 256  # for each process
_MOST_STEPS = 4000  # past that, the batch grows
MOST_PASSES = 40  # per second. However small the model, a GPU's kernels take time to launch.
_CHECKPOINTS = 10


@dataclass(frozen=True)
class ModelCost:
    """How large a model is at one image size, and how fast on one device."""

    image_size: Size
    parameters: int | None  # an ONNX file shows none
    megabytes: float | None
    latency_ms: float
    images_per_second: float
    bands: tuple[int, ...] | None = None  # where a baseline is scored on several choices

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        numbers = "parameters", "megabytes", "latency_ms", "images_per_second"
        size, bands = tuple(stored["image_size"]), tuple(stored.get("bands") or ()) or None
        return cls(size, bands=bands, **{key: stored[key] for key in numbers})

    def describe_input(self) -> str:
        bands = f", bands {','.join(map(str, self.bands))}" if self.bands else ""
        return "{}x{}".format(*self.image_size) + bands


@dataclass(frozen=True)
class LabelCosts:
    """How many labels there are, and what scoring one model on them costs besides its network."""

    train: int
    val: int  # 0 to cross-validate
    least: int  # on each side, for a score to mean anything
    decoding: float  # seconds for an image, on one core
    fitting: float  # seconds to fit a probe to `fitted` images
    fitted: int
    predicting: float  # seconds for each scored image

    def shares(self, images: int) -> tuple[int, int]:
        """Divide a number of `images` into those from train and those from val."""
        train = max(images // 2, images - self.val) if self.val else images
        train = min(train, self.train, max(_MOST_TRAIN_LABELS, self.least))
        return train, min(images - train, self.val)

    def fit_seconds(self, images: int) -> float:
        return self.fitting * max(1, images / self.fitted) ** 0.7  # small fits are mostly overhead

    def seconds(self, images: int) -> float:
        """Return the seconds to fit a probe and predict, given the features of `images` images."""
        train, val = self.shares(images)
        fits = 1 if self.val else FOLDS
        return fits * self.fit_seconds(train) + self.predicting * (val or train)


@dataclass(frozen=True)
class Measurements:
    """The rates and sizes that a plan is made from."""

    machine: Machine
    spent: float  # seconds of the budget that are already used
    images: int
    streamed: bool
    decoding: float  # seconds for one of those images, on one core
    options: list[ModelCost]  # the pretrained model at the sizes to train with, largest first
    baselines: list[ModelCost]  # and at those that it is scored at in any case
    labels: LabelCosts | None

    def embedding(self, model: ModelCost, decoding: float) -> float:
        """Return the seconds in which all ranks embed one more image."""
        return self.machine.seconds_per_image(1 / model.images_per_second, decoding, None)


@dataclass(frozen=True)
class ScoringPlan:
    baselines: list[ModelCost]
    train: int = 0  # labelled images that are used
    val: int = 0
    searched: int = 0  # images of DATA, in which the scored ones are looked for
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class JobPlan(ABC):
    """What to train. It is stored, so that a resumed command chooses nothing anew."""

    least_steps: ClassVar[int]  # with fewer, the job is refused
    steps_at_full_rate: ClassVar[int]  # a longer run learns more slowly

    trained: ModelCost
    pretrained: ModelCost  # as it runs in training
    batch_size: int
    steps: int  # roughly. The run times its real ones.
    most_steps: int | None = None  # by the limit on epochs
    workers: int | None = None
    turns: bool = False
    flip: bool = True
    reasons: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        costs: Json = {key: ModelCost.from_json(stored[key]) for key in ("trained", "pretrained")}
        return cls(**stored | costs)

    @property
    def is_long_enough(self) -> bool:
        return self.steps >= self.least_steps

    def with_symmetries(self, turns: bool, flip: bool, why: dict[str, str]) -> Self:
        return replace(self, turns=turns, flip=flip, reasons=self.reasons | why)

    def training_set(self, images: Source) -> Source:
        return images

    @abstractmethod
    def _with_job_settings(self, recipe: RunConfig) -> RunConfig:
        """Return the recipe with what only this command chooses."""

    def applied_to(self, recipe: RunConfig, minutes: float | None) -> RunConfig:
        """Return the recipe with this plan's choices, for a run of `minutes` if it is timed."""
        recipe = self._with_job_settings(recipe)
        every = max(50, self.steps // _CHECKPOINTS)
        slower = math.sqrt(min(1, self.steps_at_full_rate / self.steps))
        return replace(
            recipe,
            data=replace(recipe.data, workers=self.workers),
            backbone=replace(recipe.backbone, image_size=list(self.trained.image_size)),
            objective=replace(recipe.objective, turns=self.turns, flip=self.flip),  # type: ignore[call-arg]
            optim=replace(recipe.optim, lr=recipe.optim.lr * slower),
            train=replace(
                recipe.train, minutes=minutes, batch_size=self.batch_size, checkpoint_every=every
            ),
        )


# Makes a plan, which may have too few steps, from measurements and a budget in seconds.
Planner = Callable[[Measurements, float], JobPlan]


def baselines_with(measured: Measurements, pretrained: ModelCost) -> list[ModelCost]:
    """Return the baselines, and `pretrained` as it runs in training, for each choice of bands."""
    choices = list(dict.fromkeys(baseline.bands for baseline in measured.baselines))
    sizes = {model.image_size: model for model in (*measured.baselines, pretrained)}
    ordered = sorted(sizes, key=math.prod)
    return [replace(sizes[size], bands=bands) for bands in choices for size in ordered]


def plan_scoring(
    measured: Measurements, pretrained: ModelCost, trained: ModelCost, seconds: float
) -> ScoringPlan:
    """Choose the baselines, which include `pretrained` as it ran, and how many labels to use."""
    labels = measured.labels
    if labels is None:
        return ScoringPlan(measured.baselines)
    baselines = baselines_with(measured, pretrained)
    models = [*baselines, trained]
    thumbnail = measured.machine.seconds_per_image(0, labels.decoding, None)  # to find leaks
    per_image = 2 * thumbnail + sum(measured.embedding(model, labels.decoding) for model in models)

    def price(images: int) -> float:
        return sum(labels.shares(images)) * per_image + len(models) * labels.seconds(images)

    counts = range(labels.train + labels.val + 1)
    images = max(bisect_right(counts, _SCORING_SHARE * seconds, key=price) - 1, 2 * labels.least)
    search = measured.machine.seconds_per_image(0, measured.decoding, None)
    searched = min(measured.images, _MOST_SEARCHED, math.ceil(_SEARCH_SHARE * seconds / search))
    total = price(images) + searched * search
    return ScoringPlan(baselines, *labels.shares(images), searched, total)


def training_seconds(
    measured: Measurements, pretrained: ModelCost, trained: ModelCost, seconds: float
) -> float:
    """Return the seconds left for training, of a budget of `seconds`, after all other work."""
    scoring = plan_scoring(measured, pretrained, trained, seconds).seconds
    return max(seconds - measured.spent - overhead_seconds(measured, trained) - scoring, 0)


def overhead_seconds(measured: Measurements, trained: ModelCost) -> float:
    """Return the seconds to try turns and flips, and for a run's work apart from its steps."""
    labels, small = measured.labels, measured.options[-1]
    rotated = min(ROT90_IMAGES, measured.images)
    symmetries = 2 * rotated * measured.embedding(small, measured.decoding)
    if labels:
        symmetries += (
            3 * min(SELECTION_IMAGES, labels.train) * measured.embedding(small, labels.decoding)
        )
    monitored = min(_RUN_IMAGES, 4 * measured.images)
    return symmetries + _RUN_SECONDS + monitored * measured.embedding(trained, measured.decoding)


def loader_workers(machine: Machine, network: float, decoding: float) -> int:
    """Return how many loader workers to use. `network` and `decoding` are seconds per image."""
    if not machine.on_cpu:
        return machine.workers
    share = decoding / (decoding + network * machine.cores)  # of all the cores' work
    needed = math.ceil(share * machine.cores) if share > 0.1 else 0
    return min(machine.cores - 1, max(machine.workers, needed))


def batch_size(machine: Machine, views: float, images: int, least: int) -> int:
    """Return the batch size for a run of `views` samples, such that no image comes twice."""
    wanted = 2 ** math.ceil(math.log2(max(views / _MOST_STEPS, least)))
    each = min(math.ceil(wanted / machine.ranks), _LARGEST_BATCH, images // machine.ranks)
    return machine.ranks * max(2, each)


def steps(views: float, batch: int, seconds: float) -> int:
    return int(min(views / batch, MOST_PASSES * seconds))


def least_minutes(planner: Planner, measured: Measurements, seconds: float) -> float:
    """Return the shortest budget, in minutes, that trains enough, given that `seconds` do not."""
    while not planner(measured, seconds).is_long_enough:
        seconds *= 1.05
    return clock.ample_minutes(seconds)


def first_fitting(options: Sequence[ModelCost], fits: Callable[[ModelCost], bool]) -> ModelCost:
    """Return the first option that fits the budget, or else the last."""
    return next(filter(fits, options), options[-1])
