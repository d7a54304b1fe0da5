"""Large images, a box at a time. Of a TIFF, only the strips or tiles under the box are decoded."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tifffile
from numpy.typing import NDArray

from sslvit.data.images import formats
from sslvit.data.images.decoder import as_raster
from sslvit.data.images.files import read_file
from sslvit.data.images.formats import tiff
from sslvit.data.images.raster import Raster
from sslvit.data.images.reading import UnreadableImage, loaded, open_image
from sslvit.data.images.tiff_bands import colours_of

_MOST_SEGMENT_BYTES = 256 << 20
_PROBES = 8  # along each side


class Scene(NamedTuple):
    height: int
    width: int
    box: Callable[[slice, slice], Raster]  # of those rows and columns
    frame: int | None = None  # from 1, if its file has several


@contextmanager
def open_scenes(path: str) -> Iterator[list[Scene]]:
    """One for each frame of the file."""
    head = read_file(path, 256)
    readers = (reader for reader in formats.available() if reader.recognises(head))
    if isinstance(next(readers, None), tiff.TIFF):
        with tifffile.TiffFile(path) as file:
            pictures = tiff.pictures_in(file)
            if all(map(_can_be_read_in_parts, pictures)):
                numbers = range(1, len(pictures) + 1) if len(pictures) > 1 else [None]
                yield [_of_series(s, n, file) for s, n in zip(pictures, numbers, strict=True)]
                return
    data = read_file(path)
    image, reader = open_image(data)
    image = loaded(image)
    if isinstance(image, Raster) and image.frames > 1:
        yield [_of_raster(raster, i) for i, raster in enumerate(reader.frames(data), 1)]
    else:
        yield [_of_raster(image if isinstance(image, Raster) else as_raster(image), None)]


def _of_raster(raster: Raster, frame: int | None) -> Scene:
    def box(rows: slice, columns: slice) -> Raster:
        return replace(raster, values=raster.values[rows, columns], frames=1)

    return Scene(raster.values.shape[0], raster.values.shape[1], box, frame)


def _can_be_read_in_parts(series: Any) -> bool:
    upright = series.keyframe.tags.valueof("Orientation", 1) == 1
    return tiff.holds_values(series.keyframe) and upright and set(series.axes) <= set("YXCS")


def _of_series(series: Any, frame: int | None, file: Any) -> Scene:
    page = series.keyframe
    pages = [_Page(channel.aspage(), file.filehandle) for channel in series]

    def values(rows: slice, columns: slice) -> NDArray:
        return np.concatenate([channel.box(rows, columns) for channel in pages], axis=2)

    # Whether a last band is transparency is decided once, on pixels from all over the scene.
    lengths = page.imagelength, page.imagewidth
    places = itertools.product(
        *(np.linspace(0, n - 1, _PROBES, dtype=int).tolist() for n in lengths)
    )
    probes = [values(slice(y, y + 1), slice(x, x + 1)) for y, x in places]
    alpha = tiff.raster_of(np.concatenate(probes), page).alpha
    colours = colours_of(file, page, probes[0].shape[2])

    def box(rows: slice, columns: slice) -> Raster:
        return replace(tiff.raster_of(values(rows, columns), page), alpha=alpha, colours=colours)

    return Scene(*lengths, box, frame)


class _Page:
    """It keeps the segments that its last box needed. Boxes should come row by row."""

    def __init__(self, page: Any, handle: Any) -> None:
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
        if self.segment_bytes > _MOST_SEGMENT_BYTES:
            raise UnreadableImage(
                f"compressed in pieces of over {_MOST_SEGMENT_BYTES >> 20} MB; save it as a tiled "
                "TIFF, as gdal_translate -co TILED=YES does"
            )
        self._kept: dict[int, NDArray] = {}

    def box(self, rows: slice, columns: slice) -> NDArray:  # [h, w, bands]
        height, width = self.segment
        shape = rows.stop - rows.start, columns.stop - columns.start, self.planes, self.samples
        box = np.empty(shape, self.page.dtype)
        downs = range(rows.start // height, (rows.stop - 1) // height + 1)
        acrosses = range(columns.start // width, (columns.stop - 1) // width + 1)
        places = list(itertools.product(range(self.planes), downs, acrosses))
        numbers = [
            (plane * self.grid[0] + down) * self.grid[1] + across for plane, down, across in places
        ]
        self._kept = {number: self._kept[number] for number in numbers if number in self._kept}
        for (plane, down, across), number in zip(places, numbers, strict=True):
            if number not in self._kept:
                self._kept[number] = self._decode(number)
            top, left = down * height - rows.start, across * width - columns.start  # in the box
            part = self._kept[number][
                max(-top, 0) : shape[0] - top, max(-left, 0) : shape[1] - left
            ]
            top, left = max(top, 0), max(left, 0)
            box[top : top + part.shape[0], left : left + part.shape[1], plane] = part
        return box.reshape(*shape[:2], -1)

    def _decode(self, number: int) -> NDArray:  # [h, w, samples]
        page = self.page
        if self.raw:
            data = os.pread(
                self.file, self.segment_bytes, page.dataoffsets[0] + number * self.segment_bytes
            )
            dtype = page.dtype.newbyteorder(page.parent.byteorder)
            return np.frombuffer(data, dtype).reshape(*self.segment, self.samples)
        if not page.databytecounts[number]:  # a sparse file leaves out what holds no data
            return np.full((*self.segment, self.samples), page.nodata, page.dtype)
        data = os.pread(self.file, page.databytecounts[number], page.dataoffsets[number])
        return page.decode(data, number, jpegtables=page.jpegtables)[0][0]
