"""timm's ViT block, without the work whose result nobody reads. A heads of width d."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from timm.models import checkpoint
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from sslvit.runtime import seeds

ALL = slice(None)
Positions = list[tuple[Tensor, ...]]  # for each block, its extra inputs, such as rotary angles


class Lean(nn.Module):
    """The forward pass of a pre-norm block. `positions` are what its `_qkv` needs of them."""

    attn: Any
    mlp: Any
    norm2: Any
    drop_path1: Any
    drop_path2: Any
    dropped_share = 0.0  # of the images, which skip each branch: DINOv2's stochastic depth

    def forward(self, x: Tensor, wanted: slice = ALL, *positions: Tensor) -> Tensor:
        """Return the output for the `wanted` tokens of [B, N, D]. The others are only context."""

        def attention(x: Tensor) -> Tensor:
            q, k, v = self._qkv(x, *positions)
            x = attend(q[:, :, wanted], k, v, self.attn.fused_attn)
            return self.drop_path1(self.attn.proj(self.attn.norm(x)))

        first, second = self._layer_scales()
        x = self._add(x[:, wanted], x, attention, first)
        return self._add(x, x, lambda x: self.drop_path2(self.mlp(self.norm2(x))), second)

    def _add(
        self, residual: Tensor, x: Tensor, branch: Callable[[Tensor], Tensor], scale: Tensor | None
    ) -> Tensor:
        if not (self.training and self.dropped_share):
            return residual + branch(x) if scale is None else residual.addcmul(branch(x), scale)
        count = max(1, int(len(x) * (1 - self.dropped_share)))
        kept = seeds.rand(len(x), device=x.device).argsort()[:count]
        update = branch(x.index_select(0, kept))
        update = update if scale is None else update * scale
        return residual.index_add(0, kept, update.to(residual.dtype), alpha=len(x) / count)

    def _layer_scales(self) -> tuple[Tensor | None, Tensor | None]:  # [D] for each branch
        raise NotImplementedError

    def _qkv(self, x: Tensor, *positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # [B, A, N, d]
        raise NotImplementedError

    def attention(self, x: Tensor, *positions: Tensor) -> Tensor:  # [B, A, N, N]
        return _weights(*self._qkv(x, *positions)[:2])


class LeanBlock(Lean, Block):  # type: ignore[misc]
    """A lean ViT block. It adds no state, so a timm block can become one in place."""

    def _layer_scales(self) -> tuple[Tensor | None, Tensor | None]:
        return getattr(self.ls1, "gamma", None), getattr(self.ls2, "gamma", None)

    def _qkv(self, x: Tensor, *positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        attn = self.attn
        parts = attn.qkv(self.norm1(x)).unflatten(2, (3, attn.num_heads, -1)).unbind(2)
        q, k, v = (part.transpose(1, 2) for part in parts)
        return attn.q_norm(q), attn.k_norm(k), v


def fused_qkv(attn: Any, x: Tensor) -> Tensor:  # [..., D] to [..., 3D]
    """Project to q, k and v with the q and v biases that timm keeps apart. Keys have none."""
    if attn.q_bias is None:
        return attn.qkv(x)
    bias = torch.cat([attn.q_bias, torch.zeros_like(attn.q_bias), attn.v_bias])
    return F.linear(x, attn.qkv.weight, bias)


def attend(q: Tensor, k: Tensor, v: Tensor, fused: bool) -> Tensor:  # [B, A, N, d] to [B, N, D]
    x = F.scaled_dot_product_attention(q, k, v) if fused else _weights(q, k) @ v
    return x.transpose(1, 2).flatten(2)


def call(block: nn.Module, recompute: bool, *inputs: object) -> Tensor:
    return checkpoint(block, *inputs) if recompute else block(*inputs)


def through(
    blocks: Any, x: Tensor, wanted: slice, recompute: bool, positions: Positions | None = None
) -> Tensor:
    """Run the blocks in turn, and return the last one's output for the `wanted` tokens."""
    for block, extra in zip(blocks, positions or [()] * len(blocks), strict=True):
        x = call(block, recompute, x, wanted if block is blocks[-1] else ALL, *extra)
    return x


class DropPath(nn.Module):
    """Stochastic depth with a tensor rate. With timm's float, every block would compile anew."""

    survival: Tensor

    def __init__(self, rate: Tensor) -> None:
        super().__init__()
        self.register_buffer("survival", 1 - rate, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        draw = seeds.rand(len(x), *[1] * (x.ndim - 1), device=x.device)
        return x * ((draw < self.survival) / self.survival).to(x.dtype)


def _weights(q: Tensor, k: Tensor) -> Tensor:
    return ((q * q.shape[-1] ** -0.5) @ k.contiguous().mT).softmax(dim=-1)
