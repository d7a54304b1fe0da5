"""Cuts scenes and slides into tiles, and drops the empty ones."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sslvit.data.images.raster import Raster
from sslvit.data.images.reading import UnreadableImage, unreadable_on_error
from sslvit.data.packing.encoding import encode
from sslvit.data.packing.listing import Entry
from sslvit.data.packing.neighbours import Place, groups_of_tiles
from sslvit.data.packing.scenes import Scene, open_scenes

_LEAST_DATA = 0.25  # of a tile's pixels
_GLASS_LEVEL, _GLASS_STD = 200, 4  # of 255: a slide's background is brighter, and varies less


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
                place = ",".join(
                    f"{key}={value}" for key, value in origin.items() if key != "scene"
                )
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

    def _boxes(
        self, entry: Entry, path: str
    ) -> Iterator[tuple[dict[str, Any], Raster, Image.Image | None]]:
        with unreadable_on_error(), open_scenes(path) as scenes:
            mask = Image.open(entry.mask).copy() if entry.mask else None
            for scene in scenes:
                frame = {"frame": scene.frame} if scene.frame else {}
                for rows, columns in self._grid(scene):
                    place = {"scene": entry.name, **frame, "y": rows.start, "x": columns.start}
                    yield (
                        place,
                        scene.box(rows, columns),
                        mask and _part(mask, scene, rows, columns),
                    )

    def _grid(self, scene: Scene) -> Iterator[tuple[slice, slice]]:
        return itertools.product(_spans(scene.height, self.side), _spans(scene.width, self.side))


def _part(mask: Image.Image, scene: Scene, rows: slice, columns: slice) -> Image.Image:
    """The mask may be at another scale than its scene."""
    left, right = (x * mask.width / scene.width for x in (columns.start, columns.stop))
    top, bottom = (y * mask.height / scene.height for y in (rows.start, rows.stop))
    size = columns.stop - columns.start, rows.stop - rows.start
    return mask.resize(size, Image.Resampling.NEAREST, (left, top, right, bottom))


def _spans(length: int, side: int) -> list[slice]:
    """The last one overlaps the one before, so that all are whole and nothing is left over."""
    side = min(side, length)
    return [
        slice(min(start, length - side), min(start + side, length))
        for start in range(0, length, side)
    ]


def is_empty(tile: Raster) -> bool:
    """Mostly nodata or transparent; or of one colour; or a slide's bare glass."""
    values = tile.floats(range(tile.bands))
    known = ~np.isnan(values).all(axis=2)
    if tile.alpha:
        known &= tile.values[..., -1] > 0
    if known.mean() < _LEAST_DATA:
        return True
    pixels = values.reshape(-1, tile.bands) if known.all() else values[known]
    if tile.values.dtype == np.uint8 and tile.bands == 3 and pixels.mean() > _GLASS_LEVEL:
        return bool(pixels.std(axis=0).max() < _GLASS_STD)
    return np.array_equal(pixels[1:], pixels[:-1], equal_nan=True)
