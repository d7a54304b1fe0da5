"""A dataset's mean and standard deviation, and a warning when its images come out almost flat."""

import math
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sslvit.data.images.decoder import Decoder, UnreadableImage
from sslvit.data.sources.source import Source
from sslvit.runtime.console import warn

_FLAT = 0.03  # a standard deviation of 8 levels; 12 bits in 16 give about 0.015, photos 0.25
_GLANCE = 16  # images
_POWERS = (np.arange(256) / 255)[:, None] ** np.array([1, 2])


def moments(image: Image.Image) -> NDArray[np.float64]:
    """[C, 2]: each channel's mean and mean square, from 0 to 1."""
    return np.reshape(image.histogram(), (-1, 256)) @ _POWERS / (image.width * image.height)


def mean_and_std(mean_moments: NDArray[np.float64]) -> tuple[list[float], list[float]]:
    mean, square = mean_moments.T
    std = np.sqrt(np.maximum(square - mean**2, 0))
    return mean.round(4).tolist(), std.round(4).tolist()


def warn_if_flat(name: str, std: list[float]) -> None:
    if max(std) < _FLAT:
        warn(
            f"The images in {name} come out almost flat. If they use only part of their range, say "
            "12 of 16 bits, pack them with --value-range 0 4095. For data that was not shrunk "
            "by --max-side, backbone.value_range does the same."
        )


def glance_at(source: Source, decoder: Decoder) -> None:
    first_size = next(size for size in source.shard_sizes if size)  # so one shard is fetched
    found = []
    for data, _ in source.iterate(range(0, first_size, math.ceil(first_size / _GLANCE))):
        with suppress(UnreadableImage):
            found.append(moments(decoder(data)))
    if found:
        warn_if_flat(source.name, mean_and_std(np.mean(found, axis=0))[1])
