"""Every private name of torch that sslvit uses. Each has a test, for when an upgrade moves it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def norms(tensors: list[Tensor]) -> Tensor:
    """The L2 norm of each, in one kernel."""
    return torch.stack(torch._foreach_norm(tensors))


def scale_(tensors: list[Tensor], factors: Tensor | Sequence[Tensor]) -> None:
    """By one 0-d factor, or by one for each."""
    torch._foreach_mul_(tensors, factors)  # type: ignore[arg-type]


def lerp_(tensors: list[Tensor], ends: list[Tensor], weight: Tensor) -> None:
    """Without reading the 0-d `weight`, which would stall the device."""
    moves = torch._foreach_sub(ends, tensors)
    torch._foreach_mul_(moves, weight)
    torch._foreach_add_(tensors, moves)


def weight_norm(direction: Tensor, gain: Tensor) -> Tensor:
    """Rows of unit length times their gains, in one pass forward and one backward."""
    return torch._weight_norm(direction, gain)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`F.linear` on a CPU, with the bias added by the product's own kernel. It has no gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's slice if FSDP has sharded it, sharing its memory."""
    return getattr(tensor, "_local_tensor", tensor)


def default_store() -> Any:
    """The key-value store through which the ranks found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def allow_graphs(count: int) -> None:
    """For one compiled function, before torch gives up compiling it."""
    torch._dynamo.config.recompile_limit = count


@contextmanager
def compile_errors_suppressed() -> Iterator[None]:
    """Inside, a graph that fails to compile runs as it is, with torch's warning."""
    with (
        torch._dynamo.config.patch(suppress_errors=True),
        # Compiled only when it first runs, a backward pass would fail too late for that.
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
    ):
        yield
