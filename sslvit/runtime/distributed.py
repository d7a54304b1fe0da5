"""Joining the processes (ranks) that a launcher started, and collective operations among them."""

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

_TIMEOUT = timedelta(hours=1)  # for a rank that fetches a batch's shards, or saves
# Opening data may take hours. A rank that stalls in it or dies ends the wait by its own error.
_TIMEOUT_AT_START = timedelta(days=14)


def start(threads: int | None = None) -> PartialState:
    """Connect the ranks, and return this process's device and rank. Call it before any long work.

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
    barrier()
    return world


def stop() -> None:
    _gloo_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def all_reduce_max(value: int, timeout: timedelta = _TIMEOUT) -> int:
    """Return the largest `value` of all ranks. Every rank must call it."""
    if not dist.is_initialized():
        return value
    options, shared = dist.AllreduceOptions(), torch.tensor([value])
    options.reduceOp, options.timeout = dist.ReduceOp.MAX, timeout
    _gloo_group(dist.group.WORLD).allreduce([shared], options).wait()
    return int(shared)


def all_reduce_min(value: int) -> int:
    return -all_reduce_max(-value)


def any_rank(flag: object) -> bool:
    return bool(all_reduce_max(int(bool(flag))))


def max_seconds(seconds: float) -> float:
    """Return the longest of the ranks' times, so that all draw the same conclusion from it."""
    return all_reduce_max(round(seconds * 1e9)) / 1e9


def barrier() -> None:
    all_reduce_max(0)


def wait_for_data() -> None:
    """Wait until every rank has opened its data, however long that takes."""
    all_reduce_max(0, _TIMEOUT_AT_START)


@functools.cache
def _gloo_group(world: Any) -> Any:
    """Group the ranks over gloo, which unlike NCCL leaves the GPU alone and notices a dead rank."""
    store = dist.PrefixStore("sslvit", torch_internals.default_store())
    return dist.ProcessGroupGloo(store, world.rank(), world.size(), _TIMEOUT)


def all_reduce(tensor: Tensor, how: Literal["sum", "max"]) -> Tensor:
    """Reduce `tensor` over the ranks in place, without gradient. Every rank must call it."""
    if dist.is_initialized():
        dist.all_reduce(tensor, getattr(dist.ReduceOp, how.upper()))
    return tensor


def mean_over_ranks(mean: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Combine the ranks' means of `count` items. Return the mean, with gradient, and the count."""
    sums = _AllReduceSum.apply(count * torch.cat([mean.flatten(), mean.new_ones(1)]))
    return (sums[:-1] / sums[-1]).view_as(mean), sums[-1].detach()


class _AllReduceSum(torch.autograd.Function):
    """A sum over the ranks. Every rank's loss depends on it, so its gradient is summed too."""

    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        return all_reduce(tensor.clone(), "sum")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return all_reduce(gradient.clone(), "sum")


def all_reduce_sums(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Sum each tensor over the ranks, in one message."""
    joined = all_reduce(torch.cat([tensor.flatten() for tensor in tensors.values()]), "sum")
    parts = joined.split([tensor.numel() for tensor in tensors.values()])
    return {name: part.view_as(tensors[name]) for name, part in zip(tensors, parts, strict=True)}


def on_main(world: PartialState, action: Callable[[], T], reads_data: bool = False) -> T:
    """Run `action` on the main process, and give every rank its result, InputError or RunError.

    If it `reads_data`, the other ranks wait for as long as `wait_for_data` would.
    """
    outcome: Any = None
    if world.is_main_process:
        try:
            outcome = action()
        except (InputError, RunError) as error:
            outcome = error
    # In the broadcast, NCCL would wait for ten minutes, and for a dead rank too.
    (wait_for_data if reads_data else barrier)()
    (outcome,) = broadcast_object_list([outcome])
    if isinstance(outcome, InputError | RunError):
        raise outcome
    return outcome
