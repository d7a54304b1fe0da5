"""Decides on their pixels whether two images, once laid over each other, are one picture."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.features.duplicates.alignment import align, blurred, inverse, is_cropped, placed

FINE_SIDE = 128  # pixels, at most, at which a pair is compared
_SAME, _AT_EDGES = 4, 0.6  # what copies differ by: in grey levels, and of the local contrast
_UNSHARED = 0.8  # of the detail that an image does not share with a look-alike
_ALIKE = 0.98  # the correlation of smooth copies
_ROUNDING = 1e-3  # grey levels
_LEAST_ALIGNED = 8  # pixels on a side


class Placed(NamedTuple):
    pixels: Tensor  # [H, W] of grey levels
    placement: Tensor  # [2, 2], over the image that it is compared with


class Overlay(NamedTuple):
    """What two images both show, as [1, h, w] each, without the finest noise."""

    a: Tensor
    b: Tensor

    @classmethod
    def of(cls, image: Tensor, other: Placed) -> "Overlay":
        inner, (outer, placement) = image, other
        if placement[0].abs().prod() > 1:
            inner, outer, placement = outer, inner, inverse(placement)
        shares = placement[0].abs().flip(0).numpy()  # of the outer image's height and width
        sides = np.minimum(inner.shape, outer.shape * shares)
        sides *= min(1, FINE_SIDE / sides.max())
        a, b = _resized(inner, sides), _resized(outer, sides / shares)
        is_moved = is_cropped(placement) and sides.min() >= _LEAST_ALIGNED
        if is_moved:
            for blur in (5, 3):
                start = placement[None, None, None]
                placement = align(blurred(a, blur), blurred(b, blur)[None], start, 3)[0][0, 0, 0]
        b = placed(b[None], placement[None, None], (a.shape[1], a.shape[2]), "bicubic")[0, 0]
        if is_moved:  # resampling has mixed what was cut off into the rim of only one
            rim = 1 + (min(a.shape[1:]) > FINE_SIDE / 2)
            a, b = a[:, rim:-rim, rim:-rim], b[:, rim:-rim, rim:-rim]
        return cls(blurred(a, 3), blurred(b, 3))

    def agrees(self, cropped: bool) -> bool:
        """Return whether they differ nowhere by more than saving or resizing would explain."""
        # Compression and resampling err most at edges, so an edge that both have allows more.
        contrast = torch.minimum(_local_contrast(self.a), _local_contrast(self.b))
        excess = (self.a - self.b).abs() - _SAME - _AT_EDGES * contrast
        # The rim is blurred over fewer pixels, so it is noisier. They also count in the next row.
        if not cropped and min(excess.shape[1:]) > 2:  # A crop has lost a rim already.
            excess = excess[:, 1:-1, 1:-1]
        return bool((excess <= 0).all())

    def difference(self) -> float:
        """Return how much their details differ, in grey levels. The lighting does not count."""
        return float(_detail(self.a - self.b).square().mean().sqrt())

    def unshared(self) -> float:
        """Return 1 minus the correlation of their details."""
        return 1 - _correlation(_detail(self.a), _detail(self.b))


def stands_out(pair: Overlay, look_alike: Overlay | None, cropped: bool) -> bool:
    """Return whether a pair that `agrees` is closer than two shots of a like subject would be."""
    unshared = look_alike.unshared() if look_alike else 1
    shares_detail = pair.unshared() < _UNSHARED * unshared
    if look_alike and pair.difference() > look_alike.difference() / 2:
        # Compression changes a faint picture by as much as faint pictures differ.
        return shares_detail and unshared > _UNSHARED
    if shares_detail:
        return True
    # A smooth picture has no detail to share, and some crop of it would fit many others.
    a, b = (each.flatten() - each.mean() for each in pair)
    return not cropped and _correlation(a, b) > _ALIKE


def _correlation(a: Tensor, b: Tensor) -> float:
    """Return that of centred grey levels [P]. Flat pictures do not correlate by their rounding."""
    return float(F.cosine_similarity(a, b, dim=0, eps=_ROUNDING * len(a) ** 0.5))


def _resized(image: Tensor, sides: np.ndarray) -> Tensor:  # [1, h, w]
    size = sides.round().clip(1).astype(int).tolist()
    return F.interpolate(image[None, None], size, mode="bicubic", antialias=True)[0]


def _local_contrast(image: Tensor) -> Tensor:
    return (blurred(image.square(), 5) - blurred(image, 5).square()).clamp_min(0).sqrt()


def _detail(image: Tensor) -> Tensor:
    return (image - blurred(image, 5)).flatten()
