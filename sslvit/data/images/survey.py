"""What a dataset's images are like, going by some of them: bands, shape, and one scale for all."""

import statistics
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sslvit.data.images.decoder import FURTHEST, Decoder
from sslvit.data.images.raster import Raster, ValueRange, fits_usual_range
from sslvit.data.images.reading import (
    UnreadableImage,
    is_deep,
    loaded,
    open_image,
    unreadable_on_error,
)
from sslvit.errors import require

MOST_IMAGES = 512
_PHOTOS_THAT_SETTLE_IT = 32  # if these are all 8-bit photos, no more are read
_MOST_VALUES = 2 << 30  # decoded, after which large images have said enough
_FRAMES = 8  # of a stack
_VALUES_KEPT = 1 << 14  # of each image
_BLACK_AND_WHITE = 0.1, 99.9  # percentiles, which a few hot pixels do not move
_STANDARD_WHITES = 1, 255, 4095, 65535  # far apart, so that a dark image passes for no other
_FILLED = 0.75  # of such a range
_LEAST_STD = 0.05  # of the range, or a band that is nearly constant would drown the others

_Frames = tuple[list[Image.Image | Raster], int]  # some of a file's, and how many it has


@dataclass(frozen=True)
class Survey:
    bands: int = 3  # of most images
    aspect: float = 1.0  # the median of width over height
    elongation: float = 1.0  # the median of the longer side over the shorter
    frames: int = 1  # the most in one file
    fits_usual_range: bool = True  # about 0 to 65,535 for integers, and 0 to 1 for floats
    kinds: tuple[str, ...] = ()  # of images that one scale may not suit, if there are several
    # By band, without nodata. None for photos, which need no scale.
    ranges: tuple[ValueRange, ...] | None = None
    mean: tuple[float, ...] = ()  # with black as 0 and white as 1
    std: tuple[float, ...] = ()

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Survey":
        found = cls(**{key.name: stored[key.name] for key in fields(cls) if key.name in stored})
        ranges = found.ranges and tuple(map(tuple, found.ranges))
        return replace(
            found,
            ranges=ranges,
            mean=tuple(found.mean),
            std=tuple(found.std),
            kinds=tuple(found.kinds),
        )

    def check_bands(self, bands: Sequence[int] | None, name: str) -> None:
        require(
            bands is None or (bands and min(bands) >= 1 and max(bands) <= self.bands),
            f"The images in {name} have bands 1 to {self.bands}, so "
            f"{','.join(map(str, bands or ()))} cannot be chosen. Bands count from 1.",
        )

    def mismatch(self, height: int, width: int) -> float:
        """By what factor the usual image is wider or taller than that shape."""
        ratio = self.aspect * height / width
        return self.elongation if height == width else max(ratio, 1 / ratio)


def survey(files: Iterable[bytes], value_range: ValueRange | None) -> Survey:
    """Any first part of `files` must be spread over the dataset."""
    return _survey(_readable(files), value_range)


def survey_of_image(image: Image.Image | Raster, value_range: ValueRange | None) -> Survey:
    return _survey([([image], 1)], value_range)


def some_rasters(files: Iterable[bytes]) -> list[Raster]:
    """Return some pixels [1, N, C] of each file that is no photo, until enough are decoded."""
    rasters, decoded = [], 0
    for (image, *_), frames in _readable(files):
        if isinstance(image, Raster):
            rasters.append(_thinned(image))
            decoded += image.values.size * frames
        if decoded > _MOST_VALUES // 8:
            break
    return rasters


def standard_range(ranges: Collection[ValueRange]) -> ValueRange | None:
    """Return 0 to 1, or the range of 8, 12 or 16 bits, if each range fills most of it."""
    for top in _STANDARD_WHITES:
        if all(0 <= black <= white - _FILLED * top and white <= top for black, white in ranges):
            return 0.0, float(top)
    return None


def _readable(files: Iterable[bytes]) -> Iterator[_Frames]:
    for data in files:
        with suppress(UnreadableImage):
            yield _some_frames(data)


def _survey(files: Iterable[_Frames], value_range: ValueRange | None) -> Survey:
    sizes, bands, rasters, kinds = [], [], list[Raster](), set()
    photos, decoded, frames = 0, 0, 1
    for images, count in files:
        frames = max(frames, count)
        sizes.append(images[0].size)
        deep = [image for image in images if isinstance(image, Raster)]
        bands.append(deep[0].bands if deep else 1 if images[0].mode in ("1", "L", "LA") else 3)  # type: ignore[union-attr]
        photos += not deep
        rasters += map(_thinned, deep)
        decoded += sum(raster.values.size for raster in deep) * count // len(images)
        kinds.add(_kind(deep[0]) if deep else "photos")
        if photos == len(sizes) >= _PHOTOS_THAT_SETTLE_IT or decoded > _MOST_VALUES:
            break
    if not sizes:
        return Survey()

    usual = statistics.mode(bands)
    count = max(set(bands) & {1, 3}) if usual in (1, 3) else usual  # grey is colour too
    aspects = np.array([width / height for width, height in sizes])
    spans = [span for span in map(_span, rasters) if span]
    found = Survey(
        bands=count,
        aspect=float(np.median(aspects)),
        elongation=float(np.median(np.maximum(aspects, 1 / aspects))),
        frames=frames,
        fits_usual_range=all(fits_usual_range(*extremes) for extremes in spans),
    )
    rasters = [
        raster for raster in rasters if raster.bands >= count or (raster.bands, count) == (1, 3)
    ]
    # Among photos, a deeper file must look as they do.
    among_photos = 2 * photos >= len(sizes) and count in (1, 3) and found.fits_usual_range
    wider = any(raster.bands > max(count, 3) for raster in rasters)
    if (among_photos and not value_range) or not rasters:
        return replace(found, kinds=tuple(sorted(kinds)) if wider else ())
    if count in (1, 3) and not wider:
        kinds -= {"photos"}  # they bring their own scale
    found = replace(found, kinds=tuple(sorted(kinds)) if len(kinds) > 1 else ())
    return _with_scale(found, rasters, value_range)


