"""Swin's attention inside shifted windows, on a grid of any size.

n windows in an image, each of N tokens; A attention heads of width d.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from timm.models.swin_transformer import SwinTransformerBlock, get_relative_position_index
from timm.models.swin_transformer_v2 import SwinTransformerV2Block
from torch import Tensor

from sslvit.backbones.layers.block import fused_qkv
from sslvit.backbones.spec import Size

_APART = -100.0  # added to the logit of two tokens that only the cyclic shift brought together
_MOST_LOG_SCALE = math.log(100)  # of SwinV2's cosines


class _AnySize:
    """A mixin that lets timm's block act, at any size, as that of a Swin built for that size.

    timm would keep its window and pad the grid. Tokens then attend to the padding, and across
    opposite edges of the image. Here the window shrinks until it tiles the grid.
    """

    attn: Any
    window_size: Any
    target_shift_size: Any

    def _bias_table(self) -> Tensor:  # [offsets, A]
        return self.attn.relative_position_bias_table

    def _qkv(self, x: Tensor) -> tuple[Tensor, ...]:  # each [B, n, N, A, d]
        return self.attn.qkv(x).unflatten(-1, (3, self.attn.num_heads, -1)).unbind(3)

    def _scale(self) -> float:
        return self.attn.scale

    def _attn(self, x: Tensor) -> Tensor:  # [B, H, W, D]
        grid = (x.shape[1], x.shape[2])
        h, w = window = tuple(map(_largest_divisor, grid, self.window_size))
        shifted = any(self.target_shift_size)
        shift = [
            n // 2 if shifted and n < side else 0 for n, side in zip(window, grid, strict=True)
        ]

        bias = relative_bias(self._bias_table(), self.window_size, (h, w))
        if any(shift):
            bias = bias + _shift_mask(grid, (h, w), shift, x.device)[:, None]  # [n, A, N, N]
        # The tokens' numbers are rolled and partitioned, so the tokens move only once each way.
        order, back = _orders(grid, (h, w), shift, x.device)
        x = _Reorder.apply(x.flatten(1, 2), order, back).unflatten(1, (-1, h * w))
        x = self.attn.proj(self._attend(self._qkv(x), bias))  # [B, n, N, D]
        return _Reorder.apply(x.flatten(1, 2), back, order).unflatten(1, grid)

    def _attend(self, qkv: tuple[Tensor, ...], bias: Tensor) -> Tensor:  # [B, n, N, D]
        # Windows join the heads if their masks differ, else the batch: the bias is never repeated.
        merged = (0, 1) if bias.ndim == 3 else (1, 2)
        q, k, v = (part.transpose(2, 3).flatten(*merged) for part in qkv)
        bias = bias.flatten(0, -3)[None].to(q.dtype)
        if self.attn.fused_attn:
            x = F.scaled_dot_product_attention(q, k, v, bias, scale=self._scale())
        else:
            x = ((q * self._scale()) @ k.mT + bias).softmax(dim=-1) @ v
        return x.reshape(*qkv[0].shape[:2], -1, *x.shape[2:]).transpose(2, 3).flatten(3)


class AnySizeBlock(_AnySize, SwinTransformerBlock):
    pass


class AnySizeV2Block(_AnySize, SwinTransformerV2Block):
    def _bias_table(self) -> Tensor:
        return 16 * self.attn.cpb_mlp(self.attn.relative_coords_table).flatten(0, 2).sigmoid()

    def _qkv(self, x: Tensor) -> tuple[Tensor, ...]:
        q, k, v = fused_qkv(self.attn, x).unflatten(-1, (3, self.attn.num_heads, -1)).unbind(3)
        scale = self.attn.logit_scale.clamp_max(_MOST_LOG_SCALE).exp()[:, 0]  # [A, 1]
        q, k = F.normalize(q.float(), dim=-1) * scale, F.normalize(k.float(), dim=-1)
        return q.to(v.dtype), k.to(v.dtype), v

    def _scale(self) -> float:
        return 1.0


def relative_bias(table: Tensor, built_for: tuple[int, ...], window: Size) -> Tensor:  # [A, N, N]
    """Return a window's biases. A smaller one spans only the offsets at the table's centre."""
    top, left = built_for[0] - window[0], built_for[1] - window[1]
    offsets = table.unflatten(0, (2 * built_for[0] - 1, -1))
    centre = offsets[top : top + 2 * window[0] - 1, left : left + 2 * window[1] - 1].flatten(0, 1)
    index = get_relative_position_index(*window, device=table.device)
    return F.embedding(index, centre).permute(2, 0, 1).contiguous()


def _partition(x: Tensor, window: Size) -> Tensor:  # [B, H, W, D] to [B, n, N, D]
    x = x.unflatten(2, (-1, window[1])).unflatten(1, (-1, window[0]))
    return x.transpose(2, 3).flatten(3, 4).flatten(1, 2)


def _orders(
    grid: Size, window: Size, shift: list[int], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the permutation from row-major order to shifted windows, and its inverse."""
    numbers = torch.arange(grid[0] * grid[1], device=device)
    rolled = numbers.view(1, *grid, 1).roll((-shift[0], -shift[1]), dims=(1, 2))
    order = _partition(rolled, window).flatten()
    return order, torch.scatter(numbers, 0, order, numbers)


class _Reorder(torch.autograd.Function):
    """The permutation `x[:, order]`, whose gradient needs no sums: it is only put `back`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, back: Tensor) -> Tensor:
        ctx.save_for_backward(back)
        return x.index_select(1, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(1, *ctx.saved_tensors), None, None


def _shift_mask(grid: Size, window: Size, shift: list[int], device: torch.device) -> Tensor:
    rows, columns = (
        torch.arange(side, device=device) >= side - by for side, by in zip(grid, shift, strict=True)
    )
    wrapped = 2 * rows[:, None] + columns  # which edges the roll carried a token over
    region = _partition(wrapped[None, ..., None], window)[0]  # [n, N, 1]
    return _APART * (region != region.mT)


def _largest_divisor(number: int, at_most: int) -> int:
    return max([n for n in range(1, at_most + 1) if number % n == 0])
