"""Position tables: one row per patch, row-major."""

import torch
import torch.nn.functional as F
from torch import Tensor


def sincos_table(grid: tuple[int, int], dim: int) -> Tensor:  # [L, D]
    """MAE's fixed table: sine and cosine of the column, then of the row."""
    omega = 10000.0 ** -(torch.arange(dim // 4, dtype=torch.float64) / (dim // 4))
    row, column = torch.meshgrid(torch.arange(grid[0]), torch.arange(grid[1]), indexing="ij")
    x, y = column.reshape(-1, 1) * omega, row.reshape(-1, 1) * omega
    return torch.cat([x.sin(), x.cos(), y.sin(), y.cos()], dim=1).float()


def resize_table(table: Tensor, old: tuple[int, int], new: tuple[int, int]) -> Tensor:
    """[1, P + L, D] for a new grid, by MAE's rule: bicubic, no antialias, the P rows kept."""
    patches = old[0] * old[1]
    picture = table[:, -patches:].unflatten(1, old).permute(0, 3, 1, 2)
    picture = F.interpolate(picture, size=new, mode="bicubic")
    return torch.cat([table[:, :-patches], picture.flatten(2).transpose(1, 2)], dim=1)
