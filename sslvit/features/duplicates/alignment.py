"""Lays images over each other, where one may be a mirror image or a light crop of the other.

A placement [2, 2] holds the scales and then the shifts, each for x and y, that take a place in one
image to the same place in the other. Places run from -1 to 1, and a negative scale is a mirror.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_MIRRORS = torch.tensor([[[x, y], [0.0, 0.0]] for y in (1.0, -1.0) for x in (1.0, -1.0)])
_MOST_ZOOM, _MOST_SHIFT = 1.4, 0.3
_LEAST_KEPT, _OVERHANG = 0.72, 0.06  # of a side, in a light crop; and the error of a placement
_CROP_GAIN = 0.75  # Some crop always fits a little better, so it must leave at most this error.
_ROUNDING = 0.05  # a squared difference of grey levels that means nothing, but in a faint picture
_MARGIN = 8  # The outer eighths are not compared, since a crop may lack them.


def placed(images: Tensor, placements: Tensor, size: tuple[int, int], mode: str) -> Tensor:
    """Resample images [N, C, H, W] by K placements each, [N, K, 2, 2], to [N, C, K, *size]."""
    return _sampled(images, placements, _places(size[1]), _places(size[0]), mode)


def search(fixed: Tensor, moving: Tensor) -> tuple[Tensor, Tensor]:
    """Return the best placements [N, M, 2, 2] of thumbnails [N, M, S, S] over `fixed` [N, S, S].

    It also returns the mean squared differences [N, M] that remain.
    """

    def best(placements: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
        least, which = errors.min(dim=2, keepdim=True)
        return placements.take_along_dim(which[..., None, None], dim=2), least

    mirrors = _MIRRORS.expand(*moving.shape[:2], -1, -1, -1)
    whole, whole_errors = best(*align(fixed, moving, mirrors, steps=0))
    # Blurred images draw each other into place from further away.
    rough = best(*align(blurred(fixed, 3), blurred(moving, 3), mirrors, steps=3))[0]
    cropped, errors = align(fixed, moving, rough, steps=5)
    noise = (fixed.var(dim=(1, 2)) / 100).clamp_max(_ROUNDING)[:, None, None]
    gains = errors + noise < _CROP_GAIN * whole_errors
    placements = cropped.where(gains[..., None, None], whole)
    return placements[:, :, 0], errors.where(gains, whole_errors)[:, :, 0]


def align(fixed: Tensor, moving: Tensor, start: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Improve placements [N, M, K, 2, 2] of `moving` [N, M, H, W] over `fixed` [N, h, w].

    This is the inverse compositional algorithm of Baker and Matthews (2004). It also returns the
    mean squared differences [N, M, K] that remain, apart from any difference in brightness.
    """
    (rows, y), (columns, x) = (_inner(side) for side in fixed.shape[1:])
    along_y, along_x = (
        slope[:, rows, columns] * side / 2
        for slope, side in zip(torch.gradient(fixed, dim=(1, 2)), fixed.shape[1:], strict=True)
    )
    slopes = _centred(torch.stack([along_x * x, along_y * y[:, None], along_x, along_y], dim=1))
    normal = slopes @ slopes.mT
    damping = 1e-3 * normal.diagonal(dim1=1, dim2=2).mean(dim=1) + 1e-6
    solver = torch.linalg.solve(normal + damping[:, None, None] * torch.eye(4), slopes).mT
    target = _centred(fixed[:, None, rows, columns])

    def errors(placements: Tensor) -> Tensor:  # [N, M·K, pixels]
        seen = _sampled(moving.flatten(0, 1)[:, None], placements.flatten(0, 1), x, y, "bilinear")
        return _centred(seen).view(len(fixed), -1, target.shape[2]) - target

    placements = start
    for _ in range(steps):
        zoom, shift = (errors(placements) @ solver).view_as(start).clamp(-0.2, 0.2).unbind(-2)
        scale = placements[..., 0, :] / (1 + zoom)
        scale = scale.sign() * scale.abs().clamp(1 / _MOST_ZOOM, _MOST_ZOOM)
        shift = (placements[..., 1, :] - scale * shift).clamp(-_MOST_SHIFT, _MOST_SHIFT)
        placements = torch.stack([scale, shift], dim=-2)
    return placements, errors(placements).square().mean(dim=2).view(start.shape[:3])


def inverse(placements: Tensor) -> Tensor:
    scale, shift = placements.unbind(-2)
    return torch.stack([1 / scale, -shift / scale], dim=-2)


def is_cropped(placement: Tensor) -> bool:
    return not torch.equal(placement.abs(), _MIRRORS[0])


def is_light(placements: Tensor) -> Tensor:  # [..., 2, 2] to [...]
    """Return where one image lies within the other, and has most of it."""
    scale, shift = torch.stack([placements, inverse(placements)]).abs().unbind(-2)
    return ((scale >= _LEAST_KEPT) & (scale + shift <= 1 + _OVERHANG)).all(dim=-1).any(dim=0)


def blurred(images: Tensor, side: int) -> Tensor:  # [..., C, H, W]
    return F.avg_pool2d(images, side, 1, side // 2, count_include_pad=False)


def _sampled(images: Tensor, placements: Tensor, x: Tensor, y: Tensor, mode: str) -> Tensor:
    places = torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=2)  # [h, w, 2]
    # A product is much quicker than broadcasting over so short a last dimension.
    basis = torch.stack([places, torch.ones_like(places)])[:, None] * torch.eye(2)[:, None, None]
    grid = (placements.flatten(2) @ basis.view(4, -1)).view(len(images), -1, len(x), 2)
    values = F.grid_sample(images, grid, mode, padding_mode="border", align_corners=False)
    return values.unflatten(2, (-1, len(y)))


def _places(side: int) -> Tensor:
    return (2 * torch.arange(side) + 1) / side - 1


def _inner(side: int) -> tuple[slice, Tensor]:
    pixels = slice(side // _MARGIN, side - side // _MARGIN)
    return pixels, _places(side)[pixels]


def _centred(images: Tensor) -> Tensor:  # [..., h, w] to [..., h·w]
    return images.flatten(-2) - images.mean(dim=(-2, -1))[..., None]
