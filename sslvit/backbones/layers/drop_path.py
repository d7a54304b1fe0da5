"""Stochastic depth."""

import torch
from torch import Tensor, nn


class DropPath(nn.Module):
    """timm's keeps its rate as a Python number, for which every block would compile anew."""

    survival: Tensor

    def __init__(self, rate: Tensor) -> None:
        super().__init__()
        self.register_buffer("survival", 1 - rate, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        draw = torch.rand(len(x), *[1] * (x.ndim - 1), device=x.device)
        return x * ((draw < self.survival) / self.survival).to(x.dtype)
