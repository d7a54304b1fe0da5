"""Reads large images a box at a time. Of a TIFF, only the strips or tiles needed are decoded."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sslvit.data.images import formats
from sslvit.data.images.decoder import as_raster
from sslvit.data.images.files import read_file
from sslvit.data.images.formats import tiff
from sslvit.data.images.raster import Raster
from sslvit.data.images.reading import UnreadableImage, loaded, open_image
from sslvit.data.images.tiff_bands import colours_of
from sslvit.data.images.tiff_files import OpenTiff, open_tiff
from sslvit.data.images.tiff_series import masks_of, pictures_in

_MAX_SEGMENT_BYTES = 256 << 20
_PROBES = 8  # along each side


class Scene(NamedTuple):
    height: int
    width: int
    box: Callable[[slice, slice], Raster]  # of those rows and columns
    frame: int | None = None  # from 1, if its file has several


@contextmanager
def open_scenes(path: str) -> Iterator[list[Scene]]:
    """Open an image file as one scene for each of its frames."""
    head = read_file(path, 256)
    readers = (reader for reader in formats.available() if reader.recognises(head))
    if isinstance(next(readers, None), tiff.TIFF):
        with open_tiff(str(path)) as opened:
            pictures = pictures_in(opened.file)
            if all(map(_can_be_read_in_parts, pictures)):
                numbers = range(1, len(pictures) + 1) if len(pictures) > 1 else [None]
                yield [_tiff_scene(s, n, opened) for s, n in zip(pictures, numbers, strict=True)]
                return
    data = read_file(path)
    image, reader = open_image(data)
    image = loaded(image)
    if isinstance(image, Raster) and image.frames > 1:
        yield [_raster_scene(raster, i) for i, raster in enumerate(reader.frames(data), 1)]
    else:
        yield [_raster_scene(image if isinstance(image, Raster) else as_raster(image), None)]


def _raster_scene(raster: Raster, frame: int | None) -> Scene:
    def box(rows: slice, columns: slice) -> Raster:
        return replace(raster.at(rows, columns), frames=1)

    return Scene(raster.values.shape[0], raster.values.shape[1], box, frame)


def _can_be_read_in_parts(series: Any) -> bool:
    upright = series.keyframe.tags.valueof("Orientation", 1) == 1
    is_one_frame = set(series.axes) <= set("YXCS") and tiff.has_every_plane(series)
    return tiff.holds_values(series.keyframe) and upright and is_one_frame


def _tiff_scene(series: Any, frame: int | None, opened: OpenTiff) -> Scene:
    page = series.keyframe
    pages = [_Page(channel) for channel in series]
    masks = [_Page(mask) for mask in masks_of(opened, series)]

    def values(rows: slice, columns: slice) -> NDArray:
        return np.concatenate([channel.box(rows, columns) for channel in pages], axis=2)

    # Whether a last band is transparency is decided once, on pixels from all over the scene.
    lengths = page.imagelength, page.imagewidth
    ys, xs = (np.linspace(0, n - 1, _PROBES, dtype=int).tolist() for n in lengths)
    probes = [values(slice(y, y + 1), slice(x, x + 1)) for y in ys for x in xs]
    alpha = tiff.raster_of(np.concatenate(probes), page).alpha
    colours = colours_of(opened.file, page, probes[0].shape[2])

    def box(rows: slice, columns: slice) -> Raster:
        raster = replace(tiff.raster_of(values(rows, columns), page), alpha=alpha, colours=colours)
        return raster.masked(masks[0].box(rows, columns).max(axis=2) == 0) if masks else raster

    return Scene(*lengths, box, frame)


class _Page:
    """A TIFF page that caches the segments of its last box, so boxes should come row by row."""

    def __init__(self, page: Any) -> None:
        handle = page.parent.filehandle
        handle.open()  # tifffile leaves the other files of an OME-TIFF closed
        page = page.aspage()
        self.page, self.file = page, handle.fileno()
        self.planes, _, height, width, self.samples = page.shaped
        self.raw = page.is_final and not page.is_tiled
        if self.raw:  # then any row can be read by itself
            self.segment = 1, width
        elif page.is_tiled:
            self.segment = page.tilelength, page.tilewidth
        else:
            self.segment = page.rowsperstrip, width
        self.grid = -(-height // self.segment[0]), -(-width // self.segment[1])
        self.segment_bytes = self.segment[0] * self.segment[1] * self.samples * page.dtype.itemsize
        if self.segment_bytes > _MAX_SEGMENT_BYTES:
            raise UnreadableImage(
                f"compressed in pieces of over {_MAX_SEGMENT_BYTES >> 20} MB; save it as a tiled "
                "TIFF, as gdal_translate -co TILED=YES does"
            )
        self._cache: dict[int, NDArray] = {}

    def box(self, rows: slice, columns: slice) -> NDArray:  # [h, w, bands]
        height, width = self.segment
        shape = rows.stop - rows.start, columns.stop - columns.start, self.planes, self.samples
        box = np.empty(shape, self.page.dtype)
        downs = range(rows.start // height, (rows.stop - 1) // height + 1)
        acrosses = range(columns.start // width, (columns.stop - 1) // width + 1)
        places = list(itertools.product(range(self.planes), downs, acrosses))
        numbers = [(plane * self.grid[0] + y) * self.grid[1] + x for plane, y, x in places]
        self._cache = {number: self._cache[number] for number in numbers if number in self._cache}
        for (plane, down, across), number in zip(places, numbers, strict=True):
            if number not in self._cache:
                self._cache[number] = self._decode(number)
            top, left = down * height - rows.start, across * width - columns.start  # in the box
            segment = self._cache[number]
            part = segment[max(-top, 0) : shape[0] - top, max(-left, 0) : shape[1] - left]
            top, left = max(top, 0), max(left, 0)
            box[top : top + part.shape[0], left : left + part.shape[1], plane] = part
        return box.reshape(*shape[:2], -1)

    def _decode(self, number: int) -> NDArray:  # [h, w, samples]
        page = self.page
        if self.raw:
            offset = page.dataoffsets[0] + number * self.segment_bytes
            data = os.pread(self.file, self.segment_bytes, offset)
            dtype = page.dtype.newbyteorder(page.parent.byteorder)
            return np.frombuffer(data, dtype).reshape(*self.segment, self.samples)
        if not page.databytecounts[number]:  # a sparse file leaves out what holds no data
            return np.full((*self.segment, self.samples), page.nodata, page.dtype)
        data = os.pread(self.file, page.databytecounts[number], page.dataoffsets[number])
        return page.decode(data, number, jpegtables=page.jpegtables)[0][0]
