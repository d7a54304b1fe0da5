"""Random masks over a grid of cells. True hides a cell."""

import math
import random

import numpy as np
import torch
from torch import Tensor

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
