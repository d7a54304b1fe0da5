"""The masks that `predict` writes: PNGs, and TIFFs for georeferenced images and large scenes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from PIL import Image

from sslvit.data.images.files import is_image_name, read_file
from sslvit.data.images.formats import tiff
from sslvit.data.images.raster import Raster
from sslvit.data.images.reading import open_image
from sslvit.data.images.tiff_files import open_tiff
from sslvit.data.sources.large_scenes import open_large
from sslvit.data.sources.source import Source
from sslvit.evaluation.pictures import are_colours, colours
from sslvit.evaluation.predicted_masks import PackedMask, PredictedMasks
from sslvit.runtime import storage
from sslvit.runtime.console import warn

_TILE = 256
# The pixel's size, tie points and a matrix; then the reference system's keys; then an RPC model.
_GEO_TAGS = 33550, 33922, 34264, 34735, 34736, 34737, 50844


class Legend(NamedTuple):
    """How classes are stored: with the values or the colours that their masks had."""

    values: np.ndarray  # [classes], or [classes, 3] for colours
    palette: np.ndarray | None  # [256, 3], to look at: the values alone are nearly black

    @classmethod
    def of(cls, classes: Sequence[str]) -> "Legend":
        if are_colours(classes):
            return cls(colours(classes), None)
        numbers = list(
            map(int, classes) if all(map(str.isdecimal, classes)) else range(len(classes))
        )
        if max(numbers) > 255:
            return cls(np.array(numbers, np.uint16), None)
        palette = np.zeros((256, 3), np.uint8)
        palette[numbers] = colours(classes)
        return cls(np.array(numbers, np.uint8), palette)

    @property
    def nodata(self) -> int:
        """The largest value that no class has in any band."""
        return int(np.setdiff1d(np.arange(np.iinfo(self.values.dtype).max + 1), self.values).max())


def write(out: Path, masks: PredictedMasks) -> int:
    """Write a file for each readable image into a new folder, and return how many."""
    legend, source, taken = Legend.of(masks.model.spec.classes), masks.source, set[str]()
    with storage.new_folder(out) as folder:
        for sample, key in enumerate(source.unique_keys()):
            if mask := masks.get(sample):
                stem = folder / new_stem(key, taken)
                stem.parent.mkdir(parents=True, exist_ok=True)
                _write_one(stem, mask, legend, source, sample)
    return len(taken)


def new_stem(key: str, taken: set[str]) -> str:
    """Return a new name that stays inside the folder, whatever a tar calls the image."""
    stem = key.rpartition(".")[0] if is_image_name(key) else key
    name = stem = "/".join(part for part in stem.split("/") if part.strip(".")) or "mask"
    number = len(taken)
    while name.casefold() in taken:
        name, number = f"{stem}-{number}", number + 1
    taken.add(name.casefold())
    return name


def _write_one(stem: Path, mask: PackedMask, legend: Legend, source: Source, sample: int) -> None:
    file = source.path(sample) or source.read(sample)
    tags, width = _georeference(file, stem.name), mask.shape[1]
    with open_large(source, sample) as scene:
        if not (tags or scene):
            picture = Image.fromarray(legend.values[mask.whole()])
            if legend.palette is not None:
                picture.putpalette(legend.palette.tobytes())
            picture.save(f"{stem}.png")
            return
        image = None if scene else open_image(source.read(sample))[0]

        def tiles() -> Iterator[np.ndarray]:
            for number, strip in enumerate(mask.strips(_TILE)):
                box = slice(number * _TILE, number * _TILE + len(strip)), slice(0, width)
                values = legend.values[strip]
                if scene or isinstance(image, Raster):
                    part = scene.box(*box) if scene else image.at(*box)  # type: ignore[union-attr]
                    values[part.without_data()] = legend.nodata
                yield from (values[:, left : left + _TILE] for left in range(0, width, _TILE))

        _write_tiff(Path(f"{stem}.tif"), tiles(), mask.shape, legend, tags)


def _write_tiff(
    path: Path, tiles: Iterator[np.ndarray], shape: tuple[int, int], legend: Legend, tags: list[Any]
) -> None:
    look: Any = {"photometric": "rgb" if legend.values.ndim > 1 else "minisblack"}
    if legend.palette is not None:
        look = {"photometric": "palette", "colormap": 257 * legend.palette.T.astype(np.uint16)}
    tifffile.imwrite(
        path,
        tiles,
        shape=(*shape, *legend.values.shape[1:]),
        dtype=legend.values.dtype,
        tile=(_TILE, _TILE),
        compression="zlib",
        metadata=None,
        maxworkers=1,  # more would first gather hundreds of megabytes of tiles
        extratags=[*tags, (tiff.GDAL_NODATA, "s", 0, str(legend.nodata), True)],
        **look,
    )


def _georeference(file: str | bytes, name: str) -> list[Any]:
    """Return the tags that place a GeoTIFF on the map, as tifffile writes them."""
    if not tiff.TIFF().recognises(read_file(file, 4) if isinstance(file, str) else file):
        return []
    with suppress(tifffile.TiffFileError), open_tiff(file) as opened:
        tags = opened.file.pages.first.tags
        found = [tags[code] for code in _GEO_TAGS if code in tags]
        if tags.valueof("Orientation", 1) == 1:
            return [(tag.code, tag.dtype, tag.count, _storable(tag.value), True) for tag in found]
        if found:
            warn(f"{name} is stored turned, so its upright mask goes without coordinates.")
    return []


def _storable(value: Any) -> Any:
    return value.encode() if isinstance(value, str) else value  # tifffile refuses text past ASCII
