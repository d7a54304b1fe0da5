"""Describes thumbnails by a few numbers that a mirror leaves alone, and a light crop nearly so."""

import zlib

import numpy as np
import scipy
import torch
from torch import Tensor

from sslvit.features.duplicates.alignment import blurred, placed

_WIDTH = 32
_GREY_WAVES, _COLOUR_WAVES, _QUANTILES = 8, 3, 16
_TRIALS, _MOST_CUT = 1024, 0.1  # simulated crops, and the share that each side may lose
_NOISE, _TINT = 0.2, 0.5  # grey levels by which compression changes a statistic, and a channel
_AT_ONCE = 4096  # images


def describe(thumbnails: Tensor) -> Tensor:
    """Return descriptors [N, 32] of thumbnails [N, C, S, S], to compare by Euclidean distance.

    They are the discriminant directions of Fisher (1936), with each image's crops as one class.
    """
    generator = torch.Generator().manual_seed(0)
    # By content, or a dataset would have other duplicates once it is packed or split.
    order = torch.tensor([zlib.crc32(each.tobytes()) for each in thumbnails.numpy()]).argsort()
    some = thumbnails[order[torch.randint(len(order), (_TRIALS,), generator=generator)]]
    cuts = _MOST_CUT * torch.rand(_TRIALS, 2, 2, 2, generator=generator)  # crop, end, axis
    crops = torch.stack([1 - cuts.sum(dim=2), cuts[:, :, 0] - cuts[:, :, 1]], dim=2)
    seen = placed(some, crops, (some.shape[2], some.shape[3]), "bicubic")
    seen += _TINT * torch.randn(*seen.shape[:3], 1, 1, generator=generator)
    one, other = (_statistics(each).double() for each in seen.unbind(2))

    within = (one - other).T @ (one - other) / _TRIALS + _NOISE**2 * torch.eye(one.shape[1])
    whitening = torch.linalg.cholesky(within).inverse().T
    variances, axes = torch.linalg.eigh((one @ whitening).T.cov())
    trust = (variances / (variances + 1)).clamp_min(0).sqrt()
    mean, matrix = one.mean(dim=0).float(), (whitening @ (axes * trust)[:, -_WIDTH:]).float()
    return torch.cat([(_statistics(part) - mean) @ matrix for part in thumbnails.split(_AT_ONCE)])


def _statistics(thumbnails: Tensor) -> Tensor:  # [N, F]
    grey, pixels = thumbnails.mean(dim=1, keepdim=True), thumbnails.flatten(2).numpy()
    ranks = np.linspace(2, pixels.shape[2] - 3, _QUANTILES).astype(int)
    parts = [_waves(grey, _GREY_WAVES), _waves(thumbnails - grey, _COLOUR_WAVES)]
    parts.append(torch.from_numpy(np.sort(pixels)[..., ranks]))
    for image in (grey, blurred(grey, 3)):
        parts += [image.diff(dim=axis).abs().mean(dim=(2, 3)) for axis in (2, 3)]
    return torch.cat([part.flatten(1) for part in parts], dim=1)


def _waves(images: Tensor, count: int) -> Tensor:  # [N, C, count, count]
    """Return the lowest cosine coefficients, without those signs that a mirror would change."""
    side, is_odd = images.shape[3], torch.arange(count) % 2 == 1
    basis = torch.from_numpy(scipy.fft.dct(np.eye(side), norm="ortho", axis=0)[:count]).float()
    waves = basis @ images @ basis.T / side
    return waves.abs().where(is_odd[:, None] | is_odd, waves)
