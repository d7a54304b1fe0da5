"""A decoder's logits for an image of any size: from overlapping windows, a strip at a time.

K classes. Each window is resized by the model's zoom, and its logits are resized back.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.backbones.spec import BackboneSpec, Size

STEP = 0.75  # of a window's side, at most, from one to the next


def size_in_image(spec: BackboneSpec, shape: Size) -> Size:
    """Return the pixels that a window covers, in an image of that height and width."""
    height, width = (max(round(side / spec.zoom), 1) for side in spec.image_size)
    return min(height, shape[0]), min(width, shape[1])


def starts(length: int, side: int) -> list[int]:
    """Return where evenly spaced windows start, so that they cover `length` and no more."""
    count = math.ceil((length - side) / (STEP * side)) + 1
    return sorted(set(np.linspace(0, length - side, count).round().astype(int).tolist()))


def count(spec: BackboneSpec, shape: Size) -> int:
    return math.prod(map(len, map(starts, shape, size_in_image(spec, shape))))


def logits_by_strip(
    read: Callable[[slice], Tensor],
    shape: Size,
    spec: BackboneSpec,
    run: Callable[[Tensor], Tensor],
    batch_size: int,
) -> Iterator[Tensor]:
    """Yield the logits [K, rows, W] of an image, from top to bottom.

    A window's weight falls to zero at its edges, so no seam shows where one takes over.

    Args:
        read: Returns some rows of the image, [C, rows, W] from 0 to 255.
        run: Maps such pixels [B, C, h, w], at the model's size, to logits [B, h, w, K].
    """
    height, width = size_in_image(spec, shape)
    tops, lefts = starts(shape[0], height), starts(shape[1], width)
    pending = None  # the sum so far, in the rows that the current windows cover
    for top, next_top in zip(tops, [*tops[1:], shape[0]], strict=True):
        pixels = read(slice(top, top + height))
        if pending is None:
            down, across = _weights(tops, height, pixels), _weights(lefts, width, pixels)
            pending = pixels.new_zeros(len(spec.classes), height, shape[1], dtype=torch.float32)
        for first in range(0, len(lefts), batch_size):
            some = lefts[first : first + batch_size]
            windows = torch.stack([pixels[:, :, left : left + width] for left in some])
            for left, logits in zip(some, _at_own_size(windows, spec, run), strict=True):
                pending[:, :, left : left + width] += logits * (down[top][:, None] * across[left])
        done = next_top - top
        yield pending[:, :done]
        pending = F.pad(pending[:, done:], (0, 0, 0, done))


def _weights(firsts: list[int], side: int, like: Tensor) -> dict[int, Tensor]:
    """Return each window's weights [side] along one axis. At every pixel, they sum to 1."""
    hann = torch.sin(math.pi * (torch.arange(side, device=like.device) + 0.5) / side).square()
    total = hann.new_zeros(firsts[-1] + side)
    for first in firsts:
        total[first : first + side] += hann
    return {first: hann / total[first : first + side] for first in firsts}


def _at_own_size(
    windows: Tensor, spec: BackboneSpec, run: Callable[[Tensor], Tensor]
) -> Iterator[Tensor]:
    """Yield the logits [K, h, w] of each of the windows [B, C, h, w]. A small image is padded."""
    own = windows.shape[2:]
    rows, columns = (
        side if length == round(side / spec.zoom) else min(math.ceil(length * spec.zoom), side)
        for length, side in zip(own, spec.image_size, strict=True)
    )
    fill = 255 * torch.tensor(spec.mean, device=windows.device)[:, None, None]
    padded = fill.expand(len(windows), *spec.input_size).clone()
    padded[:, :, :rows, :columns] = torch.stack(
        [_resized(each, (rows, columns)) for each in windows]
    )
    # One at a time, since at a low zoom each covers millions of pixels.
    return (_resized(each[:rows, :columns].permute(2, 0, 1), own) for each in run(padded))


def _resized(x: Tensor, size: tuple[int, ...]) -> Tensor:
    if x.shape[1:] == size:
        return x.float()
    return F.interpolate(x[None].float(), size, mode="bilinear", antialias=True)[0]
