"""Random views of an image. Those of a photo stay uint8 until they reach the device."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.data.images.decoder import Pixels, size_of
from sslvit.data.images.formats.base import Resolution

_ASPECT = 4 / 3  # widest crop; its inverse is the tallest
_TRIES = 10
_CENTRE_IS_ENOUGH = 0.8  # of the image


class Window(NamedTuple):
    """A box in an image, which is flipped and then rotated by `turns` quarter turns."""

    box: tuple[float, ...]  # left, top, right and bottom, from 0 to 1
    flip: bool = False
    turns: int = 0

    def pixels(self, width: int, height: int) -> tuple[int, int, int, int]:
        left, right = (round(x * width) for x in self.box[0::2])
        top, bottom = (round(y * height) for y in self.box[1::2])
        left, top = min(left, width - 1), min(top, height - 1)
        return left, top, max(right, left + 1), max(bottom, top + 1)

    def centres(self, grid: tuple[int, int], cells: Tensor) -> Tensor:
        """Return x and y in the image, [K, 2] from -1 to 1, of the view's row-major `cells`."""
        row, column = np.divmod(cells.numpy(), grid[1])
        x, y = (column + 0.5) / grid[1], (row + 0.5) / grid[0]
        for _ in range(self.turns):
            x, y = 1 - y, x
        left, top, right, bottom = self.box
        x, y = left + (right - left) * (1 - x if self.flip else x), top + (bottom - top) * y
        return torch.from_numpy(2 * np.array([x, y], np.float32).T - 1)


WHOLE = Window((0, 0, 1, 1))


@dataclass(frozen=True)
class RandomCrop:
    """The papers' random resized crop and horizontal flip, with optional quarter turns."""

    size: tuple[int, int]  # height, width
    area: Sequence[float]  # least and greatest fraction of the image
    flip: bool = True
    resampling: str = "bicubic"
    turns: bool = False

    def __call__(self, image: Pixels) -> Tensor:  # [C, H, W]
        return self.cut(image, self.draw(*size_of(image)))

    def draw(self, width: int, height: int) -> Window:
        turns = random.randrange(4) if self.turns else 0
        upright = replace(self, size=self.size[::-1]) if turns % 2 else self
        left, top, right, bottom = upright.box(width, height)
        box = left / width, top / height, right / width, bottom / height
        return Window(box, self.flip and random.random() < 0.5, turns)

    def cut(self, image: Pixels, window: Window) -> Tensor:  # [C, H, W]
        left, top, right, bottom = box = window.pixels(*size_of(image))
        crop = image[:, top:bottom, left:right] if isinstance(image, Tensor) else image.crop(box)
        return self._resize(as_tensor(crop), window).movedim(-1, -3)

    @property
    def resolution(self) -> Resolution:
        return Resolution(math.prod(self.size) * _ASPECT / self.area[0], max(self.size))

    def several(self, pixels: Tensor, count: int) -> Tensor:
        """Return `count` random views [count, C, H, W] of `pixels` [H, W, C]."""
        views, (height, width) = [], pixels.shape[:2]
        for _ in range(count):
            window = self.draw(width, height)
            left, top, right, bottom = window.pixels(width, height)
            views.append(self._resize(pixels[top:bottom, left:right].contiguous(), window))
        return torch.stack(views).movedim(-1, -3)

    def _resize(self, pixels: Tensor, window: Window) -> Tensor:  # [H, W, C]
        size = self.size[::-1] if window.turns % 2 else self.size  # before the turns
        # torch resizes channels-last uint8 with vector instructions, to Pillow's formula.
        view = pixels[None].permute(0, 3, 1, 2)
        view = F.interpolate(view, size, mode=self.resampling, antialias=True)
        view = (view.flip(3) if window.flip else view)[0].permute(1, 2, 0)
        return view.rot90(window.turns).contiguous() if window.turns else view

    def box(self, width: int, height: int) -> tuple[int, int, int, int]:
        """Draw a crop's left, top, right and bottom, in pixels."""
        shape = self.size[1] / self.size[0]  # so that a wide view is cut wide, not stretched
        for _ in range(_TRIES):
            area = width * height * random.uniform(*self.area)
            aspect = shape * _ASPECT ** random.uniform(-1, 1)
            w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < w <= width and 0 < h <= height:
                left, top = random.randint(0, width - w), random.randint(0, height - h)
                return left, top, left + w, top + h
        # Nothing fitted: take the largest crop of an allowed aspect. The papers take the central
        # one, which would never reach the ends of a long image.
        w = max(1, min(width, round(height * shape * _ASPECT)))
        h = max(1, min(height, round(width / shape * _ASPECT)))
        left, top = (width - w) // 2, (height - h) // 2
        if w * h < _CENTRE_IS_ENOUGH * width * height:
            left, top = random.randint(0, width - w), random.randint(0, height - h)
        return left, top, left + w, top + h


def as_tensor(image: Pixels) -> Tensor:  # [H, W, C]
    if isinstance(image, Tensor):
        return image.movedim(0, -1).contiguous()
    return torch.from_numpy(np.atleast_3d(np.array(image)))
