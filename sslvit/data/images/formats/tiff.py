"""Reads and writes TIFF of any bands, type, layout and compression: GeoTIFF, OME and ImageJ too."""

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
from sslvit.data.images.raster import Raster, has_alpha_band
from sslvit.data.images.tiff_bands import STORED_COLOURS, colours_of
from sslvit.data.images.tiff_files import SIGNATURE, OpenTiff, open_tiff
from sslvit.data.images.tiff_series import masks_of, pictures_in

GDAL_NODATA, _ORIENTATION = 42113, 274
_WINDOW = "sslvit_window"
_MAX_UNNAMED_BANDS = 32  # a longer first axis that the file does not name is taken for frames
_PHOTOMETRIC = tifffile.PHOTOMETRIC
logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # an unreadable file is named just once


class TIFF(ImageFormat):
    extensions = ("tif", "tiff", "svs")
    signature = SIGNATURE

    def open(self, data: bytes, resolution: Resolution | None) -> Raster | Image.Image | None:
        with open_tiff(data) as tiff:
            first, *others = pictures_in(tiff.file)
            is_one_page = not others and first.size == first.keyframe.size
            is_plain = is_one_page and first.keyframe.index == 0 and not masks_of(tiff, first)
            if is_plain and not holds_values(first.keyframe):
                return None
            return next(_frames(tiff, data)).simplified()

    def frames(self, data: bytes) -> Iterator[Raster]:
        with open_tiff(data) as tiff:
            yield from _frames(tiff, data)


def holds_values(page: Any) -> bool:
    """Return False for palettes, CMYK and the like, whose numbers must be converted to colours."""
    as_rgb = (
        page.photometric == _PHOTOMETRIC.YCBCR and page.compression == tifffile.COMPRESSION.JPEG
    )
    plain = page.photometric in (_PHOTOMETRIC.MINISBLACK, _PHOTOMETRIC.MINISWHITE, _PHOTOMETRIC.RGB)
    return (plain or as_rgb) and np.min(page.bitspersample) >= 8


def raster_of(values: NDArray, page: Any) -> Raster:
    """Wrap a page's `values` [H, W, C], and apply its tags for nodata, inversion and alpha."""
    stated = page.tags.valueof(GDAL_NODATA)
    nodata = float(stated.replace(",", ".")) if stated else None
    if page.photometric == _PHOTOMETRIC.MINISWHITE:
        kind = values.dtype.kind
        top = 2**page.bitspersample - 1 if kind == "u" else int(kind == "f")
        top = values.dtype.type(-1 if kind == "i" else top)
        values, nodata = top - values, None if nodata is None else float(top) - nodata
    tagged = bool(page.extrasamples) and page.extrasamples[-1] != tifffile.EXTRASAMPLE.UNSPECIFIED
    return Raster(values, nodata, alpha=tagged and values.shape[2] > 1 and has_alpha_band(values))


def encode(raster: Raster) -> bytes:
    """Return a lossless TIFF that holds nothing beside the raster's own fields."""
    stream, bands = io.BytesIO(), raster.values.shape[2]
    extra = ["unspecified"] * (bands - 1 - raster.alpha) + ["unassalpha"] * raster.alpha
    colours = {STORED_COLOURS: raster.colours} if raster.colours else {}
    tags = [] if raster.nodata is None else [(GDAL_NODATA, "s", 0, f"{raster.nodata:.17g}", True)]
    tifffile.imwrite(
        stream,
        raster.values if bands > 1 else raster.values[..., 0],
        photometric="minisblack",
        planarconfig="contig" if bands > 1 else None,
        extrasamples=extra or None,
        compression="zlib",
        compressionargs={"level": 1},
        metadata={_WINDOW: raster.window} | colours,
        extratags=tags,
    )
    if raster.missing is not None:
        stream.seek(0)
        valid, kind = ~raster.missing, tifffile.FILETYPE.MASK
        tifffile.imwrite(stream, valid, append=True, photometric="mask", subfiletype=kind)
    return stream.getvalue()


