"""Swin's attention inside shifted windows, on a grid of any size.

n windows in an image, each of N tokens; A attention heads of width d.
"""

import torch
import torch.nn.functional as F
from timm.models.swin_transformer import SwinTransformerBlock, get_relative_position_index
from torch import Tensor

from sslvit.backbones.spec import Size

_APART = -100.0  # added to the logit of two tokens that only the cyclic shift brought together


class AnySizeBlock(SwinTransformerBlock):
    """At its own size, timm's block. At another, the block of a Swin built for that size.

    timm would keep its window and pad the grid. Tokens then attend to the padding, and across
    opposite edges of the image. Here the window shrinks until it tiles the grid.
    """

    def _attn(self, x: Tensor) -> Tensor:  # [B, H, W, D]
        grid = (x.shape[1], x.shape[2])
        h, w = window = tuple(map(_largest_divisor, grid, self.window_size))
        shifted = any(self.target_shift_size)
        shift = [
            n // 2 if shifted and n < side else 0 for n, side in zip(window, grid, strict=True)
        ]

        attention = self.attn
        bias = relative_bias(attention.relative_position_bias_table, self.window_size, (h, w))
        if any(shift):
            x = x.roll((-shift[0], -shift[1]), dims=(1, 2))
            bias = bias + _shift_mask(grid, (h, w), shift, x.device)[:, None]  # [n, A, N, N]
        qkv = attention.qkv(_partition(x, (h, w))).unflatten(-1, (3, attention.num_heads, -1))
        x = attention.proj(self._attend(qkv, bias))  # [B, n, N, D]

        x = x.unflatten(2, window).unflatten(1, (grid[0] // h, -1))
        x = x.transpose(2, 3).reshape(len(x), *grid, -1)
        return x.roll(shift, dims=(1, 2)) if any(shift) else x

    def _attend(self, qkv: Tensor, bias: Tensor) -> Tensor:  # [B, n, N, 3, A, d] to [B, n, N, D]
        # Windows join the heads if their masks differ, else the batch: the bias is never repeated.
        merged = (0, 1) if bias.ndim == 3 else (1, 2)
        q, k, v = (part.transpose(2, 3).flatten(*merged) for part in qkv.unbind(3))
        bias = bias.flatten(0, -3)[None].to(q.dtype)
        if self.attn.fused_attn:
            x = F.scaled_dot_product_attention(q, k, v, bias)
        else:
            x = ((q * self.attn.scale) @ k.mT + bias).softmax(dim=-1) @ v
        return x.reshape(*qkv.shape[:2], -1, *x.shape[2:]).transpose(2, 3).flatten(3)


def relative_bias(table: Tensor, built_for: tuple[int, ...], window: Size) -> Tensor:  # [A, N, N]
    """A smaller window spans only the short offsets, which lie at the centre of the table."""
    top, left = built_for[0] - window[0], built_for[1] - window[1]
    offsets = table.unflatten(0, (2 * built_for[0] - 1, -1))
    centre = offsets[top : top + 2 * window[0] - 1, left : left + 2 * window[1] - 1].flatten(0, 1)
    index = get_relative_position_index(*window, device=table.device)
    return F.embedding(index, centre).permute(2, 0, 1).contiguous()


def _partition(x: Tensor, window: Size) -> Tensor:  # [B, H, W, D] to [B, n, N, D]
    x = x.unflatten(2, (-1, window[1])).unflatten(1, (-1, window[0]))
    return x.transpose(2, 3).flatten(3, 4).flatten(1, 2)


def _shift_mask(grid: Size, window: Size, shift: list[int], device: torch.device) -> Tensor:
    rows, columns = (
        torch.arange(side, device=device) >= side - by for side, by in zip(grid, shift, strict=True)
    )
    wrapped = 2 * rows[:, None] + columns  # which edges the roll carried a token over
    region = _partition(wrapped[None, ..., None], window)[0]  # [n, N, 1]
    return _APART * (region != region.mT)


def _largest_divisor(number: int, at_most: int) -> int:
    return max([n for n in range(1, at_most + 1) if number % n == 0])
