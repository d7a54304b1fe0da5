"""Random masks over a grid of cells, in which true hides a cell, and random visible patches."""

import math
import random
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import Size

_MIN_AREA = 4
_MIN_ASPECT = 0.3
_TRIES = 10


def random_cells(grid: Size, count: int) -> Tensor:  # [h, w]
    return (torch.randperm(grid[0] * grid[1]) < count).view(grid)


def random_blocks(grid: Size, count: int) -> Tensor:  # [h, w]
    """Mask random rectangles of `count` cells in all, or fewer if no other rectangle fits."""
    mask, failures = np.zeros(grid, dtype=bool), 0
    while (left := count - int(mask.sum())) > 0 and failures < _TRIES:
        area, aspect = random.uniform(_MIN_AREA, left), _MIN_ASPECT ** random.uniform(-1, 1)
        h, w = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        failures += 1
        if h < grid[0] and w < grid[1]:
            top, start = random.randint(0, grid[0] - h), random.randint(0, grid[1] - w)
            block = mask[top : top + h, start : start + w]
            if 0 < block.size - block.sum() <= left:
                block[:], failures = True, 0
    return torch.from_numpy(mask)


@dataclass(frozen=True)
class Visible:
    """The patches that a model sees: scattered ones, or a rectangle if it needs a grid."""

    grid: Size
    shape: Size  # of the rectangle, or (1, K) for K scattered patches
    scattered: bool = False

    @classmethod
    def of(cls, model: Backbone, mask_ratio: float) -> Self:
        if model.drops_patches:
            count = max(1, round(model.num_patches * (1 - mask_ratio)))
            return cls(model.grid, (1, count), scattered=True)
        side = math.sqrt(1 - mask_ratio) if model.pretrains else 1
        rows, columns = (max(1, round(side * count)) for count in model.grid)
        return cls(model.grid, (rows, columns))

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
