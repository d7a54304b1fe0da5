"""Plans `sslvit fit` from measured rates: the size, the folds, the steps and the probes' labels."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from sslvit.features import graph
from sslvit.jobs import planning
from sslvit.jobs.distill import DistillPlan
from sslvit.jobs.planning import JobPlan, Measurements, ModelCost, ScoringPlan
from sslvit.objectives.classify import MASKED_UNTIL, kept_share
from sslvit.run.config import RunConfig
from sslvit.run.starting import PROBE_IMAGES_IN_A_JOB
from sslvit.runtime.storage import Json

# Shares of the budget, at most.
PROBE_SHARE, _VAL_SHARE, _READING_SHARE = 0.15, 0.12, 0.1
TEACHER_SHARE = 0.4  # with --small, for all that comes before the student
_EPOCHS, _BATCH = 20, 32  # more epochs gain nothing
_FEW_LABELS = 80  # fewer get as many views as these, in up to twice the epochs
_ENOUGH = 0.6  # of the epochs. A smaller size is chosen to allow them.
_ENOUGH_VIEWS = 2500  # that are worth a size under the ample ones
_FEWEST_FOLDS, _MOST_FOLDS = 3, 10
_HELD_OUT, _MOST_HELD_OUT = 500, 2000  # images: enough to calibrate on, and the most
_FOLD_SECONDS = 3  # to load, save and score a fold's model
_LEAST_PROBED = 256  # labels, however short the budget
_MOST_DISTILLED = 250_000  # images, among which copies of the scored ones are looked for
_NEW_BANDS_LR_SCALE = 30  # their filters start at zero, and under the most layer decay
_LABELS_SHARE = 0.45  # of the budget, at most, where a pool is to follow
_LEAST_POOL, _POOL_PER_LABEL = 200, 3  # images, for self-training to be worth its time
LEAST_LEFT = 50  # images in the pool, once those of val and the labelled ones are out
_ENOUGH_POOL = 1000  # that the budget must allow, of a pool that large
_FOLDS_POOL_SHARE = 0.4  # of self-training's time goes into the folds' runs, which only measure
_SPREADING_SHARE = 0.35  # of such a run's time, at most, goes into embedding its pool
_POOL_EPOCHS = 10
_OF_GROUPS = " Groups stay whole, so the folds may be fewer or uneven."
POOL = "Unlabelled images"  # the title of that choice

StudentPlanner = Callable[[Measurements, float], DistillPlan]


class Training(NamedTuple):
    """How the pretrained model is fine-tuned, at any size."""

    blocks: int | None  # None trains the patch embedding too
    why: str  # what is trained, in words for the report
    passes: float  # the forward passes that training on a whole image is worth
    patch_size: int
    mask_ratio: float
    ample_area: float  # in pixels. Below it, accuracy falls faster than more steps raise it.
    why_size: str = ""  # the reason for the first option
    has_new_bands: bool = False
    has_groups: bool = False
    has_classes: bool = False
    labels_are_of_data: bool = True

    def seconds_at(self, size: ModelCost) -> float:
        """Return the seconds for which one device trains on an image, on average over a run."""
        kept = kept_share(math.prod(size.image_size) // self.patch_size**2, self.mask_ratio)
        return self.passes * (1 - MASKED_UNTIL * (1 - kept)) / size.images_per_second


class Folding(NamedTuple):
    """The labels are dealt into `folds`, of which `held_out` each get a run without them."""

    folds: int
    held_out: int

    @classmethod
    def of(cls, labels: int) -> Self:
        folds = min(max(labels // _HELD_OUT, _FEWEST_FOLDS), _MOST_FOLDS)
        folds = max(folds, labels // _MOST_HELD_OUT)
        return cls(folds, min(math.ceil(_HELD_OUT * folds / labels), folds))

    @property
    def trains_on_all(self) -> bool:
        """Whether a last run learns every label. A tenth more is not worth half of the time."""
        return self.folds < _MOST_FOLDS

    @property
    def share(self) -> float:
        """The share of the labels that a fold's run learns from."""
        return 1 - 1 / self.folds

    @property
    def work(self) -> float:
        """The work of all runs, where one on every label counts 1."""
        return self.held_out * self.share + self.trains_on_all


