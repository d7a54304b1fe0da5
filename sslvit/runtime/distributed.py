"""Joining the processes that a launcher started, and agreeing between them."""

import functools
import importlib.util
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from torch import Tensor

from sslvit.errors import InputError, RunError, require
from sslvit.runtime import hardware, launcher, torch_internals

T = TypeVar("T")

_PATIENCE = timedelta(hours=1)  # for a rank that fetches a batch's shards, or saves
# Opening data may take hours. A rank that stalls in it or dies ends the wait by its own error.
_PATIENCE_AT_START = timedelta(days=14)


def start(threads: int | None = None) -> PartialState:
    """This process's device and place among the ranks. Call it before any long work.

    It makes no `Accelerator`: that would fix one precision for the process, the user's own code
    included.
    """
    launcher.check()
    if not launcher.wants_cpu():
        hardware.check_cards()
    cpu = launcher.wants_cpu() or not torch.accelerator.is_available()  # or CPU ranks never connect
    launcher.pass_on_affinity()
    require(
        not (launcher.pins_cores() and torch.cuda.is_available())
        or importlib.util.find_spec("pynvml"),
        "Your Accelerate settings have enable_cpu_affinity, which needs: pip install nvidia-ml-py",
    )
    world = PartialState(cpu=cpu)
    launched = int(os.environ.get("WORLD_SIZE", "1"))
    require(
        launched == world.num_processes,
        f"{launched} processes were launched, but they did not connect. "
        "Start them with `accelerate launch --multi_gpu` or torchrun.",
    )
    hardware.use_threads(threads)
    meet()
    return world


def stop() -> None:
    _hosts.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def meet(number: int = 0, patience: timedelta = _PATIENCE) -> int:
    """Waits for every rank, and returns the greatest of their numbers."""
    if not dist.is_initialized():
        return number
    options, shared = dist.AllreduceOptions(), torch.tensor([number])
    options.reduceOp, options.timeout = dist.ReduceOp.MAX, patience
    _hosts(dist.group.WORLD).allreduce([shared], options).wait()
    return int(shared)


def slowest(seconds: float) -> float:
    """The longest of the ranks' times, so that all draw the same conclusion from it."""
    return meet(round(seconds * 1e9)) / 1e9


def wait_for_data() -> None:
    """Until every rank has opened its data."""
    meet(patience=_PATIENCE_AT_START)


@functools.cache
def _hosts(world: Any) -> Any:
    """The ranks again, over gloo. Unlike NCCL, it leaves the GPU alone and notices a dead rank."""
    store = dist.PrefixStore("sslvit", torch_internals.default_store())
    return dist.ProcessGroupGloo(store, world.rank(), world.size(), _PATIENCE)


def over_ranks(tensor: Tensor, how: Literal["sum", "max"]) -> Tensor:
    """Reduces in place, without gradient. Every rank must call it."""
    if dist.is_initialized():
        dist.all_reduce(tensor, getattr(dist.ReduceOp, how.upper()))
    return tensor


def mean_over_ranks(mean: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """From each rank's mean of `count` items: the mean of all, with gradient, and their number."""
    ours = count * torch.cat([mean.flatten(), mean.new_ones(1)])
    sums = _Sum.apply(ours)
    return (sums[:-1] / sums[-1]).view_as(mean), sums[-1].detach()


class _Sum(torch.autograd.Function):
    """Every rank's loss depends on the sum, so each term's gradient is a sum over them too."""

    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        return over_ranks(tensor.clone(), "sum")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return over_ranks(gradient.clone(), "sum")


def sum_each(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Over the ranks, in one message."""
    joined = over_ranks(torch.cat([tensor.flatten() for tensor in tensors.values()]), "sum")
    parts = joined.split([tensor.numel() for tensor in tensors.values()])
    return {name: part.view_as(tensors[name]) for name, part in zip(tensors, parts, strict=True)}


def on_main(world: PartialState, action: Callable[[], T], reads_data: bool = False) -> T:
    """Runs `action` on the main process. Every rank gets its result or its message.

    With `reads_data`, the others wait for as long as `wait_for_data` would.
    """
    outcome: Any = None
    if world.is_main_process:
        try:
            outcome = action()
        except (InputError, RunError) as error:
            outcome = error
    # In the broadcast, NCCL would wait for ten minutes, and for a dead rank too.
    (wait_for_data if reads_data else meet)()
    (outcome,) = broadcast_object_list([outcome])
    if isinstance(outcome, InputError | RunError):
        raise outcome
    return outcome
