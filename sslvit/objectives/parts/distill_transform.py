"""Distillation's transform: a student's view of an image, with its teacher's input or features."""

import math
import random
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import Size
from sslvit.data.images.decoder import Decoder, Pixels, size_of
from sslvit.data.images.reading import UnreadableImage
from sslvit.data.loading.batches import Batch
from sslvit.data.transforms.crops import WHOLE, RandomCrop
from sslvit.features.embedding import OnDisk


@dataclass(frozen=True)
class Visible:
    """The patches that a student sees: scattered ones, or a rectangle if it needs a grid."""

    grid: Size
    shape: Size  # of the rectangle, or (1, K) for K scattered patches
    scattered: bool = False

    @classmethod
    def of(cls, student: Backbone, mask_ratio: float) -> Self:
        if student.drops_patches:
            count = max(1, round(student.num_patches * (1 - mask_ratio)))
            return cls(student.grid, (1, count), scattered=True)
        side = math.sqrt(1 - mask_ratio) if student.pretrains else 1
        rows, columns = (max(1, round(side * count)) for count in student.grid)
        return cls(student.grid, (rows, columns))

    @property
    def share(self) -> float:
        return math.prod(self.shape) / math.prod(self.grid)

    @property
    def is_all(self) -> bool:
        return self.share == 1

    def draw(self) -> Tensor:
        """Draw the row-major indices [K] of the visible patches."""
        numbers, (rows, columns) = torch.arange(math.prod(self.grid)), self.shape
        if self.scattered:
            return numbers if self.is_all else torch.randperm(len(numbers))[:columns]
        top = random.randint(0, self.grid[0] - rows)
        left = random.randint(0, self.grid[1] - columns)
        return numbers.view(self.grid)[top : top + rows, left : left + columns].flatten()


@dataclass(frozen=True)
class DistillTransform:
    """The student's crop, with the same crop for a live teacher or the row of a cached one.

    A cached teacher saw the whole image, upright. Either way, `places` [K, 2] says where the
    patches in `keep` lie in what the teacher saw.
    """

    crop: RandomCrop
    visible: Visible
    teacher_input: tuple[int, int, int]  # channels, height, width
    cached_width: int | None

    def __call__(self, image: Pixels, extra_input: Pixels | None = None) -> Batch:
        """Cut the views. `extra_input` is the cached row, or the image as the teacher reads it."""
        window, keep = self.crop.draw(*size_of(image)), self.visible.draw()
        sample = {"images": self.crop.cut(image, window), "keep": keep}
        if self.cached_width:
            row = extra_input if isinstance(extra_input, Tensor) else torch.zeros(self.cached_width)
            return sample | {"rows": row, "places": window.centres(self.visible.grid, keep)}

        channels, height, width = self.teacher_input
        larger = replace(self.crop, size=(height, width))
        seen = larger.cut(image if extra_input is None else extra_input, window)
        if len(seen) != channels:  # a blank image, which has no extra input
            seen = torch.zeros(self.teacher_input)
        return sample | {"teacher_images": seen, "places": WHOLE.centres(self.visible.grid, keep)}


@dataclass(frozen=True)
class Decoded:
    """An `ExtraInput` that decodes a sample's file again, as the teacher reads it."""

    decoder: Decoder

    def __call__(self, sample: int, data: bytes) -> Pixels:
        return self.decoder(data)


@dataclass(frozen=True)
class CachedRows:
    """An `ExtraInput` that gives the teacher's cached features of a sample."""

    rows: OnDisk

    def __call__(self, sample: int, data: bytes) -> Tensor:
        row = int(np.searchsorted(self.rows.samples, sample))
        if sample not in self.rows.samples[row : row + 1]:
            raise UnreadableImage("the teacher could not read it")
        return self.rows.values[row : row + 1].read()[0]
