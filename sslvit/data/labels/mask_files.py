"""Reads the values of a mask file, whether it stores numbers, colours or a palette."""

import io
from dataclasses import dataclass, field, replace

import numpy as np
import scipy
from numpy.typing import NDArray
from PIL import Image

from sslvit.data.images.files import read_file
from sslvit.data.images.formats.tiff import GDAL_NODATA
from sslvit.data.images.raster import Raster
from sslvit.data.images.reading import (
    UnreadableImage,
    exif_orientation,
    loaded,
    open_image,
    unreadable_on_error,
)
from sslvit.data.labels.mask_shapes import tiff_turn

COLOUR = 1 << 32  # plus 0xRRGGBB, which sets a colour apart from a number
GREY = 0x010101
VOID = -1
_EDGE = 7  # pixels, over which compression blurs an outline


@dataclass(frozen=True)
class MaskFile:
    values: NDArray  # [H, W], upright: numbers, colours or VOID
    palette: dict[int, int] = field(default_factory=dict)  # the colour of each number
    lossy: bool = False  # if so, the values were thresholded to 0 and 255
    nodata: float | None = None  # the value that the file declares for missing pixels
    tagged: bool = False  # whether an orientation tag has turned it

    def coloured(self) -> NDArray[np.int64]:
        return np.array([*self.palette.values()])[self.values] if self.palette else self.values


def read_mask(path: str) -> MaskFile:
    with unreadable_on_error():
        data = read_file(path)
        opened = open_image(data)[0]
        kind = getattr(opened, "format", None)
        lossy = kind in ("JPEG", "MPO", "AVIF") or (kind == "WEBP" and b"VP8L" not in data[:4096])
        if data.startswith((b"II", b"MM")):
            turn = tiff_turn(io.BytesIO(data))
        else:
            turn = None if isinstance(opened, Raster) else exif_orientation(opened)
        mask = _decoded(loaded(opened), lossy)
        # A GeoTIFF with a colour table, as land cover has, is opened by Pillow.
        if stated := getattr(opened, "tag_v2", {}).get(GDAL_NODATA):
            mask = replace(mask, nodata=float(stated.replace(",", ".")))
        return replace(mask, tagged=turn is not None)


def _decoded(image: Image.Image | Raster, lossy: bool) -> MaskFile:
    if isinstance(image, Raster):
        return _with_missing(_raster_values(image), image)
    if lossy:
        return MaskFile(_black_and_white(np.asarray(image.convert("RGB"))), lossy=True)
    if image.mode == "P":
        colours = _colours(np.reshape(image.getpalette() or [], (-1, 3)))
        palette = dict.fromkeys(range(256), 0) | dict(enumerate(colours.tolist()))
        return MaskFile(np.asarray(image), palette)
    if image.mode in ("1", "L"):
        return MaskFile(np.asarray(image.convert("L")))
    return MaskFile(_raster_values(Raster(np.asarray(image.convert("RGBA")), alpha=True)))


def as_value(colour: NDArray[np.int64]) -> NDArray[np.int64]:
    """Map each grey to its level, as in a file of one band, and leave other colours."""
    return np.where(colour - COLOUR == (colour & 255) * GREY, colour & 255, colour)


def _colours(rgb: NDArray) -> NDArray[np.int64]:
    return as_value(COLOUR + rgb.astype(np.int64) @ np.array([1 << 16, 1 << 8, 1]))


def _with_missing(values: NDArray, raster: Raster) -> MaskFile:
    if raster.missing is None:
        return MaskFile(values, nodata=raster.nodata)
    # A mask band that hides just one value says the same as nodata.
    hidden = values[raster.missing][0]
    if raster.nodata is None and np.array_equal(values == hidden, raster.missing):
        return MaskFile(values, nodata=int(hidden))
    return MaskFile(np.where(raster.missing, VOID, values.astype(np.int64)), nodata=raster.nodata)


def _raster_values(raster: Raster) -> NDArray:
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
        if raster.nodata is not None and raster.nodata % 1:
            values = np.where(values == raster.nodata, VOID, values)
        if (values % 1).any():
            raise UnreadableImage("fractions, where a mask has class numbers")
    return values if values.dtype == np.uint8 else np.maximum(values.astype(np.int64), VOID)


def _black_and_white(rgb: NDArray[np.uint8]) -> NDArray[np.uint8]:
    low, high = rgb.min(axis=2), rgb.max(axis=2)
    between = (high > 40) & (low < 215)
    faint = 0 < high.max() < 128  # class numbers, which compression has mixed up
    if faint or scipy.ndimage.minimum_filter(between, _EDGE).any():
        raise UnreadableImage("lossy, and not black and white: save the original as PNG")
    return np.where(rgb.mean(axis=2) > 127, 255, 0).astype(np.uint8)
