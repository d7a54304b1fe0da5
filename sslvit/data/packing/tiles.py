"""Cuts scenes and slides into tiles, and drops the empty ones."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from sslvit.data.images.raster import Raster
from sslvit.data.images.reading import UnreadableImage, unreadable_on_error
from sslvit.data.images.scenes import Scene, open_scenes
from sslvit.data.images.tiff_files import is_further_part
from sslvit.data.packing.encoding import encode
from sslvit.data.packing.listing import Entry
from sslvit.runtime.storage import Json

_MIN_DATA = 0.25  # of a tile's pixels
_GLASS_LEVEL, _GLASS_STD = 200, 4  # of 255: a slide's background is brighter, and varies less
# Enough groups for five even folds, and so few that most neighbours stay together.
_BLOCKS, _RUNS = 25, 10
_MIN_GROUPS = 4


@dataclass
class Tiler:
    side: int
    scratch: Path
    several_files: bool  # then a scene is one group, and otherwise each block of its tiles
    empty: dict[str, int] = field(default_factory=dict)  # tiles dropped, by scene
    unreadable: dict[str, str] = field(default_factory=dict)  # scene: why
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def tiles(self, entry: Entry, path: str) -> Iterator[Entry]:
        """Write a scene's tiles to the scratch folder, and list them with a label and a group."""
        if self.several_files and is_further_part(path):
            return iter(())
        if entry.group or self.several_files:
            return self._cut(entry, path, entry.group or entry.name)
        tiles = list(self._cut(entry, path, None))  # the blocks depend on which tiles are empty
        origins = (tile.origin or {} for tile in tiles)
        places = [Place(origin.get("frame", 1), origin["y"], origin["x"]) for origin in origins]
        groups = groups_of_tiles(entry.name, places, self.side)
        return (tile._replace(group=group) for tile, group in zip(tiles, groups, strict=True))

    def _cut(self, entry: Entry, path: str, group: str | None) -> Iterator[Entry]:
        try:
            for origin, tile, mask in self._boxes(entry, path):
                if is_empty(tile):
                    self.empty[entry.name] = self.empty.get(entry.name, 0) + 1
                    continue
                place = ",".join(f"{key}={origin[key]}" for key in origin if key != "scene")
                name, staged = f"{entry.name}#{place}", self._stage(tile.simplified())
                part = self._stage(mask) if mask else None
                yield Entry(name, entry.label, staged, origin, group, part)
        except UnreadableImage as error:
            self.unreadable[entry.name] = str(error)

    def _stage(self, image: Image.Image | Raster) -> str:
        suffix, data = encode(image)
        staged = self.scratch / f"tile-{next(self._numbers)}.{suffix}"
        staged.write_bytes(data)
        return str(staged)

    def _boxes(self, entry: Entry, path: str) -> Iterator[tuple[Json, Raster, Image.Image | None]]:
        with unreadable_on_error(), open_scenes(path) as scenes:
            mask = Image.open(entry.mask).copy() if entry.mask else None
            for scene in scenes:
                frame = {"frame": scene.frame} if scene.frame else {}
                spans = _spans(scene.height, self.side), _spans(scene.width, self.side)
                for rows, columns in itertools.product(*spans):
                    place = {"scene": entry.name, **frame, "y": rows.start, "x": columns.start}
                    tile = scene.box(rows, columns)
                    yield place, tile, mask and _crop_mask(mask, scene, rows, columns)


def _crop_mask(mask: Image.Image, scene: Scene, rows: slice, columns: slice) -> Image.Image:
    """Return the part of a mask under a tile. The mask may be at another scale than its scene."""
    left, right = (x * mask.width / scene.width for x in (columns.start, columns.stop))
    top, bottom = (y * mask.height / scene.height for y in (rows.start, rows.stop))
    size = columns.stop - columns.start, rows.stop - rows.start
    return mask.resize(size, Image.Resampling.NEAREST, (left, top, right, bottom))


def _spans(length: int, side: int) -> list[slice]:
    """Cut `length` into spans of `side`. The last overlaps the one before, so all are whole."""
    side = min(side, length)
    starts = (min(start, length - side) for start in range(0, length, side))
    return [slice(start, start + side) for start in starts]


def is_empty(tile: Raster) -> bool:
    """Return whether a tile is mostly nodata or transparent, of one colour, or bare glass."""
    values = tile.floats(range(tile.bands))
    known = ~tile.without_data(values)
    if known.mean() < _MIN_DATA:
        return True
    pixels = values.reshape(-1, tile.bands) if known.all() else values[known]
    if tile.values.dtype == np.uint8 and tile.bands == 3 and pixels.mean() > _GLASS_LEVEL:
        return bool(pixels.std(axis=0).max() < _GLASS_STD)
    return np.array_equal(pixels[1:], pixels[:-1], equal_nan=True)


class Place(NamedTuple):
    """Where a tile lies in its file."""

    frame: int  # from 1
    y: int  # of its first row, in pixels
    x: int


def group_of_frame(file: str, frame: int, frames: int) -> str:
    """Name the run of consecutive frames that this one is in. Frames count from 1."""
    length = max(math.ceil(frames / _RUNS), 2 if frames >= 2 * _MIN_GROUPS else 1)
    return f"{file}#frame={frame - (frame - 1) % length}"


def groups_of_tiles(file: str, places: Sequence[Place], side: int) -> list[str]:
    """Name the block of neighbours that each tile is in. Tiles that overlap share one.

    A block reaches through all frames, since those show the same things in the same place.
    """
    # A last tile that was moved back to be whole starts in the cell of the one that it overlaps.
    cells = [(place.y // side, place.x // side) for place in places]
    distinct = set(cells)

    def count(width: int) -> int:
        return len({(row // width, column // width) for row, column in distinct})

    frames = max((place.frame for place in places), default=1)
    if count(1) < min(_MIN_GROUPS, frames):
        return [group_of_frame(file, place.frame, frames) for place in places]
    width = 2 if count(2) >= _MIN_GROUPS else 1
    while count(width + 1) >= _BLOCKS:
        width += 1
    step = width * side
    return [f"{file}#y={row // width * step},x={column // width * step}" for row, column in cells]