@dataclass(frozen=True, kw_only=True)
class PoolPlan(JobPlan):
    """Self-training. Its images and steps are those of the run on every label."""

    least_steps, steps_at_full_rate = 20, 500

    trained_blocks: int | None
    images: int  # of the pool
    fold_images: int

    @staticmethod
    def time_shares(folds: int) -> list[float]:
        """Return the share of the time for each fold's run, and for the last."""
        return [_FOLDS_POOL_SHARE / folds] * folds + [1 - _FOLDS_POOL_SHARE]

    def _with_job_settings(self, recipe: RunConfig) -> RunConfig:
        # Pseudo-labels are soft already.
        objective = {"objective.head": "kept", "objective.label_smoothing": 0.0}
        return recipe.with_settings({"backbone.trained_blocks": self.trained_blocks} | objective)


@dataclass(frozen=True, kw_only=True)
class FitPlan(JobPlan):
    """Its steps are those of a run on every label. A fold's run takes as many epochs."""

    least_steps, steps_at_full_rate = 20, 5000

    trained_blocks: int | None
    has_new_bands: bool
    labels: int  # that are used
    folding: Folding
    seconds: float  # of the budget, that the work on the labels alone may take
    student: DistillPlan | None = None
    pool: PoolPlan | None = None

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        student = stored["student"] and DistillPlan.from_json(stored["student"])
        pool = stored["pool"] and PoolPlan.from_json(stored["pool"])
        parts = {"folding": Folding(*stored["folding"]), "student": student, "pool": pool}
        return super().from_json(stored | parts)

    @property
    def is_long_enough(self) -> bool:
        fine_tunes = self.steps * self.folding.share >= self.least_steps
        return fine_tunes and (not self.student or self.student.is_long_enough)

    def with_symmetries(self, turns: bool, flip: bool, why: dict[str, str]) -> Self:
        if turns and len(set(self.trained.image_size)) > 1:
            turns, why = False, why | {"Quarter turns": "no; the input is not square."}
        student = self.student and replace(self.student, turns=turns, flip=flip)
        pool = self.pool and replace(self.pool, turns=turns, flip=flip)
        return replace(super().with_symmetries(turns, flip, why), student=student, pool=pool)

    def _with_job_settings(self, recipe: RunConfig) -> RunConfig:
        stem = {"optim.stem_lr_scale": _NEW_BANDS_LR_SCALE} if self.has_new_bands else {}
        return recipe.with_settings({"backbone.trained_blocks": self.trained_blocks} | stem)


def plan(
    training: Training, student: StudentPlanner | None, measured: Measurements, seconds: float
) -> FitPlan:
    """Give the labels what they need, and any time that they leave to a student or the pool."""
    if student:
        teacher = _plan_labels(training, measured, TEACHER_SHARE * seconds, has_student=True)
        return _with_student(teacher, student, measured, seconds)
    alone = _plan_labels(training, measured, seconds)
    found = _with_pool(alone, training, measured)
    if isinstance(found, str):
        return replace(alone, reasons=alone.reasons | {POOL: f"not used, since {found}."})
    return found


