"""Random views of an image. Those of a photo stay uint8 until they reach the device."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from sslvit.data.images.decoder import Pixels, size_of
from sslvit.data.images.formats.base import Resolution

_ASPECT = 4 / 3  # widest crop; its inverse is the tallest
_TRIES = 10
_CENTRE_IS_ENOUGH = 0.8  # of the image


@dataclass(frozen=True)
class RandomCrop:
    """The papers' random resized crop and horizontal flip, and quarter turns if asked for."""

    size: tuple[int, int]  # height, width
    area: Sequence[float]  # least and greatest fraction of the image
    flip: bool = True
    resampling: str = "bicubic"
    turns: bool = False

    def __call__(self, image: Pixels) -> Tensor:  # [C, H, W]
        turns, upright = self._draw_turns()
        left, top, right, bottom = box = upright.box(*size_of(image))
        crop = (
            image.crop(box) if isinstance(image, Image.Image) else image[:, top:bottom, left:right]
        )
        return upright._resize(as_tensor(crop), turns).movedim(-1, -3)

    @property
    def resolution(self) -> Resolution:
        return Resolution(math.prod(self.size) * _ASPECT / self.area[0], max(self.size))

    def several(self, pixels: Tensor, count: int) -> Tensor:  # [H, W, C] to [count, C, H, W]
        views = []
        for _ in range(count):
            turns, upright = self._draw_turns()
            left, top, right, bottom = upright.box(pixels.shape[1], pixels.shape[0])
            views.append(upright._resize(pixels[top:bottom, left:right].contiguous(), turns))
        return torch.stack(views).movedim(-1, -3)

    def _draw_turns(self) -> tuple[int, "RandomCrop"]:
        """How many, and the crop that has the right size after them."""
        turns = random.randrange(4) if self.turns else 0
        return turns, replace(self, size=self.size[::-1]) if turns % 2 else self

    def _resize(self, pixels: Tensor, turns: int) -> Tensor:  # [H, W, C]
        # torch resizes channels-last uint8 with vector instructions, to Pillow's formula.
        view = F.interpolate(
            pixels[None].permute(0, 3, 1, 2), self.size, mode=self.resampling, antialias=True
        )
        view = view.flip(3) if self.flip and random.random() < 0.5 else view
        view = view[0].permute(1, 2, 0)
        return view.rot90(turns).contiguous() if turns else view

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
