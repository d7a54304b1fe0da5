"""Cutting chosen patches out of images without copying the others."""

import torch
from torch import Tensor


def take_patches(images: Tensor, patch_size: int, which: Tensor) -> Tensor:
    """[B, C, H, W] images and [B, K] row-major patch numbers give [B, K, C, p, p]."""
    grid = images.unflatten(2, (-1, patch_size)).unflatten(4, (-1, patch_size))
    columns = grid.shape[4]
    image = torch.arange(len(images), device=images.device)[:, None]
    return grid[image, :, which // columns, :, which % columns]
