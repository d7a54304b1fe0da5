"""A mask file's own values, whichever way it stores them."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from sslvit.data.images.files import read_file
from sslvit.data.images.raster import Raster
from sslvit.data.images.reading import UnreadableImage, loaded, open_image, unreadable_on_error

COLOUR = 1 << 32  # plus 0xRRGGBB, which sets a colour apart from a number
GREY = 0x010101
VOID = -1
_EDGE = 7  # pixels, over which compression blurs an outline


@dataclass(frozen=True)
class MaskFile:
    values: NDArray  # [H, W], upright: numbers, colours or VOID
    palette: dict[int, int] = field(default_factory=dict)  # the colour of each number
    lossy: bool = False  # then it is 0 and 255

    def coloured(self) -> NDArray[np.int64]:
        return np.array([*self.palette.values()])[self.values] if self.palette else self.values


def read_mask(path: str) -> MaskFile:
    with unreadable_on_error():
        data = read_file(path)
        opened = open_image(data)[0]
        lossy = _is_lossy(opened, data)
        image = loaded(opened)
        if isinstance(image, Raster):
            return MaskFile(_of_raster(image))
        if lossy:
            return MaskFile(_black_and_white(np.asarray(image.convert("RGB"))), lossy=True)
        if image.mode == "P":
            colours = _colours(np.reshape(image.getpalette() or [], (-1, 3)))
            palette = dict.fromkeys(range(256), 0) | dict(enumerate(colours.tolist()))
            return MaskFile(np.asarray(image), palette)
        if image.mode in ("1", "L"):
            return MaskFile(np.asarray(image.convert("L")))
        return MaskFile(_of_raster(Raster(np.asarray(image.convert("RGBA")), alpha=True)))


def as_value(colour: NDArray[np.int64]) -> NDArray[np.int64]:
    """A grey is its level, as in a file of one band."""
    return np.where(colour - COLOUR == (colour & 255) * GREY, colour & 255, colour)


def _colours(rgb: NDArray) -> NDArray[np.int64]:
    return as_value(COLOUR + rgb.astype(np.int64) @ np.array([1 << 16, 1 << 8, 1]))


def _is_lossy(image: Image.Image | Raster, data: bytes) -> bool:
    kind = getattr(image, "format", None)
    return kind in ("JPEG", "MPO", "AVIF") or (kind == "WEBP" and b"VP8L" not in data[:4096])


def _of_raster(raster: Raster) -> NDArray:
    values = raster.values[..., : raster.bands]
    if raster.frames > 1:
        raise UnreadableImage("a stack of frames")
    if raster.alpha:
        opacity = raster.values[..., -1:]
        drawn_in_alpha = (values == values[0, 0]).all() and opacity.min() < opacity.max()
        values = opacity if drawn_in_alpha else np.where(opacity > 0, values, 0)
    if values.shape[2] == 3 and values.dtype == np.uint8:
        return _colours(values)
    if values.shape[2] > 1 and (values != values[..., :1]).any():
        raise UnreadableImage(f"{raster.bands} bands, where a mask has class numbers in one")
    values = values[..., 0]
    if values.dtype.kind == "f":
        values = np.where(np.abs(values) < COLOUR, values, VOID)  # NaN too
        if (values % 1).any():
            raise UnreadableImage("fractions, where a mask has class numbers")
    return values if values.dtype == np.uint8 else np.maximum(values.astype(np.int64), VOID)


def _black_and_white(rgb: NDArray[np.uint8]) -> NDArray[np.uint8]:
    low, high = rgb.min(axis=2), rgb.max(axis=2)
    between = (high > 40) & (low < 215)
    faint = 0 < high.max() < 128  # class numbers, which compression has mixed up
    if faint or ndimage.minimum_filter(between, _EDGE).any():
        raise UnreadableImage("lossy, and not black and white: save the original as PNG")
    return np.where(rgb.mean(axis=2) > 127, 255, 0).astype(np.uint8)
