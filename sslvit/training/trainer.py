"""The training loop, for every objective: mixed precision, gradient accumulation, DDP or FSDP."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from accelerate import PartialState
from torch import Tensor

from sslvit.data.loading.batches import Batch
from sslvit.errors import InputError, RunError, Stopped
from sslvit.objectives.base import Objective
from sslvit.runtime import clock, distributed, hardware, seeds, torch_internals
from sslvit.runtime.console import Progress
from sslvit.runtime.schedules import Step
from sslvit.runtime.threads import side_by_side
from sslvit.tasks.score import Score
from sslvit.training import batch_norms, plan, sharding
from sslvit.training.checkpoint import Checkpoints
from sslvit.training.optimizer import Optimizer
from sslvit.training.signals import StopRequests
from sslvit.training.train_config import OptimConfig, TrainConfig

Tick = Callable[[], None]  # called after each micro-batch
_HEADROOM = 8  # under the first loss scale that fits, so that the next steps fit too


class Outcome(NamedTuple):
    """The result of one optimizer step. It stays on the device, which a read would stall."""

    scalars: dict[str, Tensor]  # means over the global batch
    applied: Tensor  # false if the step was skipped
    overflowed: Tensor  # true if that was only because fp16's loss scale was too high
    unreadable: Tensor  # images in the global batch


class _Pass(NamedTuple):
    """What one micro-batch adds to a step."""

    means: dict[str, Tensor]
    gradients: dict[Tensor, Tensor]  # by parameter, unless they are in its `grad` already


class Span(NamedTuple):
    """The steps to take."""

    start: int  # steps already taken
    total: Callable[[int], int]  # from the steps done to the run's length, as known by then
    until: int | None = None  # a step at which to stop before the end
    deadline: float | None = None  # a time at which to stop, in seconds of `clock.elapsed`
    min_steps: int = 0  # which no deadline cuts short

    def stop(self, done: int) -> int:
        return self.until or self.total(done)

    def is_past_deadline(self, done: int) -> bool:
        """Return whether time is up on any rank. Every rank must call it."""
        if self.deadline is None or done < self.min_steps:
            return False
        return distributed.any_rank(clock.elapsed() > self.deadline)


class Observer(Protocol):
    """What the loop reports to."""

    status: str  # for the progress bar

    @property
    def diverging(self) -> bool:
        """Whether the latest steps were all skipped, as of the last `log`."""

    def timed(self, batches: Iterator[Batch]) -> Iterator[Batch]: ...

    def record(self, outcome: Outcome, lr: float) -> None: ...

    def score(self, done: int, total: int) -> Score | None:
        """Return a score if one is due. The loop calls it after each step."""

    def log(self, done: int, total: int, score: Score | None = None) -> None:
        """Log a summary of the steps recorded since the last call, if there are any."""


class Trainer:
    def __init__(
        self,
        objective: Objective,
        world: PartialState,
        config: TrainConfig,
        optim: OptimConfig,
        steps: int,
        seed: int,
        precision: str,
    ) -> None:
        self.objective, self.world = objective, world
        self.config, self.seed, self._requests = config, seed, StopRequests()
        self.plan = plan.prepare(objective, config, steps, world, precision)
        self.model: Any = objective
        if self.plan.sharded:
            sharding.shard(objective, objective.list_blocks(), world.device, self.plan.precision)
        elif world.num_processes > 1:
            self.model = torch.nn.parallel.DistributedDataParallel(
                objective,
                gradient_as_bucket_view=True,
                # A model that no family knows may have layers that the loss does not reach.
                find_unused_parameters=not objective.backbone.pretrains,
            )
        self.optimizer = Optimizer(optim, objective, config.batch_size, self.plan.precision)

    def compile(self) -> None:
        """Compile the objective if the plan says so. It is slow, so `__init__` leaves it out."""
        if self.plan.compile:
            modules, required = plan.compilable(self.objective), self.config.compile is True
            compiled = plan.compile_in_place(modules, self.world.device, required)
            self.plan = replace(self.plan, compile=compiled)

    @contextmanager
    def rolled_back(self) -> Iterator[None]:
        """Undo the steps taken inside the block, in a trainer that had taken none before."""
        state = itertools.chain(self.objective.parameters(), self.objective.buffers())
        tensors = [torch_internals.local_shard(tensor).detach() for tensor in state]
        before = [tensor.to("cpu", copy=True) for tensor in tensors]
        yield
        for tensor, old in zip(tensors, before, strict=True):
            tensor.copy_(old)
        optim, size = self.optimizer.config, self.config.batch_size
        self.optimizer = Optimizer(optim, self.objective, size, self.plan.precision)

    def fit(
        self, batches: Iterator[Batch], span: Span, monitor: Observer, checkpoints: Checkpoints
    ) -> None:
        done, accumulation = span.start, self.plan.split.accumulation
        checkpoints.saved_step = done
        with (
            self._requests as requests,
            Progress("Training", span.stop(done) * accumulation, done * accumulation) as progress,
        ):
            batches = monitor.timed(requests.guard(batches))
            while done < span.stop(done):
                step = Step(done, span.total(done))
                progress.note = f"step {done + 1:,}/{step.total:,}{monitor.status}"
                try:
                    outcome = self.step(batches, step, lambda: progress.advance(1))
                except (InputError, RunError) as error:
                    self._save_and_raise(step, error, monitor, checkpoints)
                monitor.record(outcome, self.optimizer.lr(step))
                done += 1
                if span.is_past_deadline(done):
                    span = span._replace(until=done)
                progress.total = span.stop(done) * accumulation
                self._log_and_save(done, span, monitor, checkpoints)
            progress.note = f"step {done:,}/{span.total(done):,}{monitor.status}"

    def _log_and_save(
        self, done: int, span: Span, monitor: Observer, checkpoints: Checkpoints
    ) -> None:
        total, last = span.total(done), done == span.stop(done)
        score = monitor.score(done, total)
        save = last or done % self.config.checkpoint_every == 0 or checkpoints.is_best(score)
        # A line at every checkpoint keeps the log of a resumed run the same.
        if save or score or done % self.config.log_every == 0:
            monitor.log(done, total, score)
        # Weights whose steps keep failing must not push the good checkpoints out.
        if save and (last or not monitor.diverging):
            checkpoints.save(done, self.objective, self.optimizer, score)

    def _save_and_raise(
        self, step: Step, error: Exception, monitor: Observer, checkpoints: Checkpoints
    ) -> NoReturn:
        """Save the step before and raise. A step may take minutes, but changes nothing midway."""
        monitor.log(step.index, step.total)
        if step.index > checkpoints.saved_step and not monitor.diverging:
            checkpoints.save(step.index, self.objective, self.optimizer)
        if not isinstance(error, Stopped):
            raise error
        outcome = "No step was saved, so the same command again starts afresh."
        if saved := checkpoints.saved_step:
            outcome = f"Step {saved:,} is saved. Run the same command again to resume."
        raise Stopped(error.signal, outcome) from None

    def step(self, batches: Iterator[Batch], step: Step, tick: Tick = lambda: None) -> Outcome:
        """Take one optimizer step, with gradient accumulation over its micro-batches."""
        micro_batches = itertools.islice(batches, self.plan.split.accumulation)
        if step.index == 0 and self.plan.precision == "fp16":
            return self._first_step_in_fp16(list(micro_batches), step, tick)
        return self._step(micro_batches, step, tick)

    def _first_step_in_fp16(self, micro_batches: list[Batch], step: Step, tick: Tick) -> Outcome:
        """Repeat the step until the loss scale fits, which would otherwise cost up to 16 steps."""
        outcome = self._step(micro_batches, step, tick)
        if outcome.overflowed:
            while outcome.overflowed:
                outcome = self._step(micro_batches, step, lambda: None)
            self.optimizer.lower_loss_scale(_HEADROOM)
        return outcome

    def _gradients(self, batches: Iterable[Batch], step: Step, tick: Tick) -> dict[str, Tensor]:
        """Accumulate gradients, and return this rank's part of the means of `forward`'s outputs."""
        sums: dict[str, Tensor] = {}
        at_once = self.plan.at_once
        run = self._backward if at_once == 1 else self._backward_in_thread
        with side_by_side(lambda each: run(*each, step), enumerate(batches), at_once) as passes:
            for means, gradients in passes:
                # In order, so that a run repeats exactly. Autograd would hang beside the threads.
                while gradients:
                    parameter, gradient = gradients.popitem()
                    if parameter.grad is None:
                        parameter.grad = torch.empty_like(parameter).copy_(gradient)
                    else:
                        parameter.grad.add_(gradient)
                for name, value in means.items():
                    sums[name] = sums.get(name, 0) + value
                tick()
        return sums

    def _backward(self, micro: int, batch: Batch, step: Step) -> _Pass:
        split, ddp = self.plan.split, self.model is not self.objective
        seeds.seed_all(self.seed, "step", step.index, *split.seed(micro))
        # FSDP reduces every time, because unreduced gradients are not sharded.
        with self.model.no_sync() if ddp and micro < split.accumulation - 1 else nullcontext():
            loss, means = self._forward(micro, batch, step)
            loss.backward()
        return _Pass(means, {})

    def _backward_in_thread(self, micro: int, batch: Batch, step: Step) -> _Pass:
        self._requests.check()  # it may have been queued before the signal
        with seeds.own_generator(self.seed, "step", step.index, *self.plan.split.seed(micro)):
            loss, means = self._forward(micro, batch, step)
        parameters = list(self.optimizer.parameters.values())
        found = zip(
            parameters, torch.autograd.grad(loss, parameters, allow_unused=True), strict=True
        )
        return _Pass(means, {parameter: grad for parameter, grad in found if grad is not None})

    def _forward(self, micro: int, batch: Batch, step: Step) -> tuple[Tensor, dict[str, Tensor]]:
        """Return a micro-batch's part of the scaled loss, and of the outputs' means."""
        split = self.plan.split
        # Micro-batches may differ in size, and gradients are averaged over the ranks.
        fraction = split.counts(micro) * len(batch["labels"]) / split.batch_size
        # Threads would share autocast's cache, and each empties it when it is done.
        with hardware.autocast(self.world.device, self.plan.precision, self.plan.at_once == 1):
            outputs = self.model(batch, step)
        loss = self.optimizer.scaler.scale(outputs["loss"] * fraction * split.ranks)
        outputs = outputs | {"unreadable": batch["unreadable"].float().mean()}
        return loss, {name: value.detach().float() * fraction for name, value in outputs.items()}

    def _step(self, micro_batches: Iterable[Batch], step: Step, tick: Tick) -> Outcome:
        statistics = batch_norms.Snapshot(self.objective.backbone)
        with ExitStack() as stack:
            if self.plan.compile and self.config.compile == "auto":
                stack.enter_context(torch_internals.compile_errors_suppressed())
            if self.plan.sharded:
                stack.callback(sharding.reshard, self.objective)
            try:
                sums = self._gradients(micro_batches, step, tick)
            except (InputError, RunError):  # the step before is saved then
                statistics.undo()
                raise

        means = distributed.all_reduce_sums(sums)
        unreadable = means.pop("unreadable") * self.plan.split.batch_size
        finite = torch.stack([value.isfinite().all() for value in means.values()]).all()
        scale = self.optimizer.loss_scale()
        applied, norm = self.optimizer.step(step, finite)
        statistics.keep_if(applied, self.plan.split.ranks)
        # The scaler's own skip. Once the scale is down to 1, the gradient itself is too large.
        overflowed = finite & (self.optimizer.loss_scale() < scale) & (scale > 1)
        scalars = {name: value for name, value in means.items() if not value.ndim}
        scalars |= self._after_step(replace(step, applied=applied), means)
        return Outcome(scalars | {"grad_norm": norm}, applied, overflowed, unreadable)

    @torch.no_grad()
    def _after_step(self, step: Step, means: dict[str, Tensor]) -> dict[str, Tensor]:
        """Call `after_step`. The host cannot tell a skipped step, so the device undoes that one."""
        tensors = {name: value for name, value in means.items() if value.ndim}
        # `after_step` leaves a backbone's buffers alone.
        buffers = self.objective.outside_backbones(self.objective.named_buffers()).values()
        before = [buffer.clone() for buffer in buffers]
        scalars = self.objective.after_step(step, tensors)
        for buffer, old in zip(buffers, before, strict=True):
            buffer.copy_(buffer.where(step.applied, old))
        return scalars or {}
