"""Joining the processes that a launcher started, and agreeing between them."""

import os
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import broadcast_object_list
from torch import Tensor

from sslvit import hardware
from sslvit.errors import InputError, RunError, require

T = TypeVar("T")


def start(threads: int | None = None, **options: Any) -> Accelerator:
    for plugin in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
        require(
            os.environ.get(f"ACCELERATE_USE_{plugin}", "false").lower() != "true",
            f"Your Accelerate settings turn on {plugin}, which sslvit does not use. "
            "Launch with --multi_gpu or a file from launch/accelerate; train.fsdp=true shards.",
        )
    # Accelerate fixes its precision once per process, so sslvit applies autocast itself.
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(),  # or CPU ranks never connect
        mixed_precision="no",
        dynamo_backend="no",
        kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True)],
        **options,
    )
    launched = int(os.environ.get("WORLD_SIZE", "1"))
    require(
        launched == accelerator.num_processes,
        f"{launched} processes were launched, but they did not connect. "
        "Start them with `accelerate launch --multi_gpu` or torchrun.",
    )
    hardware.use_threads(threads)
    return accelerator


def stop() -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def over_ranks(tensor: Tensor, how: Literal["sum", "max"]) -> Tensor:
    """Reduces in place, without gradient. Every rank must call it."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.all_reduce(tensor, getattr(torch.distributed.ReduceOp, how.upper()))
    return tensor


def sum_each(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Over the ranks, in one message."""
    joined = over_ranks(torch.cat([each.flatten() for each in tensors.values()]), "sum")
    parts = joined.split([each.numel() for each in tensors.values()])
    return {name: part.view_as(tensors[name]) for name, part in zip(tensors, parts, strict=True)}


def local(tensor: Tensor) -> Tensor:
    """This rank's slice if FSDP has sharded it, sharing its memory."""
    return getattr(tensor, "_local_tensor", tensor)


def on_main(accelerator: Accelerator, action: Callable[[], T]) -> T:
    """Runs `action` on the main process. Every rank gets its result or its message."""
    outcome: Any = None
    if accelerator.is_main_process:
        try:
            outcome = action()
        except (InputError, RunError) as error:
            outcome = error
    (outcome,) = broadcast_object_list([outcome])
    if isinstance(outcome, InputError | RunError):
        raise outcome
    return outcome
