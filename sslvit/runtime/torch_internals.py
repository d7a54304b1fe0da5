"""Every private name of torch that sslvit uses. Each has a test, for when an upgrade moves it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def norms(tensors: list[Tensor]) -> Tensor:
    """Return the L2 norm of each tensor, in one kernel."""
    return torch.stack(torch._foreach_norm(tensors))


def scale_(tensors: list[Tensor], factors: Tensor | Sequence[Tensor]) -> None:
    """Multiply the tensors in place, by one 0-d factor or by one for each."""
    torch._foreach_mul_(tensors, factors)  # type: ignore[arg-type]


def lerp_(tensors: list[Tensor], ends: list[Tensor], weight: Tensor) -> None:
    """Move the tensors towards `ends`. Reading the 0-d `weight` would stall the device."""
    moves = torch._foreach_sub(ends, tensors)
    torch._foreach_mul_(moves, weight)
    torch._foreach_add_(tensors, moves)


def weight_norm(direction: Tensor, gain: Tensor) -> Tensor:
    """Scale each row of `direction` to the length `gain`, in one pass forward and one backward."""
    return torch._weight_norm(direction, gain)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compute `F.linear` on a CPU, with the bias fused into the product. It has no gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's slice of an FSDP tensor, sharing its memory, or else the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def default_store() -> Any:
    """Return the key-value store through which the ranks found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def allow_graphs(count: int) -> None:
    """Let one function compile to `count` graphs before torch gives up compiling it."""
    torch._dynamo.config.recompile_limit = count


@contextmanager
def compile_errors_suppressed() -> Iterator[None]:
    """Run a graph that fails to compile eagerly instead, with torch's warning."""
    with (
        torch._dynamo.config.patch(suppress_errors=True),
        # Compiled only when it first runs, a backward pass would fail too late for that.
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
    ):
        yield
