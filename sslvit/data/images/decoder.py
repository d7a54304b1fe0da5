"""Decodes a file's bytes into the pixels that a model takes, for both training and scoring."""

import math
from dataclasses import dataclass, field

import imagecodecs
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from sslvit.data.images.formats.base import Resolution
from sslvit.data.images.raster import Raster, ValueRange, fits_usual_range
from sslvit.data.images.reading import (
    UnreadableImage,
    is_plain_jpeg,
    loaded,
    open_image,
    unreadable_on_error,
)

# An 8-bit Pillow image; or [C, H, W] in fp32, unrounded, where 0 is black and 255 is white.
# With `Decoder.as_uint8`, a photo may also be [3, H, W] in uint8.
Pixels = Image.Image | Tensor

_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)
MAX_RANGES = 16  # values are clipped this many ranges from black, so that none overflows fp16


@dataclass(frozen=True)
class Decoder:
    channels: int = 3
    value_range: ValueRange | None = None  # for all bands past 8 bits. What is outside is clipped.
    resolution: Resolution | None = None  # lets a large image be decoded at a reduced scale
    bands: tuple[int, ...] | None = None  # of the file, from 1. By default, the first.
    band_ranges: tuple[ValueRange, ...] | None = None  # by channel. Nothing is rounded then.
    mean: tuple[float, ...] | None = None  # 0 to 1; with `band_ranges`, it stands in for nodata
    aspect: float | None = None  # width over height, to stretch every image to
    as_pillow: bool = False  # round to 8 bits in any case
    # Lets a JPEG come as a uint8 tensor, which is quicker than through Pillow. No pixel differs.
    as_uint8: bool = field(default=False, repr=False)

    @property
    def gives_tensors(self) -> bool:
        return not self.as_pillow and (self.band_ranges is not None or self.channels not in (1, 3))

    def __call__(self, data: bytes) -> Pixels:
        image, _ = open_image(data, self.resolution)
        plain_rgb = self.channels == 3 and not (self.bands or self.band_ranges or self.aspect)
        if self.as_uint8 and plain_rgb and is_plain_jpeg(image, data):
            with unreadable_on_error():
                return torch.from_numpy(imagecodecs.jpeg8_decode(data)).movedim(-1, 0)
        return self.convert(image)

    def blank(self, side: int) -> Pixels:
        if self.gives_tensors:
            return torch.zeros(side, side, self.channels).movedim(-1, 0)
        return Image.new("RGB" if self.channels == 3 else "L", (side, side))

    def convert(self, image: Image.Image | Raster) -> Pixels:
        image = loaded(image)
        with unreadable_on_error():
            if isinstance(image, Image.Image) and not (self.bands or self.gives_tensors):
                return self._stretch(on_white(image, "RGB" if self.channels == 3 else "L"))
            levels = self.levels(image if isinstance(image, Raster) else as_raster(image))
        if self.gives_tensors:
            return self._stretch(torch.from_numpy(levels).movedim(-1, 0))
        rounded = levels.clip(0, 255).round().astype(np.uint8)
        return self._stretch(Image.fromarray(rounded if self.channels == 3 else rounded[..., 0]))

    def levels(self, raster: Raster) -> NDArray[np.float32]:
        """Return [H, W, channels] on a scale where 0 is black and 255 is white."""
        picked = self._pick_bands(raster)
        values = raster.floats(picked)
        black, white = np.array(self._ranges(raster, values), values.dtype).T
        levels = ((values - black) * (255 / (white - black))).astype(np.float32, copy=False)
        clipped = self.value_range or raster.window
        np.clip(levels, *(0, 255) if clipped else (-255 * MAX_RANGES, 255 * MAX_RANGES), out=levels)
        if levels.shape[2] > self.channels:
            levels = levels @ _LUMA
        if (missing := np.isnan(levels)).any():
            fill = np.array(self.mean if self.band_ranges and self.mean else 0, np.float32)
            levels = np.where(missing, np.float32(255) * fill, levels)
        if raster.alpha and raster.bands not in picked:
            opacity = raster.values[..., -1:].astype(np.float32) / raster.usual_white
            levels = 255 + opacity * (levels - 255)
        return levels

    def _pick_bands(self, raster: Raster) -> list[int]:
        """Return the bands to read, from 0. One is repeated for RGB, and three mix into grey."""
        picked = [band - 1 for band in self.bands or range(1, self.channels + 1)]
        if not self.bands and {raster.bands, self.channels} == {1, 3}:
            picked = list(range(raster.bands))
        if (needed := max(picked) + 1) > raster.values.shape[2]:
            raise UnreadableImage(f"it has {raster.bands} bands, and band {needed} is needed")
        return picked * self.channels if len(picked) == 1 else picked

    def _ranges(self, raster: Raster, values: NDArray) -> tuple[ValueRange, ...]:
        """Return black and white for each band, or one such pair for all."""
        if raster.own_range and not (raster.window and self.value_range):
            return (raster.own_range,)
        if self.band_ranges:
            return self.band_ranges
        if self.value_range:
            return (self.value_range,)
        # No dataset has given a scale: what a viewer would show.
        known = values[~np.isnan(values)]
        low, high = (float(known.min()), float(known.max())) if len(known) else (0, 0)
        usual = low == high or fits_usual_range(low, high, raster.usual_white)
        return ((0, raster.usual_white),) if usual else ((low, high),)

    def _stretch(self, image: Pixels) -> Pixels:
        """Resize an image to `aspect`, keeping its area."""
        if self.aspect is None:
            return image
        area = math.prod(size_of(image))
        width = math.ceil(math.sqrt(area * self.aspect))
        height = math.ceil(math.sqrt(area * (1 / self.aspect)))
        if isinstance(image, Image.Image):
            return image.resize((width, height), Image.Resampling.BICUBIC)
        return F.interpolate(image[None], (height, width), mode="bilinear", antialias=True)[0]


def size_of(image: Pixels) -> tuple[int, int]:
    """Return the width and height."""
    return image.size if isinstance(image, Image.Image) else (image.shape[2], image.shape[1])


def on_white(image: Image.Image, mode: str) -> Image.Image:
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def as_raster(photo: Image.Image) -> Raster:
    if photo.mode in ("LA", "RGBA"):
        return Raster(np.asarray(photo), alpha=True)
    mode = "L" if photo.mode in ("1", "L") else "RGB"
    return Raster(np.atleast_3d(np.asarray(on_white(photo, mode))))
