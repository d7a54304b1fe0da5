"""DINOv3's rotary positions, and timm's block that uses them. N tokens, heads of width d."""

import math

import torch
import torch.nn.functional as F
from timm.models.eva import EvaBlock
from torch import Tensor

from sslvit.backbones.layers.block import Lean, fused_qkv
from sslvit.backbones.spec import Size


def angles_of(grid: Size, periods: Tensor, prefix: int) -> Tensor:  # [N, d/2]
    """By row, then by column, each from -1 to 1. The `prefix` tokens are turned by 0."""
    axes = [2 * (torch.arange(n, device=periods.device) + 0.5) / n - 1 for n in grid]
    places = torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=2).flatten(0, 1)  # [L, 2]
    return F.pad((2 * math.pi * places[..., None] / periods).flatten(1), (0, 0, prefix, 0))


class RotaryBlock(Lean, EvaBlock):  # type: ignore[misc]
    """It adds no state, so a timm block can become one in place."""

    def _layer_scales(self) -> tuple[Tensor | None, Tensor | None]:
        return self.gamma_1, self.gamma_2

    def _qkv(self, x: Tensor, *positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        attn, (angles,) = self.attn, positions
        parts = fused_qkv(attn, self.norm1(x)).unflatten(2, (3, attn.num_heads, -1)).unbind(2)
        q, k, v = (part.transpose(1, 2) for part in parts)
        q, k = (_turned(part, angles).to(v.dtype) for part in (attn.q_norm(q), attn.k_norm(k)))
        return q, k, v


def _turned(x: Tensor, angles: Tensor) -> Tensor:
    """Channel j turns with channel j + d/2, in fp32."""
    (a, b), cos, sin = x.float().chunk(2, dim=-1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
