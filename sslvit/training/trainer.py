"""The training loop, for every objective."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from accelerate import Accelerator
from torch import Tensor

from sslvit import distributed, hardware, seeds
from sslvit.console import Progress, say
from sslvit.data.stream import Batch
from sslvit.errors import RunError
from sslvit.objectives.base import Objective
from sslvit.schedules import Step
from sslvit.training import plan
from sslvit.training.checkpoint import Checkpoints, Score
from sslvit.training.optimizer import Optimizer
from sslvit.training.settings import OptimConfig, TrainConfig
from sslvit.training.tracking import Tracker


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
        self.model = accelerator.prepare_model(objective)  # DDP when there are several ranks
        self.optimizer = Optimizer(optim, objective, config.batch_size, self.plan.precision)

    def fit(
        self,
        batches: Iterator[Batch],
        start: int,
        tracker: Tracker,
        checkpoints: Checkpoints,
        validate: Callable[[int], Score | None],
    ) -> None:
        """`validate` is asked after each step, and answers when a score is due."""
        config, total = self.config, self.plan.steps
        window = _Window(self.accelerator, config.batch_size)
        best = (checkpoints.best() or [-math.inf])[0]
        each, latest = self.plan.split.accumulation, ""
        with Progress("Training", total * each, done=start * each) as progress:
            for index in range(start, total):
                step, done = Step(index, total), index + 1
                progress.note = f"step {done:,}/{total:,}{latest}"
                window.add(self.step(batches, step, lambda: progress.advance(1)))

                with window.paused():
                    score = validate(done)
                saving = done % config.checkpoint_every == 0 or done == total
                if score:
                    self.objective.train()
                    saving, best = saving or score["top1"] > best, max(best, score["top1"])
                # A line at every checkpoint keeps the log of a resumed run the same.
                if saving or score or done % config.log_every == 0:
                    values = window.close() | {"lr": self.optimizer.lr(step)}
                    _stop_if_diverged(values["loss"], done)
                    if score:
                        values |= {f"val_{key}": score[key] for key in ("top1", "top5", "balanced")}
                        say(f"Step {done:,}: validation top-1 {score['top1']:.2f}%")
                    tracker.log(done, values)
                    latest = "  loss {loss:.4f}  {images_per_second:,.1f} images/s".format(**values)
                if saving:
                    self._save(done, checkpoints, score)
            progress.note = f"step {total:,}/{total:,}{latest}"

    def step(
        self, batches: Iterator[Batch], step: Step, tick: Callable[[], None] = lambda: None
    ) -> dict[str, Tensor]:
        """One optimizer step. Its scalars stay on the device: reading one would stall it."""
        split, accelerator = self.plan.split, self.accelerator
        sums: dict[str, Tensor] = {}
        for micro in range(split.accumulation):
            batch = next(batches)
            seeds.seed_all(self.seed, "step", step.index, split.rank, micro)
            # Micro-batches may differ in size, and DDP averages over the ranks.
            weight = len(batch["labels"]) * split.ranks / split.batch_size
            last = micro == split.accumulation - 1
            with nullcontext() if last else accelerator.no_sync(self.model):
                with hardware.autocast(accelerator.device, self.plan.precision):
                    outputs = self.model(batch, step)
                self.optimizer.scaler.scale(outputs["loss"] * weight).backward()
            for name, value in outputs.items():
                sums[name] = sums.get(name, 0) + value.detach().float() * weight
            tick()  # a step of many micro-batches can take minutes
        self.optimizer.step(step)
        means = {
            name: distributed.over_ranks(value, "sum") / split.ranks
            for name, value in sums.items()
            if value.ndim
        }
        with torch.no_grad():
            self.objective.after_step(step, means)
        return {name: value for name, value in sums.items() if not value.ndim}

    def _save(self, done: int, checkpoints: Checkpoints, score: Score | None) -> None:
        # The last update may have broken the weights while its loss was still finite.
        weights = [parameter.detach() for parameter in self.objective.parameters()]
        _stop_if_diverged(torch.nn.utils.get_total_norm(weights).item(), done)
        distributed.on_main(
            self.accelerator, lambda: checkpoints.save(done, self.objective, self.optimizer, score)
        )


class _Window:
    """Means over all ranks and over the steps since the last log line."""

    def __init__(self, accelerator: Accelerator, batch_size: int) -> None:
        self.accelerator, self.batch_size = accelerator, batch_size
        self._open()

    def _open(self) -> None:
        self.sums: dict[str, Tensor] = {}
        self.steps, self.opened = 0, time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.opened += time.perf_counter() - began

    def add(self, scalars: dict[str, Tensor]) -> None:
        self.sums = {name: self.sums.get(name, 0) + value for name, value in scalars.items()}
        self.steps += 1

    def close(self) -> dict[str, float]:
        sums = self.accelerator.reduce(torch.stack(list(self.sums.values())), "sum")
        means = (sums / (self.steps * self.accelerator.num_processes)).tolist()
        rate = self.steps * self.batch_size / (time.perf_counter() - self.opened)
        values = dict(zip(self.sums, means, strict=True)) | {"images_per_second": rate}
        self._open()
        return values


def _stop_if_diverged(value: float, step: int) -> None:
    if not math.isfinite(value):
        raise RunError(
            f"Training diverged by step {step:,}: its numbers are no longer finite. Earlier "
            "checkpoints are kept. Start a new run with a lower optim.lr, or set optim.clip_norm."
        )
