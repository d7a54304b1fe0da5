"""Memory-bound work outside the blocks, which is compiled when they are."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class Fused(nn.Module):
    """Every argument that is no tensor must stay the same through a run, or it compiles anew."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Any) -> Tensor:
        return self.function(*inputs)
