"""`train.minutes`: the steps that fit, once all else that the run does is allowed for."""

import itertools
import sys
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import NamedTuple

from sslvit.backbones.build import create
from sslvit.data.loading import loader
from sslvit.data.loading.batches import Batch, TrainingBatches
from sslvit.data.sources.source import Source
from sslvit.errors import require
from sslvit.evaluation import speed
from sslvit.evaluation.features import Extractor, ample_resolution
from sslvit.run.monitoring.monitor import images_in_checks
from sslvit.run.setup import Run
from sslvit.runtime import clock, distributed
from sslvit.runtime.console import say
from sslvit.runtime.schedules import Step
from sslvit.training.trainer import Trainer

_TRIAL = 0.03  # of the budget goes into timing steps,
_LONGEST_TRIAL = 120  # and at most so many seconds
_SAVED_PER_SECOND = 1e8  # bytes of a checkpoint
_REPORT_SECONDS, _REPORT_IMAGES = 4, 150


class Limits(NamedTuple):
    """The bounds of a timed run. A job that gives a `deadline` has checked its budget itself."""

    least_steps: int = 2  # the first has a learning rate of 0
    most_steps: int | None = None
    deadline: float | None = None  # in seconds of `clock`


def fit_to_minutes(run: Run, trainer: Trainer, endless: TrainingBatches, limits: Limits) -> int:
    """Return the steps that fit, by timing real ones with their loading, which are then undone."""
    train = run.config.train
    assert train.minutes
    budget = 60 * train.minutes
    if (rough := trainer.plan.images_per_second) and limits.deadline is None:
        one_step = distributed.slowest(train.batch_size / rough)
        require(
            one_step < budget,
            f"One step of {train.batch_size:,} images takes about {one_step / 60:.2g} minutes "
            "here, more than train.minutes. Lower train.batch_size, or give it longer.",
        )
    with trainer.undone():
        per_step = _time_phases(run, trainer, endless, min(_TRIAL * budget, _LONGEST_TRIAL))
    other_work = _other_work(run, trainer)
    spent = distributed.slowest(clock.elapsed())

    def end_after(steps: int) -> float:
        return spent + steps * per_step + other_work(steps)

    least = end_after(limits.least_steps)
    require(
        least <= budget or limits.deadline,
        f"train.minutes={train.minutes:g} leaves no time to train on this machine, once the run "
        f"has started and is scored. Give it {clock.ample_minutes(least):g} or more.",
    )
    most = min(int(budget / per_step), limits.most_steps or sys.maxsize)
    steps = max(bisect_right(range(1, most + 1), budget, key=end_after), limits.least_steps)
    why = "The limit on epochs" if steps == limits.most_steps else "The time"
    say(f"{why} allows {steps:,} steps, at {per_step:.2g} seconds each.")
    return steps


def with_steps(run: Run, steps: int) -> Run:
    config = replace(run.config, train=replace(run.config.train, steps=steps))
    identity = replace(run.identity, settings=run.identity.settings | {"train.steps": steps})
    return replace(run, config=config, identity=identity)


def _time_phases(run: Run, trainer: Trainer, endless: TrainingBatches, seconds: float) -> float:
    """Return the seconds that a step takes, on average over the run's resolutions."""
    phases, times = endless.phases, []
    workers, device = run.config.data.workers, run.world.device
    for decoder, transform in phases:
        one_size = replace(endless, decoder=decoder, transform=transform, earlier=())
        queued = loader.batches_ahead(one_size, workers, device)
        with one_size.steps(0, None, workers, device) as batches:
            times.append(_time_steps(trainer, batches, queued, seconds / len(phases)))
    return fmean(times)


def _time_steps(trainer: Trainer, batches: Iterator[Batch], queued: int, seconds: float) -> float:
    def step() -> None:
        trainer.step(batches, Step(99, 100)).applied.item()  # so late that nothing is frozen

    timed = partial(clock.seconds_each, step, warm_up=False, agreed=distributed.slowest)
    first = timed()  # which compiles and allocates
    if first >= 3 * seconds and not trainer.plan.compile:  # too dear to repeat
        return first
    # Batches that were made in the meantime would hide a loader that cannot keep up.
    deque(itertools.islice(batches, queued), maxlen=0)
    return timed(seconds)


def _other_work(run: Run, trainer: Trainer) -> Callable[[int], float]:
    """Return the seconds for checks, scores, checkpoints and the report, given the steps."""
    encoder, data = run.objective.encoder(), run.data
    encoder = create(encoder.spec) if run.config.train.fsdp else encoder
    exact, images = replace(run.extractor, quiet=True), data.train.at_hand()
    network = 1 / speed.images_per_second(encoder, images, exact)
    run.objective.train()

    def per_image(source: Source, extractor: Extractor) -> float:
        decoding = speed.decoding_seconds(encoder, source, extractor)
        return speed.Machine.of(run.world).seconds_per_image(network, decoding, extractor.workers)

    checked = per_image(images, replace(exact, resolution=ample_resolution(encoder)))
    held_out = data.val or data.calibration
    scored = per_image(held_out.source, exact) if held_out else 0

    def seconds(steps: int) -> float:
        in_checks = images_in_checks(run, replace(trainer.plan, steps=steps))
        in_report = _REPORT_IMAGES * run.config.train.report
        embedding = checked * (in_checks + in_report) + scored * _images_scored(run, steps)
        return embedding + _saving(run, steps)

    return seconds


def _images_scored(run: Run, steps: int) -> int:
    """Count those that validation, calibration and the final score read."""
    train, data = replace(run.config.train, steps=steps), run.data
    if data.val and run.config.supervised:
        return len(data.val) * (1 + steps // train.steps_between_validations(len(data.train)))
    if data.val and data.labelled:  # the search for leaks reads them too
        return 2 * (len(data.val) + len(data.labelled))
    return len(data.calibration or ())


def _saving(run: Run, steps: int) -> float:
    """Seconds for the checkpoints, with their two moments, and for drawing the report."""
    train = run.config.train
    size = sum(p.nbytes * (3 if p.requires_grad else 1) for p in run.objective.parameters())
    checkpoints = 1 + steps // train.checkpoint_every
    return checkpoints * size / _SAVED_PER_SECOND + _REPORT_SECONDS * train.report
