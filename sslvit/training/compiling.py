"""torch.compile, block by block, where it works."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from sslvit.errors import require
from sslvit.objectives.base import Objective
from sslvit.objectives.parts.fused import Fused
from sslvit.runtime import distributed, launcher, torch_internals
from sslvit.runtime.console import warn

_GRAPHS = 256  # a Swin needs one per stage, shift, view size and micro-batch size, and the teacher
_NEEDS = "On a CPU it needs g++ and Python's headers; on a GPU, gcc, those headers and Triton."


def compilable(objective: Objective) -> list[nn.Module]:
    fused = [module for module in objective.modules() if isinstance(module, Fused)]
    return objective.list_blocks() + fused


def compile_in_place(modules: Iterable[nn.Module], device: torch.device, required: bool) -> bool:
    """Returns whether it did, which is the same on every rank."""
    fault = fault_on(device)
    if distributed.meet(fault is not None):
        why = f"torch.compile fails here ({fault or 'on another machine of the run'}). {_NEEDS}"
        require(not required, f"{why} Mend that, or set train.compile=false.")
        warn(f"{why} Training goes on uncompiled.")
        return False
    torch_internals.allow_graphs(_GRAPHS)
    for module in modules:  # alike blocks share one compiled graph
        module.compile(**launcher.compile_options())
    return True


@functools.cache
def fault_on(device: torch.device) -> str | None:
    """Why a trial does not compile, if it does not."""

    def trial(x: Tensor) -> Tensor:
        return (x.sin() * x).sum()

    try:
        x = torch.ones(64, device=device, requires_grad=True)
        torch.compile(trial, **launcher.compile_options())(x).backward()
    except Exception as error:  # each stage of the compiler has errors of its own
        return " ".join(str(error).strip().splitlines()[:2])[:300] or type(error).__name__
    return None