def _plan_labels(
    training: Training, measured: Measurements, own: float, has_student: bool = False
) -> FitPlan:
    """Take the largest size at which all runs get enough steps, and then fewer folds."""
    options = measured.options
    ample = [each for each in options if math.prod(each.image_size) >= training.ample_area]
    ample = ample or options[:1]
    labels = _affordable_labels(training, ample[-1], measured, own)
    folding = Folding.of(labels)
    one_fold = folding._replace(held_out=1)
    # A student sees neither the held-out images nor their groups, and must be left enough.
    if has_student and (training.has_groups or measured.images < 5 * labels):
        folding = one_fold

    def at(size: ModelCost, folding: Folding) -> FitPlan:
        return _plan_at(size, folding, labels, training, measured, own)

    def views(plan: FitPlan) -> int:
        return plan.steps * plan.batch_size

    def suffices(plan: FitPlan) -> bool:
        # Where loading is the limit, a smaller size would hardly allow more.
        wanted = _ENOUGH * (plan.most_steps or 0) * plan.batch_size
        return views(plan) >= min(wanted, 0.75 * views(at(options[-1], plan.folding)))

    plans = [at(size, folding) for size in ample]
    fewer = [at(size, one_fold) for size in options[len(ample) - 1 :]]
    chosen = next(filter(suffices, plans), None) or next(
        (each for each in fewer if suffices(each) or views(each) >= _ENOUGH_VIEWS), fewer[-1]
    )
    if not chosen.is_long_enough:
        chosen = fewer[-1]
    why = training.why_size if chosen.trained == options[0] else "the largest that the time allows"
    reasons = {
        "Size": "{}x{} px; {}.".format(*chosen.trained.image_size, why),
        "Trained": training.why,
        "Held out": _describe(chosen.folding) + _OF_GROUPS * training.has_groups,
    }
    return replace(chosen, reasons=reasons)


def _with_pool(alone: FitPlan, training: Training, measured: Measurements) -> FitPlan | str:
    """Return a plan that leaves time for self-training, or else the reason against one."""
    assert measured.labels
    available = measured.images - measured.labels.train * training.labels_are_of_data
    if not training.has_classes:
        return "only classes can be spread to them"
    if not Folding.of(measured.labels.train).trains_on_all:
        return "so many labels gain more from the time"
    if measured.streamed:
        return "a stream needs sslvit index first"
    if available < (least := max(_LEAST_POOL, _POOL_PER_LABEL * measured.labels.train)):
        return f"under {least:,} would add little to these labels"

    first = _plan_labels(training, measured, _LABELS_SHARE * alone.seconds)
    pool = _plan_pool(first, available, training, measured, alone.seconds - first.seconds)
    size, options = first.trained, measured.options
    keeps_runs = (first.labels, first.folding) == (alone.labels, Folding.of(alone.labels))
    keeps_size = size == alone.trained or (
        options.index(size) <= options.index(alone.trained) + 1
        and math.prod(size.image_size) >= training.ample_area
    )
    keeps_steps = first.is_long_enough and first.steps >= _ENOUGH * (first.most_steps or 0)
    is_worth_it = pool.images >= min(available, _ENOUGH_POOL)
    if not (keeps_runs and keeps_size and keeps_steps and is_worth_it):
        return "the labels need this time. With more --minutes, the pool gets the rest"
    why = f"the labels are spread to up to {pool.images:,}, which the model then learns too."
    return replace(first, pool=pool, reasons=first.reasons | {POOL: why})


