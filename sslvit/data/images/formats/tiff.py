"""TIFF of any bands, type, layout and compression: GeoTIFF, OME and ImageJ too."""

import io
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image

from sslvit.data.images.formats.base import ImageFormat, Resolution, check_size
from sslvit.data.images.raster import Raster, is_mask
from sslvit.data.images.tiff_bands import STORED_COLOURS, colours_of

_GDAL_NODATA, _ORIENTATION = 42113, 274
_WINDOW = "sslvit_window"
_MOST_UNNAMED_BANDS = 32  # a longer first axis that the file does not name is taken for frames
_PHOTOMETRIC = tifffile.PHOTOMETRIC
logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # an unreadable file is named just once


class TIFF(ImageFormat):
    extensions = ("tif", "tiff", "svs")
    signature = rb"II[*+]\0|MM\0[*+]"

    def open(self, data: bytes, resolution: Resolution | None) -> Raster | Image.Image | None:
        with tifffile.TiffFile(io.BytesIO(data)) as file:
            return next(_frames(file)).simplified() if holds_values(file.pages.first) else None

    def frames(self, data: bytes) -> Iterator[Raster]:
        with tifffile.TiffFile(io.BytesIO(data)) as file:
            yield from _frames(file)


def holds_values(page: Any) -> bool:
    """False for palettes, CMYK and the like, which Pillow turns into colours."""
    as_rgb = (
        page.photometric == _PHOTOMETRIC.YCBCR and page.compression == tifffile.COMPRESSION.JPEG
    )
    plain = page.photometric in (_PHOTOMETRIC.MINISBLACK, _PHOTOMETRIC.MINISWHITE, _PHOTOMETRIC.RGB)
    return (plain or as_rgb) and np.min(page.bitspersample) >= 8


def raster_of(values: NDArray, page: Any) -> Raster:
    """[H, W, C] of that page, with what its tags say about them."""
    stated = page.tags.valueof(_GDAL_NODATA)
    nodata = float(stated.replace(",", ".")) if stated else None
    if page.photometric == _PHOTOMETRIC.MINISWHITE:
        top = (
            2**page.bitspersample - 1 if values.dtype.kind == "u" else int(values.dtype.kind == "f")
        )
        top = values.dtype.type(-1 if values.dtype.kind == "i" else top)
        values, nodata = top - values, None if nodata is None else float(top) - nodata
    tagged = bool(page.extrasamples) and page.extrasamples[-1] != tifffile.EXTRASAMPLE.UNSPECIFIED
    return Raster(values, nodata, alpha=tagged and values.shape[2] > 1 and is_mask(values))


def encode(raster: Raster) -> bytes:
    """Without loss, and with nothing beside the raster's own fields."""
    stream, bands = io.BytesIO(), raster.values.shape[2]
    extra = ["unspecified"] * (bands - 1 - raster.alpha) + ["unassalpha"] * raster.alpha
    colours = {STORED_COLOURS: raster.colours} if raster.colours else {}
    tifffile.imwrite(
        stream,
        raster.values if bands > 1 else raster.values[..., 0],
        photometric="minisblack",
        planarconfig="contig" if bands > 1 else None,
        extrasamples=extra or None,
        compression="zlib",
        compressionargs={"level": 1},
        metadata={_WINDOW: raster.window} | colours,
        extratags=[]
        if raster.nodata is None
        else [(_GDAL_NODATA, "s", 0, f"{raster.nodata:.17g}", True)],
    )
    return stream.getvalue()


def pictures_in(file: Any) -> list[Any]:
    """Its series, without thumbnails, overviews and a slide's label."""
    first, *others = file.series
    if file.is_svs or file.is_ndpi:
        return [first]
    wanted = (s for s in others if not (s.keyframe.is_reduced or s.keyframe.is_mask))
    return [first, *(series for series in wanted if holds_values(series.keyframe))]


def _frames(file: Any) -> Iterator[Raster]:
    pictures = pictures_in(file)
    check_size(1, 1, sum(series.size for series in pictures))
    stacks = [(series.keyframe, _stack(series)) for series in pictures]
    count = sum(len(stack) for _, stack in stacks)
    window = (file.shaped_metadata or [{}])[0].get(_WINDOW)
    for page, stack in stacks:
        colours = colours_of(file, page, stack.shape[3])
        for frame in stack:
            raster = raster_of(_upright(frame, int(page.tags.valueof(_ORIENTATION, 1))), page)
            yield replace(raster, window=window and tuple(window), frames=count, colours=colours)


def _stack(series: Any) -> NDArray:  # [frames, H, W, C]
    page, axes = series.keyframe, series.axes
    check_size(page.imagewidth, page.imagelength, 1)
    values = series.asarray(maxworkers=1)
    if axes == "QYX":  # an array that tifffile saved as it was
        bands_last = Raster.of_array(values).values
        if bands_last is values or len(values) <= _MOST_UNNAMED_BANDS:
            return bands_last[None]
    last = [axes.index(axis) for axis in "YXCS" if axis in axes]
    bands = math.prod(values.shape[axis] for axis in last[2:])
    values = np.moveaxis(values, last, range(-len(last), 0))
    return values.reshape(-1, page.imagelength, page.imagewidth, bands)


def _upright(values: NDArray, orientation: int) -> NDArray:
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    values = values[::-1] if orientation in (3, 4, 7, 8) else values
    return values[:, ::-1] if orientation in (2, 3, 6, 7) else values
