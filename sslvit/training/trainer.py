"""The training loop, for every objective."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import torch
from accelerate import PartialState
from torch import Tensor

from sslvit.data.loading.batches import Batch
from sslvit.errors import InputError, RunError, Stopped
from sslvit.objectives.base import Objective
from sslvit.run.monitoring.health import above_chance
from sslvit.run.monitoring.meters import Outcome, Tally
from sslvit.run.monitoring.tracking import Tracker
from sslvit.runtime import distributed, hardware, seeds, torch_internals
from sslvit.runtime.console import Progress, say, warn
from sslvit.runtime.schedules import Step
from sslvit.training import compiling, plan, sharding
from sslvit.training.checkpoint import Checkpoints, Score
from sslvit.training.optimizer import Optimizer
from sslvit.training.signals import StopRequests
from sslvit.training.train_config import OptimConfig, TrainConfig

_HEADROOM = 8  # under the first loss scale that fits, so that the next steps fit too


class Course(NamedTuple):
    start: int  # the steps already taken
    total: Callable[[int], int]  # the run's steps, as known when so many are done
    until: int | None = None  # to stop before the end


class Observer(Protocol):
    def score(self, done: int, total: int) -> Score | None:
        """Asked after each step; answers when a score is due."""

    def read(self, line: dict[str, Any]) -> None:
        """Gets each line that is logged."""


class Trainer:
    def __init__(
        self,
        objective: Objective,
        world: PartialState,
        config: TrainConfig,
        optim: OptimConfig,
        steps: int,
        seed: int,
    ) -> None:
        self.objective, self.world = objective, world
        self.config, self.seed = config, seed
        self.plan = plan.prepare(objective, config, steps, world)
        self.model: Any = objective
        if self.plan.sharded:
            sharding.shard(objective, plan.blocks(objective), world.device, self.plan.precision)
        elif world.num_processes > 1:
            self.model = torch.nn.parallel.DistributedDataParallel(
                objective, gradient_as_bucket_view=True
            )
        self.optimizer = Optimizer(optim, objective, config.batch_size, self.plan.precision)

    def compile(self) -> None:
        """If the plan says so. It comes apart from the rest because it takes a while."""
        if self.plan.compile:
            modules, required = plan.compilable(self.objective), self.config.compile is True
            compiled = compiling.compile_in_place(modules, self.world.device, required)
            self.plan = replace(self.plan, compile=compiled)

    def fit(
        self,
        batches: Iterator[Batch],
        course: Course,
        tally: Tally,
        tracker: Tracker,
        checkpoints: Checkpoints,
        observer: Observer,
    ) -> None:
        config, accumulation = self.config, self.plan.split.accumulation
        done, total = course.start, course.total(course.start)
        best, saved, latest = checkpoints.top1_to_beat(), done, ""
        lr = 0.0  # of the last step

        def log(score: Score | None = None) -> str:
            values = tally.close() | {"lr": lr, "progress": done / total}
            if score and "balanced" in score:  # a classifier's
                values |= {f"val_{key}": score[key] for key in ("top1", "top5", "balanced")}
                values["val_above_chance"] = above_chance(score)
            tracker.log(done, values)
            observer.read({"step": done, **values})
            tally.check(done, last=done == total)
            return _announce(done, values)

        with (
            StopRequests() as requests,
            Progress("Training", total * accumulation, done=done * accumulation) as progress,
        ):
            batches = tally.timing(requests.guard(batches))
            while done < (course.until or total):
                step, progress.note = Step(done, total), f"step {done + 1:,}/{total:,}{latest}"
                try:
                    tally.add(self.step(batches, step, lambda: progress.advance(1)))
                except (InputError, RunError) as error:
                    # A step can take minutes and changes nothing before its end: it is given up.
                    if tally.steps:
                        log()
                    if done > saved and tally.skipped_in_a_row < 2:
                        checkpoints.save(done, self.objective, self.optimizer, self.world)
                    if isinstance(error, Stopped):
                        raise Stopped(
                            error.signal, "Run the same command again to resume."
                        ) from None
                    raise
                done, total, lr = done + 1, course.total(done + 1), self.optimizer.lr(step)
                last = done == (course.until or total)
                progress.total = (course.until or total) * accumulation

                with tally.paused():
                    score = observer.score(done, total)
                improved = score is not None and score["top1"] > best
                saving = done % config.checkpoint_every == 0 or last or improved
                # A line at every checkpoint keeps the log of a resumed run the same.
                if saving or score or done % config.log_every == 0:
                    latest = log(score)
                # Weights whose steps keep failing must not push the good checkpoints out.
                if saving and (tally.skipped_in_a_row < 2 or last):
                    checkpoints.save(done, self.objective, self.optimizer, self.world, score)
                    saved, best = done, score["top1"] if score and improved else best
            progress.note = f"step {done:,}/{total:,}{latest}"

    def step(
        self, batches: Iterator[Batch], step: Step, tick: Callable[[], None] = lambda: None
    ) -> Outcome:
        """One optimizer step. Its outcome stays on the device: reading it would stall that."""
        micro_batches = itertools.islice(batches, self.plan.split.accumulation)
        if step.index == 0 and self.plan.precision == "fp16":
            return self._first_step_in_fp16(list(micro_batches), step, tick)
        return self._step(micro_batches, step, tick)

    def _first_step_in_fp16(
        self, micro_batches: list[Batch], step: Step, tick: Callable[[], None]
    ) -> Outcome:
        """Repeated until the loss scale fits, which would otherwise cost up to 16 steps."""
        outcome = self._step(micro_batches, step, tick)
        if outcome.overflowed:
            while outcome.overflowed:
                outcome = self._step(micro_batches, step, lambda: None)
            self.optimizer.lower_loss_scale(_HEADROOM)
        return outcome

    def _gradients(
        self, micro_batches: Iterable[Batch], step: Step, tick: Callable[[], None]
    ) -> dict[str, Tensor]:
        """Accumulates them, and returns this rank's part of the means of `forward`'s outputs."""
        split, ddp = self.plan.split, self.model is not self.objective
        sums: dict[str, Tensor] = {}
        for micro, batch in enumerate(micro_batches):
            seeds.seed_all(self.seed, "step", step.index, split.rank, micro)
            # Micro-batches may differ in size, and gradients are averaged over the ranks.
            share = len(batch["labels"]) / split.batch_size
            # FSDP reduces every time, because unreduced gradients are not sharded.
            with self.model.no_sync() if ddp and micro < split.accumulation - 1 else nullcontext():
                with hardware.autocast(self.world.device, self.plan.precision):
                    outputs = self.model(batch, step)
                self.optimizer.scaler.scale(outputs["loss"] * share * split.ranks).backward()
            outputs = outputs | {"unreadable": batch["unreadable"].float().mean()}
            for name, value in outputs.items():
                sums[name] = sums.get(name, 0) + value.detach().float() * share
            tick()
        return sums

    def _step(
        self, micro_batches: Iterable[Batch], step: Step, tick: Callable[[], None]
    ) -> Outcome:
        with ExitStack() as stack:
            if self.plan.compile and self.config.compile == "auto":
                stack.enter_context(torch_internals.compile_errors_suppressed())
            if self.plan.sharded:
                stack.callback(sharding.reshard, self.objective)
            sums = self._gradients(micro_batches, step, tick)

        means = distributed.sum_each(sums)
        unreadable = means.pop("unreadable") * self.plan.split.batch_size
        finite = torch.stack([value.isfinite().all() for value in means.values()]).all()
        scale = self.optimizer.loss_scale()
        applied, norm = self.optimizer.step(step, finite)
        # The scaler's own skip. Once the scale is down to 1, the gradient itself is too large.
        overflowed = finite & (self.optimizer.loss_scale() < scale) & (scale > 1)
        scalars = {name: value for name, value in means.items() if not value.ndim}
        scalars |= self._after_step(replace(step, applied=applied), means)
        return Outcome(scalars | {"grad_norm": norm}, applied, overflowed, unreadable)

    @torch.no_grad()
    def _after_step(self, step: Step, means: dict[str, Tensor]) -> dict[str, Tensor]:
        """Whether the step was skipped is not known on the host, so its traces are undone."""
        tensors = {name: value for name, value in means.items() if value.ndim}
        named = self.objective.named_buffers() if tensors else ()
        buffers = [each for name, each in named if "backbone." not in name]  # those are constants
        before = [buffer.clone() for buffer in buffers]
        scalars = self.objective.after_step(step, tensors)
        for buffer, old in zip(buffers, before, strict=True):
            buffer.copy_(buffer.where(step.applied, old))
        return scalars or {}


def _announce(done: int, values: dict[str, float | None]) -> str:
    """Says what needs a line of its own, and returns the rest for the progress bar."""
    if skipped := values.get("skipped_steps"):
        warn(f"Up to step {done:,}, {skipped} skipped: the loss or gradient was not finite.")
    if "val_top1" in values:
        say(f"Step {done:,}: validation top-1 {values['val_top1']:.2f}%")
    return f"  loss {values['loss'] or math.nan:.4f}  {values['images_per_second']:,.1f} images/s"
