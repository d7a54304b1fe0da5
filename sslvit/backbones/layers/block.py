"""timm's ViT block, without the work whose result nobody reads. A heads of width d."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from timm.models import checkpoint
from timm.models.vision_transformer import Block
from torch import Tensor, nn

ALL = slice(None)


class LeanBlock(Block):
    """It adds no state, so a timm block can become one in place."""

    attn: Any
    dropped_share = 0.0  # of the images, which skip each branch: DINOv2's stochastic depth

    def forward(self, x: Tensor, wanted: slice = ALL) -> Tensor:  # type: ignore[override]
        """The output for the `wanted` tokens of [B, N, D]. The others only serve as context."""
        x = self._add(x[:, wanted], x, lambda x: self.drop_path1(self.ls1(self._attend(x, wanted))))
        return self._add(x, x, lambda x: self.drop_path2(self.ls2(self.mlp(self.norm2(x)))))

    def _add(self, residual: Tensor, x: Tensor, branch: Callable[[Tensor], Tensor]) -> Tensor:
        if not (self.training and self.dropped_share):
            return residual + branch(x)
        count = max(1, int(len(x) * (1 - self.dropped_share)))
        kept = torch.rand(len(x), device=x.device).argsort()[:count]
        update = branch(x.index_select(0, kept)).to(residual.dtype)
        return residual.index_add(0, kept, update, alpha=len(x) / count)

    def _attend(self, x: Tensor, wanted: slice) -> Tensor:
        q, k, v = self._qkv(x)
        x = attend(q[:, :, wanted], k, v, self.attn.fused_attn)
        return self.attn.proj(self.attn.norm(x))

    def _qkv(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # each [B, A, N, d]
        attn = self.attn
        parts = attn.qkv(self.norm1(x)).unflatten(2, (3, attn.num_heads, -1)).unbind(2)
        q, k, v = (part.transpose(1, 2) for part in parts)
        return attn.q_norm(q), attn.k_norm(k), v

    def attention(self, x: Tensor) -> Tensor:  # [B, A, N, N]
        return _weights(*self._qkv(x)[:2])


def attend(q: Tensor, k: Tensor, v: Tensor, fused: bool) -> Tensor:  # [B, A, N, d] to [B, N, D]
    x = F.scaled_dot_product_attention(q, k, v) if fused else _weights(q, k) @ v
    return x.transpose(1, 2).flatten(2)


def _weights(q: Tensor, k: Tensor) -> Tensor:
    return ((q * q.shape[-1] ** -0.5) @ k.contiguous().mT).softmax(dim=-1)


def call(block: nn.Module, recompute: bool, *inputs: object) -> Tensor:
    return checkpoint(block, *inputs) if recompute else block(*inputs)


def through(blocks: nn.Sequential, x: Tensor, wanted: slice, recompute: bool) -> Tensor:
    """The last block's output for the `wanted` tokens."""
    for block in blocks:
        x = call(block, recompute, x, wanted if block is blocks[-1] else ALL)
    return x