def _frames(tiff: OpenTiff, data: bytes) -> Iterator[Raster]:
    pictures = pictures_in(tiff.file)
    check_size(1, 1, sum(series.size for series in pictures))
    rasters = [raster for series in pictures for raster in _rasters(tiff, series, data)]
    window = (tiff.file.shaped_metadata or [{}])[0].get(_WINDOW)
    return (replace(each, window=window and tuple(window), frames=len(rasters)) for each in rasters)


def _rasters(tiff: OpenTiff, series: Any, data: bytes) -> list[Raster]:
    page = series.keyframe
    check_size(page.imagewidth, page.imagelength, 1)
    orientation = int(page.tags.valueof(_ORIENTATION, 1))
    # A microscope's palette is a LUT for display. Channels and deep values are better without it.
    has_lut = page.photometric == _PHOTOMETRIC.PALETTE and series.kind in ("imagej", "ome")
    if holds_values(page) or (has_lut and ("C" in series.axes or page.bitspersample > 8)):
        stack = _stack(series)
        colours = colours_of(tiff.file, page, stack.shape[3])
        rasters = [raster_of(_upright(frame, orientation), page) for frame in stack]
        rasters = [replace(raster, colours=colours) for raster in rasters]
    elif has_lut:  # Pillow would miss the frames that have no page of their own in this file
        lut = (page.colormap >> 8 if page.colormap.max() > 255 else page.colormap).astype(np.uint8)
        rasters = [Raster(lut.T[_upright(frame, orientation)[..., 0]]) for frame in _stack(series)]
    else:
        rasters = _converted(series, data)
    masks = masks_of(tiff, series)
    if len(masks) != len(rasters):
        return rasters
    valid = (np.moveaxis(mask.asarray(squeeze=False), 0, -1)[0].any((2, 3)) for mask in masks)
    return [r.masked(~_upright(v, orientation)) for r, v in zip(rasters, valid, strict=True)]


def _converted(series: Any, data: bytes) -> list[Raster]:
    """Return the pages as Pillow shows them, which is upright."""
    rasters = []
    with Image.open(io.BytesIO(data), formats=["TIFF"]) as image:
        for page in series:
            image.seek(page.index)
            shown = image.convert("L" if image.mode in ("1", "L") else "RGB")
            rasters.append(Raster(np.atleast_3d(np.asarray(shown))))
    return rasters


def _stack(series: Any) -> NDArray:  # [frames, H, W, C]
    values = series.asarray(maxworkers=1)
    if series.axes == "QYX":  # an array that tifffile saved as it was
        bands_last = Raster.of_array(values).values
        if bands_last is values or len(values) <= _MAX_UNNAMED_BANDS:
            return bands_last[None]
    stack = _as_frames(values, series.axes)
    return stack if has_every_plane(series) else _without_absent_planes(stack, series)


def has_every_plane(series: Any) -> bool:
    return series.kind not in ("ome", "mmstack") or all(page is not None for page in series)


def _without_absent_planes(stack: NDArray, series: Any) -> NDArray:
    """Drop the planes that the metadata lists and no file holds, which tifffile makes black."""
    shape = [1 if axis in "YX" else n for axis, n in zip(series.axes, series.shape, strict=True)]
    held = np.repeat([page is not None for page in series], series.keyframe.samplesperpixel)
    held = _as_frames(held.reshape(shape), series.axes)[:, 0, 0]  # [frames, C]
    bands = held[held.sum(axis=1).argmax()]
    # In a shard, a part has nothing beside it, and its own channels are all that there is.
    if not bands.all() and series.parent.filehandle.is_file:
        raise ValueError(
            "an OME-TIFF that lacks some channels; put their files beside it, under their first "
            "names"
        )
    return stack[held[:, bands].all(axis=1)][..., bands]


def _as_frames(values: NDArray, axes: str) -> NDArray:
    last = [axes.index(axis) for axis in "YXCS" if axis in axes]
    height, width, *bands = (values.shape[axis] for axis in last)
    values = np.moveaxis(values, last, range(-len(last), 0))
    return values.reshape(-1, height, width, math.prod(bands))


def _upright(values: NDArray, orientation: int) -> NDArray:
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    values = values[::-1] if orientation in (3, 4, 7, 8) else values
    return values[:, ::-1] if orientation in (2, 3, 6, 7) else values
