"""Cuts images into patches. Chosen ones are cut out without copying the others."""

import torch
from torch import Tensor


def all_patches(images: Tensor, patch_size: int) -> Tensor:
    """Cut images [B, C, H, W] into patches [B, H/p, W/p, C, p, p]."""
    return _grid(images, patch_size).permute(0, 2, 4, 1, 3, 5)


def take_patches(images: Tensor, patch_size: int, which: Tensor) -> Tensor:
    """Return the patches [B, K, C, p, p] whose row-major numbers are `which` [B, K]."""
    grid, places = _places(images, patch_size, which)
    return grid[places]


def put_patches(images: Tensor, which: Tensor, patches: Tensor) -> Tensor:
    """Return a copy of the images with the patches numbered in `which` [B, K] replaced."""
    images = images.clone()
    grid, places = _places(images, patches.shape[-1], which)
    grid[places] = patches
    return images


def _grid(images: Tensor, patch_size: int) -> Tensor:  # [B, C, H/p, p, W/p, p]
    return images.unflatten(2, (-1, patch_size)).unflatten(4, (-1, patch_size))


def _places(images: Tensor, patch_size: int, which: Tensor) -> tuple[Tensor, tuple]:
    grid = _grid(images, patch_size)
    columns, whole = grid.shape[4], slice(None)
    image = torch.arange(len(images), device=images.device)[:, None]
    return grid, (image, whole, which // columns, whole, which % columns)
