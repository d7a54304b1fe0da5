"""Turns `train.minutes` into steps, allowing for the run's other work, and forecasts its time."""

import itertools
import shlex
import sys
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import torch

from sslvit.backbones.build import create
from sslvit.data.loading import loader
from sslvit.data.loading.batches import Batch, TrainingBatches
from sslvit.data.sources.source import Source
from sslvit.errors import require
from sslvit.features import speed
from sslvit.features.extraction import Extractor, ample_resolution
from sslvit.run.config import RunConfig
from sslvit.run.monitoring.monitor import images_in_online_eval
from sslvit.run.setup import Run
from sslvit.runtime import clock, distributed
from sslvit.runtime.console import say
from sslvit.runtime.schedules import Step
from sslvit.training.plan import Plan
from sslvit.training.trainer import Trainer

_TRIAL_SHARE, _MAX_TRIAL_SECONDS = 0.03, 120  # of the time left, spent on timing steps
_LATE_SHARE = 0.2  # of a run, whose late steps may see more patches
_SAVED_BYTES_PER_SECOND = 1e8  # of a checkpoint
_REPORT_SECONDS, _REPORT_IMAGES = 4, 150
_HOUR = 3600
_LONG_RUN, _LONG_STEP = 3 * _HOUR, 180  # seconds, past which a CPU run gets advice
_UNITS = {"years": 365 * 24 * _HOUR, "days": 24 * _HOUR, "hours": _HOUR, "minutes": 60}
_SMALL_BATCH = 64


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
        one_step = distributed.max_seconds(train.batch_size / rough)
        require(
            one_step < budget,
            f"One step of {train.batch_size:,} images takes about {one_step / 60:.2g} minutes "
            "here, more than train.minutes. Lower train.batch_size, or give it longer.",
        )
    left = max(budget - distributed.max_seconds(clock.elapsed()), budget / 10)
    trial_seconds = min(_TRIAL_SHARE * left, _MAX_TRIAL_SECONDS)
    with trainer.rolled_back():
        per_step = _time_phases(run, trainer, endless, trial_seconds)
    overhead = _overhead(run, trainer)
    spent = distributed.max_seconds(clock.elapsed())

    def end_after(steps: int) -> float:
        return spent + steps * per_step + overhead(steps)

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
    """Return the seconds that a step takes, timed for `seconds` after the `queued` batches."""

    def timed(percent: int, seconds: float = 0) -> float:
        def step() -> None:
            trainer.step(batches, Step(percent, 100)).applied.item()

        return clock.seconds_each(step, seconds, warm_up=False, agreed=distributed.max_seconds)

    first = timed(99)  # which compiles and allocates
    if first >= 3 * seconds and not trainer.plan.compile:  # too slow to repeat
        return first
    if trainer.plan.compile:  # an earlier step may have other shapes
        timed(50)
    # Batches that were made in the meantime would hide a loader that cannot keep up.
    deque(itertools.islice(batches, queued), maxlen=0)
    shares = {50: 1 - _LATE_SHARE, 99: _LATE_SHARE}
    return sum(share * timed(percent, share * seconds) for percent, share in shares.items())


def _overhead(run: Run, trainer: Trainer) -> Callable[[int], float]:
    """Return a function from the steps to the seconds for evaluation, saving and reporting."""
    encoder, data = run.objective.encoder(), run.data
    encoder = create(encoder.spec) if run.config.train.fsdp else encoder
    exact, images = replace(run.extractor, quiet=True), data.train.preview()
    network = 1 / speed.images_per_second(encoder, images, exact, None, encoder.spec.decoder)
    run.objective.train()

    def per_image(source: Source, extractor: Extractor) -> float:
        decoding = speed.decoding_seconds(encoder, source, extractor)
        return speed.Machine.of(run.world).seconds_per_image(network, decoding, extractor.workers)

    each_online = per_image(images, replace(exact, resolution=ample_resolution(encoder)))
    held_out = data.val or data.calibration
    each_scored = per_image(held_out.source, exact) if held_out else 0
    each_scored *= speed.passes_per_image(encoder.spec, held_out.source) if held_out else 1

    train, weights = run.config.train, run.objective.parameters()
    checkpoint_bytes = sum(p.nbytes * (3 if p.requires_grad else 1) for p in weights)  # 2 moments

    def seconds(steps: int) -> float:
        online = images_in_online_eval(run, replace(trainer.plan, steps=steps))
        embedding = each_online * (online + _REPORT_IMAGES * train.report)
        embedding += each_scored * _images_scored(run, steps)
        saving = (1 + steps // train.checkpoint_every) * checkpoint_bytes / _SAVED_BYTES_PER_SECOND
        return embedding + (saving + _REPORT_SECONDS * train.report)

    return seconds


def _images_scored(run: Run, steps: int) -> int:
    """Count the images that validation, calibration and the final score read."""
    train, data = replace(run.config.train, steps=steps), run.data
    if data.val and run.config.supervised:
        return len(data.val) * (1 + steps // train.steps_between_validations(len(data.train)))
    if data.val and data.labelled:  # the search for leaks reads them too
        return 2 * (len(data.val) + len(data.labelled))
    return len(data.calibration or ())


def forecast(config: RunConfig, plan: Plan, steps: int, device: torch.device) -> str:
    """Return a message on how long `steps` will take, or "" if the run is too short to time."""
    if plan.images_per_second is None:
        return ""
    seconds = steps * plan.split.batch_size / plan.images_per_second
    duration, rate = _format_duration(seconds), f"{plan.images_per_second:,.1f} images/s"
    estimate = f"This will take about {duration}, at the {rate} of a trial micro-batch."
    if device.type == "cuda" or (seconds < _LONG_RUN and seconds / steps < _LONG_STEP):
        return estimate
    return f"{estimate}\n{_alternatives(config)}"


def _alternatives(config: RunConfig) -> str:
    batch = min(config.train.batch_size, _SMALL_BATCH)
    folder = shlex.quote(f"output_dir={config.output_dir.rstrip('/')}_short")
    data = config.without_secrets().data.train
    lines = ["That is work for GPUs. It goes on unless you press Ctrl-C. On this machine, instead:"]
    if not (config.supervised or config.backbone.weights):
        lines += [
            "  Adapt public weights to your images:",
            f"    sslvit adapt {shlex.quote(data)}",
            "  Pretrain a small ViT at 32 px:",
            f"    sslvit pretrain --config cifar/mae_vit {shlex.quote(f'data.train={data}')}",
        ]
    lines += [
        "  Train this recipe for an hour, by adding to your command:",
        f"    train.minutes=60 train.batch_size={batch} {folder}",
    ]
    return "\n".join(lines)


def _format_duration(seconds: float) -> str:
    for unit, length in _UNITS.items():
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} seconds"
