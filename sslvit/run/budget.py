"""`train.minutes`: the steps that fit, once all else that the run does is allowed for."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from sslvit.backbones.build import create
from sslvit.data.loading.batches import Batch, TrainingBatches
from sslvit.errors import require
from sslvit.evaluation import speed
from sslvit.run.monitoring.monitor import images_in_checks
from sslvit.run.setup import Run
from sslvit.runtime import clock, distributed
from sslvit.runtime.console import say, warn
from sslvit.runtime.schedules import Step
from sslvit.training.trainer import Trainer

_TRIAL = 0.03  # of the budget goes into timing steps,
_LONGEST_TRIAL = 120  # and at most so many seconds
_LEAST_TRAINING = 0.1  # of the budget, even if all else has used it up
_SAVED_PER_SECOND = 1e8  # bytes of a checkpoint
_REPORT_SECONDS, _REPORT_IMAGES = 4, 150


def fit_to_minutes(run: Run, trainer: Trainer, endless: TrainingBatches) -> int:
    """Times real steps, loading and compiling included, and then undoes them."""
    train = run.config.train
    assert train.minutes
    budget = 60 * train.minutes
    if rough := trainer.plan.images_per_second:
        one_step = distributed.slowest(train.batch_size / rough)
        require(
            one_step < budget,
            f"One step of {train.batch_size:,} images takes about {one_step / 60:.2g} minutes "
            "here, more than train.minutes. Lower train.batch_size, or give it longer.",
        )
    with trainer.undone():
        per_step = _time_phases(run, trainer, endless, min(_TRIAL * budget, _LONGEST_TRIAL))
    per_image = _seconds_per_image(run)
    left = budget - distributed.slowest(clock.elapsed())

    steps = max(1, int(left / per_step))
    for _ in range(3):  # the other work grows with the steps, but slowly
        other = per_image * _images_embedded(run, trainer, steps) + _saving(run, steps)
        steps = max(1, int(max(left - other, _LEAST_TRAINING * budget) / per_step))
    if left - other < _LEAST_TRAINING * budget:
        warn("Starting up and scoring leave no time to train, so this will run over its budget.")
    say(f"The time allows {steps:,} steps, at {per_step:.2g} seconds each.")
    return steps


def with_steps(run: Run, steps: int) -> Run:
    config = replace(run.config, train=replace(run.config.train, steps=steps))
    identity = replace(run.identity, settings=run.identity.settings | {"train.steps": steps})
    return replace(run, config=config, identity=identity)


def _time_phases(run: Run, trainer: Trainer, endless: TrainingBatches, seconds: float) -> float:
    """The seconds that a step takes, on average over the run's resolutions."""
    phases, times = endless.phases, []
    for decoder, transform in phases:
        one_size = replace(endless, decoder=decoder, transform=transform, earlier=())
        with one_size.steps(0, None, run.config.data.workers, run.world.device) as batches:
            times.append(_time_steps(trainer, batches, seconds / len(phases)))
    return fmean(times)


def _time_steps(trainer: Trainer, batches: Iterator[Batch], seconds: float) -> float:
    times: list[float] = []
    while sum(times[1:]) < seconds:  # the first step compiles and allocates
        began = clock.elapsed()
        trainer.step(batches, Step(99, 100)).applied.item()  # so late that nothing is frozen
        times.append(distributed.slowest(clock.elapsed() - began))
        if times[0] >= 3 * seconds and not trainer.plan.compile:  # too dear to repeat
            return times[0]
    return fmean(times[1:])


def _seconds_per_image(run: Run) -> float:
    encoder = run.objective.encoder()
    encoder = create(encoder.spec) if run.config.train.fsdp else encoder
    quiet = replace(run.extractor, quiet=True)
    rate = speed.images_per_second(encoder, run.data.train, quiet)
    run.objective.train()
    return 1 / (rate * run.world.num_processes)


def _images_embedded(run: Run, trainer: Trainer, steps: int) -> int:
    """By checks, validation, the final score and the report."""
    train, data = replace(run.config.train, steps=steps), run.data
    images = images_in_checks(run, replace(trainer.plan, steps=steps))
    if data.val and run.config.supervised:
        images += len(data.val) * (1 + steps // train.steps_between_validations(len(data.train)))
    elif data.val and data.labelled:
        images += len(data.val) + len(data.labelled)
    return images + _REPORT_IMAGES * train.report


def _saving(run: Run, steps: int) -> float:
    """Seconds for the checkpoints, with their two moments, and for drawing the report."""
    train = run.config.train
    size = sum(p.nbytes * (3 if p.requires_grad else 1) for p in run.objective.parameters())
    checkpoints = 1 + steps // train.checkpoint_every
    return checkpoints * size / _SAVED_PER_SECOND + _REPORT_SECONDS * train.report
