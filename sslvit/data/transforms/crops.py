"""Random views of an image. They stay uint8 until they reach the device."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from sslvit.data.images.formats.base import Resolution

_ASPECT = 4 / 3  # widest crop; its inverse is the tallest
_TRIES = 10


@dataclass(frozen=True)
class RandomCrop:
    """The papers' random resized crop, and a horizontal flip."""

    size: tuple[int, int]  # height, width
    area: Sequence[float]  # least and greatest share of the image
    flip: bool = True
    resampling: str = "bicubic"

    def __call__(self, image: Image.Image) -> Tensor:  # [C, H, W] uint8
        return self._resize(as_tensor(image.crop(self.box(*image.size)))).movedim(-1, -3)

    @property
    def resolution(self) -> Resolution:
        return Resolution(math.prod(self.size) * _ASPECT / self.area[0], max(self.size))

    def several(self, pixels: Tensor, count: int) -> Tensor:  # [H, W, C] to [count, C, H, W]
        views = []
        for _ in range(count):
            left, top, right, bottom = self.box(pixels.shape[1], pixels.shape[0])
            views.append(self._resize(pixels[top:bottom, left:right].contiguous()))
        return torch.stack(views).movedim(-1, -3)

    def _resize(self, pixels: Tensor) -> Tensor:  # [H, W, C]
        # torch resizes channels-last uint8 with vector instructions, to Pillow's formula.
        view = F.interpolate(
            pixels[None].permute(0, 3, 1, 2), self.size, mode=self.resampling, antialias=True
        )
        return (view.flip(3) if self.flip and random.random() < 0.5 else view)[0].permute(1, 2, 0)

    def box(self, width: int, height: int) -> tuple[int, int, int, int]:
        """Left, top, right and bottom of a crop."""
        shape = self.size[1] / self.size[0]  # so that a wide view is cut wide, not stretched
        for _ in range(_TRIES):
            area = width * height * random.uniform(*self.area)
            aspect = shape * _ASPECT ** random.uniform(-1, 1)
            w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < w <= width and 0 < h <= height:
                left, top = random.randint(0, width - w), random.randint(0, height - h)
                return left, top, left + w, top + h
        # Nothing fitted: take the largest central crop of an allowed aspect.
        w = max(1, min(width, round(height * shape * _ASPECT)))
        h = max(1, min(height, round(width / shape * _ASPECT)))
        left, top = (width - w) // 2, (height - h) // 2
        return left, top, left + w, top + h


def as_tensor(image: Image.Image) -> Tensor:  # [H, W, C]
    return torch.from_numpy(np.atleast_3d(np.array(image)))
