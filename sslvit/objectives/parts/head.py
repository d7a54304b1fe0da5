"""DINO's projection head."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslvit.objectives.parts.fused import Fused
from sslvit.runtime.torch_internals import weight_norm


class ProjectionHead(nn.Module):
    """An MLP to a unit vector, then its cosine with each prototype, times that one's gain."""

    def __init__(
        self, dim: int, hidden: int, bottleneck: int, prototypes: int, train_gain: bool
    ) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(dim, hidden),
            nn.GELU(),
            nn.Linear(hidden, hidden),
            nn.GELU(),
            nn.Linear(hidden, bottleneck),
        )
        for linear in (layer for layer in self.mlp if isinstance(layer, nn.Linear)):
            nn.init.normal_(linear.weight, std=0.02)
            nn.init.zeros_(linear.bias)
        self.last_layer = _Prototypes(bottleneck, prototypes, train_gain)

    def forward(self, features: Tensor) -> Tensor:  # [..., D] to [..., K]
        return self.last_layer(F.normalize(self.mlp(features).float(), dim=-1))


class _Prototypes(nn.Module):
    """A weight-normalised linear layer without bias."""

    def __init__(self, dim: int, count: int, train_gain: bool) -> None:
        super().__init__()
        self.direction = nn.Linear(dim, count, bias=False).weight
        self.gain = nn.Parameter(torch.ones(count, 1), requires_grad=train_gain)
        self.product = Fused(_product)

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.direction, self.gain)


def _product(x: Tensor, direction: Tensor, gain: Tensor) -> Tensor:
    return F.linear(x, weight_norm(direction, gain))