def _some_frames(data: bytes) -> _Frames:
    """A photo is not decoded."""
    image, reader = open_image(data)
    if isinstance(image, Image.Image):
        return [loaded(image) if is_deep(image) else image], 1
    if image.frames == 1:
        return [image], 1
    with unreadable_on_error():
        every = list(reader.frames(data))
    places = np.unique(np.linspace(0, len(every) - 1, _FRAMES).round().astype(int))
    return [replace(every[place], frames=1).simplified() for place in places], len(every)


def _kind(raster: Raster) -> str:
    if raster.own_range and raster.bands in (1, 3):
        return "photos"
    numbers = "floats" if raster.values.dtype.kind == "f" else "integers"
    return numbers if raster.bands in (1, 3) else f"{raster.bands} bands of {numbers}"


def _thinned(raster: Raster) -> Raster:
    """Some of its pixels in one row, and then those with each band's least and greatest value."""
    pixels = raster.values.reshape(-1, raster.values.shape[2])
    count = max(_VALUES_KEPT // raster.bands, 64)
    some = np.arange(len(pixels))
    if len(pixels) > count:
        some = np.random.default_rng(len(pixels)).integers(len(pixels), size=count)
    ends = []
    for band in range(raster.bands):
        values = raster.floats([band]).ravel()
        if not np.isnan(values).all():
            ends += [int(np.nanargmin(values)), int(np.nanargmax(values))]
    row = pixels[[*some, *np.resize(ends or [0], 2 * raster.bands)]]
    return replace(raster, values=row[None])


def _span(raster: Raster) -> tuple[float, float, float] | None:
    """Its least and greatest value, and its usual white."""
    values = raster.floats(range(raster.bands))
    if raster.own_range or np.isnan(values).all():
        return None
    return float(np.nanmin(values)), float(np.nanmax(values)), raster.usual_white


def _with_scale(found: Survey, rasters: list[Raster], value_range: ValueRange | None) -> Survey:
    # Files with windows need no scale, but one is measured for any that come without.
    unscaled = [r for r in rasters if not r.own_range] or [r for r in rasters if r.window]
    if value_range or not unscaled:
        ranges = (value_range or rasters[0].own_range or (0, 255),) * found.bands
    else:
        ranges = tuple(_range_of(unscaled, band) for band in range(found.bands))
        ranges = (standard,) * found.bands if (standard := standard_range(ranges)) else ranges
    # With NaN for a mean, missing pixels stay missing.
    decoder = Decoder(found.bands, value_range, band_ranges=ranges, mean=(np.nan,))
    levels = np.concatenate([decoder.levels(raster)[0, : -2 * raster.bands] for raster in rasters])
    with warnings.catch_warnings(action="ignore"):  # of a band without any data
        mean = np.nan_to_num(np.nanmean(levels, axis=0, dtype=float) / 255)
        std = np.fmax(np.nanstd(levels, axis=0, dtype=float) / 255, 1e-6)
    if not value_range:
        std = std.clip(_LEAST_STD)
    return replace(found, ranges=ranges, mean=tuple(mean.tolist()), std=tuple(std.tolist()))


def _range_of(rasters: list[Raster], band: int) -> ValueRange:
    rows = [raster.floats([min(band, raster.bands - 1)])[0, :, 0] for raster in rasters]
    drawn = _known([row[: -2 * raster.bands] for row, raster in zip(rows, rasters, strict=True)])
    every = _known(rows)
    if not len(every):
        return 0.0, 1.0
    black, white = (
        np.percentile(drawn, _BLACK_AND_WHITE, method="nearest") if len(drawn) else (0, 0)
    )
    if black == white:
        black, white = every.min(), every.max()
    # A sparse signal may lie far outside the percentiles, and must not be clipped.
    white = max(white, black + max(every.max() - black, black - every.min()) / (FURTHEST - 1))
    return float(black), float(white if white > black else black + max(abs(black) / 1000, 1))


def _known(rows: list[NDArray]) -> NDArray:
    joined = np.concatenate(rows)
    return joined[~np.isnan(joined)]
