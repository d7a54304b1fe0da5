"""The training loop, for every objective."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Protocol

import torch
from accelerate import Accelerator
from torch import Tensor

from sslvit import distributed, hardware, seeds
from sslvit.console import Progress, say, warn
from sslvit.data.stream import Batch
from sslvit.errors import InputError, RunError
from sslvit.objectives.base import Objective
from sslvit.schedules import Step
from sslvit.training import plan, sharding
from sslvit.training.checkpoint import Checkpoints, Score
from sslvit.training.optimizer import Optimizer
from sslvit.training.settings import OptimConfig, TrainConfig
from sslvit.training.signals import StopRequests
from sslvit.training.tally import Outcome, Tally
from sslvit.training.tracking import Tracker


class Observer(Protocol):
    def score(self, done: int) -> Score | None:
        """Asked after each step; answers when a score is due."""

    def read(self, line: dict[str, Any]) -> None:
        """Gets each line that is logged."""


class Trainer:
    def __init__(
        self,
        objective: Objective,
        accelerator: Accelerator,
        config: TrainConfig,
        optim: OptimConfig,
        steps: int,
        seed: int,
    ) -> None:
        self.objective, self.accelerator = objective, accelerator
        self.config, self.seed = config, seed
        self.plan = plan.prepare(objective, config, steps, accelerator)
        if self.plan.sharded:
            self.model = sharding.shard(objective, plan.blocks(objective), accelerator.device)
        else:
            self.model = accelerator.prepare_model(objective)  # DDP when there are several ranks
        self.optimizer = Optimizer(optim, objective, config.batch_size, self.plan.precision)

    def fit(
        self,
        batches: Iterator[Batch],
        steps: range,
        tally: Tally,
        tracker: Tracker,
        checkpoints: Checkpoints,
        observer: Observer,
    ) -> None:
        config, total, each = self.config, self.plan.steps, self.plan.split.accumulation
        best, saved, latest = (checkpoints.best() or [-math.inf])[0], steps.start, ""

        def log(done: int, score: Score | None = None) -> str:
            values = tally.close() | {"lr": self.optimizer.lr(Step(done - 1, total))}
            values["progress"] = done / total
            if score and "balanced" in score:  # a classifier's
                values |= {f"val_{key}": score[key] for key in ("top1", "top5", "balanced")}
                chance = 100 / len(score["per_class"])
                values["val_above_chance"] = score["balanced_interval"][0] - chance
            tracker.log(done, values)
            observer.read({"step": done, **values})
            tally.check(done, last=done == total)
            return _announce(done, values)

        with (
            StopRequests() as requests,
            Progress("Training", steps.stop * each, done=steps.start * each) as progress,
        ):
            batches = tally.timing(requests.guard(batches))
            for index in steps:
                done = index + 1
                progress.note = f"step {done:,}/{total:,}{latest}"
                try:
                    tally.add(self.step(batches, Step(index, total), lambda: progress.advance(1)))
                except (InputError, RunError):
                    # A step can take minutes and changes nothing before its end: it is given up.
                    if tally.steps:
                        log(index)
                    if index > saved and tally.skipped_in_a_row < 2:
                        checkpoints.save(index, self.objective, self.optimizer, self.accelerator)
                    raise

                with tally.paused():
                    score = observer.score(done)
                improved = score is not None and score["top1"] > best
                saving = done % config.checkpoint_every == 0 or done == steps.stop or improved
                # A line at every checkpoint keeps the log of a resumed run the same.
                if saving or score or done % config.log_every == 0:
                    latest = log(done, score)
                # Weights whose steps keep failing must not push the good checkpoints out.
                if saving and (tally.skipped_in_a_row < 2 or done == steps.stop):
                    checkpoints.save(done, self.objective, self.optimizer, self.accelerator, score)
                    saved, best = done, score["top1"] if score and improved else best
            progress.note = f"step {steps.stop:,}/{total:,}{latest}"

    def step(
        self, batches: Iterator[Batch], step: Step, tick: Callable[[], None] = lambda: None
    ) -> Outcome:
        """One optimizer step. Its outcome stays on the device: reading it would stall that."""
        split, accelerator = self.plan.split, self.accelerator
        sums: dict[str, Tensor] = {}
        for micro in range(split.accumulation):
            batch = next(batches)
            seeds.seed_all(self.seed, "step", step.index, split.rank, micro)
            # Micro-batches may differ in size, and gradients are averaged over the ranks.
            share = len(batch["labels"]) / split.batch_size
            # FSDP reduces every time, because unreduced gradients are not sharded.
            reducing = micro == split.accumulation - 1 or self.plan.sharded
            with nullcontext() if reducing else accelerator.no_sync(self.model):
                with hardware.autocast(accelerator.device, self.plan.precision):
                    outputs = self.model(batch, step)
                self.optimizer.scaler.scale(outputs["loss"] * share * split.ranks).backward()
            for name, value in (
                outputs | {"unreadable": batch["unreadable"].float().mean()}
            ).items():
                sums[name] = sums.get(name, 0) + value.detach().float() * share
            tick()

        means = distributed.sum_each(sums)
        unreadable = means.pop("unreadable") * split.batch_size
        finite = torch.stack([value.isfinite().all() for value in means.values()]).all()
        applied, norm = self.optimizer.step(step, finite)
        scalars = {name: value for name, value in means.items() if not value.ndim}
        scalars |= self._after_step(replace(step, applied=applied), means)
        return Outcome(scalars | {"grad_norm": norm}, applied, unreadable)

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
