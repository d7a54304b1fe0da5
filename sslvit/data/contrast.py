"""A dataset's mean and standard deviation, and a warning when its images come out almost flat."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sslvit.data.images.decoder import Decoder, Pixels
from sslvit.data.images.reading import UnreadableImage
from sslvit.data.sources.source import Source
from sslvit.runtime.console import warn

_FLAT = 0.03  # a standard deviation of 8 levels; 12 bits in 16 give about 0.015, photos 0.25
_CHECKED_IMAGES = 16
_POWERS = (np.arange(256) / 255)[:, None] ** np.array([1, 2])


def moments(image: Pixels) -> NDArray[np.float64]:
    """Return each channel's mean and mean square, [C, 2], with black as 0 and white as 1."""
    if isinstance(image, Image.Image):
        return np.reshape(image.histogram(), (-1, 256)) @ _POWERS / (image.width * image.height)
    levels = image.flatten(1).double().numpy() / 255
    return np.stack([levels.mean(axis=1), np.square(levels).mean(axis=1)], axis=1)


def mean_and_std(mean_moments: NDArray[np.float64]) -> tuple[list[float], list[float]]:
    mean, square = mean_moments.T
    std = np.sqrt(np.maximum(square - mean**2, 0))
    return mean.round(4).tolist(), std.round(4).tolist()


def warn_if_washed_out(name: str, mean: Sequence[float], std: Sequence[float]) -> None:
    outside = min(mean) < -1 or max(mean) > 2
    look = "far past black or white" if outside else "almost flat"
    if outside or max(std) < _FLAT:
        warn(
            f"The images in {name} come out {look} on the scale in use. Unless they are really so, "
            "give their own black and white, such as 0 and 4095 for 12 bits, with pack "
            "--value-range or backbone.value_range."
        )


def check_contrast(source: Source, decoder: Decoder) -> None:
    """Warn if a few images of `source` come out washed out from `decoder`."""
    first = next(size for size in source.shard_sizes if size)  # so that one shard is fetched
    per_image = []
    for data in source.iterate(range(0, first, math.ceil(first / _CHECKED_IMAGES))):
        with suppress(UnreadableImage):
            per_image.append(moments(decoder(data)))
    if len(per_image) > 1:  # one image may well be flat
        warn_if_washed_out(source.name, *mean_and_std(np.mean(per_image, axis=0)))