def _plan_pool(
    first: FitPlan, available: int, training: Training, measured: Measurements, left: float
) -> PoolPlan:
    size, machine = first.trained, measured.machine
    network = training.seconds_at(size)
    workers = planning.loader_workers(machine, network, measured.decoding)
    each_view = machine.seconds_per_image(network, measured.decoding, workers)
    each_image = measured.embedding(size, measured.decoding)
    *_, fold, last = PoolPlan.time_shares(first.folding.held_out)

    def images(share: float) -> int:
        afforded = int(_SPREADING_SHARE * share * left / each_image)
        return min(afforded, available, graph.MOST_IMAGES)

    seconds, most = last * left - images(last) * each_image, _POOL_EPOCHS * images(last)
    views = min(seconds / each_view, most)
    batch = planning.batch_size(machine, views, images(last), _BATCH)
    return PoolPlan(
        trained=size,
        pretrained=size,
        batch_size=batch,
        steps=max(planning.steps(views, batch, seconds), PoolPlan.least_steps),
        most_steps=max(most // batch, PoolPlan.least_steps),
        workers=workers,
        trained_blocks=training.blocks,
        images=images(last),
        fold_images=images(fold),
    )


def plan_probes(
    measured: Measurements, baselines: list[ModelCost], plan: FitPlan, seconds: float
) -> ScoringPlan:
    """Choose how many labels the probes of `baselines` learn from, and how many of val count."""
    labels = measured.labels
    assert labels
    embedding = sum(measured.embedding(model, labels.decoding) for model in baselines)
    fits = len(baselines) * (1 if labels.val else plan.folding.held_out)

    def price(images: int) -> float:
        return images * embedding + fits * labels.fit_seconds(images)

    train = bisect_right(range(plan.labels + 1), PROBE_SHARE * seconds, key=price) - 1
    train = min(max(train, _LEAST_PROBED, labels.least), plan.labels)
    each_val = embedding + measured.embedding(plan.trained, labels.decoding) + _reading(measured)
    val = min(max(int(_VAL_SHARE * seconds / each_val), labels.least), labels.val)
    return ScoringPlan(baselines, train, val, seconds=price(train) + val * each_val)


def _reading(measured: Measurements) -> float:
    """Return the seconds to read one labelled image, as the search for duplicates does."""
    assert measured.labels
    return measured.machine.seconds_per_image(0, measured.labels.decoding, None)


def _affordable_labels(
    training: Training, size: ModelCost, measured: Measurements, seconds: float
) -> int:
    """Return how many labelled images there is time to read, and to train on twice."""
    assert measured.labels
    twice = 2 * training.seconds_at(size) / measured.machine.ranks
    most = seconds / max(twice, _reading(measured) / _READING_SHARE)
    return min(measured.labels.train, max(int(most), _LEAST_PROBED, measured.labels.least))


def _plan_at(
    size: ModelCost,
    folding: Folding,
    labels: int,
    training: Training,
    measured: Measurements,
    seconds: float,
) -> FitPlan:
    machine, costs = measured.machine, measured.labels
    assert costs
    network = training.seconds_at(size)
    workers = planning.loader_workers(machine, network, costs.decoding)
    bare = FitPlan(
        trained=size,
        pretrained=size,
        batch_size=0,
        steps=0,
        workers=workers,
        trained_blocks=training.blocks,
        has_new_bands=training.has_new_bands,
        labels=labels,
        folding=folding,
        seconds=seconds,
    )

    probed = min(labels, PROBE_IMAGES_IN_A_JOB)  # by each run, to start its head from
    start = probed * measured.embedding(size, costs.decoding) + costs.fit_seconds(probed) / 2
    other = measured.spent + planning.overhead_seconds(measured, size) + labels * _reading(measured)
    other += plan_probes(measured, planning.baselines_with(measured, size), bare, seconds).seconds
    left = max(seconds - other - folding.held_out * _FOLD_SECONDS, 0) / folding.work
    left = max(left - start, 0)

    most = _EPOCHS * max(labels, min(2 * labels, _FEW_LABELS))
    views = left / machine.seconds_per_image(network, costs.decoding, workers)
    batch = planning.batch_size(machine, min(views, most), labels // 2, _BATCH)
    most_steps = max(most // batch, math.ceil(FitPlan.least_steps / folding.share) + 1)
    steps = min(planning.steps(views, batch, left), most_steps)
    return replace(bare, batch_size=batch, steps=steps, most_steps=most_steps)


def _with_student(
    plan: FitPlan, planner: StudentPlanner, measured: Measurements, seconds: float
) -> FitPlan:
    left = replace(measured, options=[plan.trained], labels=None, spent=TEACHER_SHARE * seconds)
    student = planner(left, seconds)
    if not measured.streamed:
        student = replace(student, images=min(student.images or measured.images, _MOST_DISTILLED))
    taught = {"Student": student.reasons["Student"], "Its targets": student.reasons["Its features"]}
    return replace(plan, student=student, reasons=plan.reasons | taught)


def _describe(folding: Folding) -> str:
    which = f"each of {folding.folds} folds in turn"
    if folding.held_out < folding.folds:
        which = f"{folding.held_out} of {folding.folds} folds"
    if folding.trains_on_all:
        return f"{which}; then a last run learns from all labels."
    return f"{which}; with so many labels, one long run gains more than a second on all of them."
