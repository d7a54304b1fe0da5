"""Measures a sample of a dataset's images: their bands, their shape, and one scale for all."""

import statistics
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sslvit.data.images import reading
from sslvit.data.images.decoder import MAX_RANGES, Decoder
from sslvit.data.images.raster import Raster, ValueRange, fits_usual_range
from sslvit.errors import require
from sslvit.runtime.storage import Json

MAX_SURVEY_IMAGES = 512
_ENOUGH_PHOTOS = 32  # if these are all 8-bit photos, no more are read
_MAX_DECODED = 2 << 30  # decoded values, after which no more images are read
_FRAMES = 8  # of a stack
_VALUES_KEPT = 1 << 14  # of each image
_PERCENTILES = 0.1, 99.9  # of black and white, which a few hot pixels do not move
_STANDARD_WHITES = 1, 255, 4095, 65535  # far apart, so that a dark image passes for no other
_FILLED = 0.75  # of such a range
_MIN_STD = 0.05  # of the range, or a band that is nearly constant would drown the others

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
    def from_json(cls, stored: Json) -> "Survey":
        result = cls(**{key.name: stored[key.name] for key in fields(cls) if key.name in stored})
        ranges = result.ranges and tuple(map(tuple, result.ranges))
        mean, std, kinds = tuple(result.mean), tuple(result.std), tuple(result.kinds)
        return replace(result, ranges=ranges, mean=mean, std=std, kinds=kinds)

    def check_bands(self, bands: Sequence[int] | None, name: str) -> None:
        require(
            bands is None or (bands and min(bands) >= 1 and max(bands) <= self.bands),
            f"The images in {name} have bands 1 to {self.bands}, so "
            f"{','.join(map(str, bands or ()))} cannot be chosen. Bands count from 1.",
        )

    def mismatch(self, height: int, width: int) -> float:
        """Return the factor by which the typical image is wider or taller than that shape."""
        ratio = self.aspect * height / width
        return self.elongation if height == width else max(ratio, 1 / ratio)


def survey(files: Iterable[bytes], value_range: ValueRange | None) -> Survey:
    """Measure some images. It may stop early, so any prefix of `files` must span the dataset."""
    return _survey(_readable(files), value_range)


def survey_of_image(image: Image.Image | Raster, value_range: ValueRange | None) -> Survey:
    return _survey([([image], 1)], value_range)


def sample_rasters(files: Iterable[bytes]) -> list[Raster]:
    """Return sampled pixels [1, N, C] of each file that is no photo, until enough are decoded."""
    rasters, decoded = [], 0
    for (image, *_), frames in _readable(files):
        if isinstance(image, Raster):
            rasters.append(_subsample(image))
            decoded += image.values.size * frames
        if decoded > _MAX_DECODED // 8:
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
        with suppress(reading.UnreadableImage):
            yield _sample_frames(data)


def _survey(files: Iterable[_Frames], value_range: ValueRange | None) -> Survey:
    sizes, bands, rasters, kinds = [], [], list[Raster](), set()
    photos, decoded, frames = 0, 0, 1
    for images, count in files:
        frames = max(frames, count)
        sizes.append(images[0].size)
        deep = [image for image in images if isinstance(image, Raster)]
        bands.append(deep[0].bands if deep else 1 if images[0].mode in ("1", "L", "LA") else 3)  # type: ignore[union-attr]
        photos += not deep
        rasters += map(_subsample, deep)
        decoded += sum(raster.values.size for raster in deep) * count // len(images)
        kinds.add(_kind(deep[0]) if deep else "photos")
        if photos == len(sizes) >= _ENOUGH_PHOTOS or decoded > _MAX_DECODED:
            break
    if not sizes:
        return Survey()

    usual = statistics.mode(bands)
    count = max(set(bands) & {1, 3}) if usual in (1, 3) else usual  # grey is colour too
    aspects = np.array([width / height for width, height in sizes])
    spans = [span for span in map(_span, rasters) if span]
    result = Survey(
        bands=count,
        aspect=float(np.median(aspects)),
        elongation=float(np.median(np.maximum(aspects, 1 / aspects))),
        frames=frames,
        fits_usual_range=all(fits_usual_range(*extremes) for extremes in spans),
    )
    rasters = [r for r in rasters if r.bands >= count or (r.bands, count) == (1, 3)]
    # Among photos, a deeper file must look as they do.
    among_photos = 2 * photos >= len(sizes) and count in (1, 3) and result.fits_usual_range
    wider = any(raster.bands > max(count, 3) for raster in rasters)
    if (among_photos and not value_range) or not rasters:
        return replace(result, kinds=tuple(sorted(kinds)) if wider else ())
    if count in (1, 3) and not wider:
        kinds -= {"photos"}  # they bring their own scale
    result = replace(result, kinds=tuple(sorted(kinds)) if len(kinds) > 1 else ())
    return _with_scale(result, rasters, value_range)


def _sample_frames(data: bytes) -> _Frames:
    """Return a few evenly spaced frames and the file's frame count. Photos stay undecoded."""
    image, reader = reading.open_image(data)
    if isinstance(image, Image.Image):
        return [reading.loaded(image) if reading.is_past_8_bits(image) else image], 1
    if image.frames == 1:
        return [image], 1
    with reading.unreadable_on_error():
        every = list(reader.frames(data))
    places = np.unique(np.linspace(0, len(every) - 1, _FRAMES).round().astype(int))
    return [replace(every[place], frames=1).simplified() for place in places], len(every)


def _kind(raster: Raster) -> str:
    if raster.own_range and raster.bands in (1, 3):
        return "photos"
    numbers = "floats" if raster.values.dtype.kind == "f" else "integers"
    return numbers if raster.bands in (1, 3) else f"{raster.bands} bands of {numbers}"


def _subsample(raster: Raster) -> Raster:
    """Return one row: sampled pixels, then those with each band's least and greatest value."""
    width, height = raster.size
    pixels = width * height
    count = max(_VALUES_KEPT // raster.bands, 64)
    sampled = np.arange(pixels)
    if pixels > count:
        sampled = np.random.default_rng(pixels).integers(pixels, size=count)
    ends = []
    for band in range(raster.bands):
        values = raster.floats([band]).ravel()
        if not np.isnan(values).all():
            ends += [int(np.nanargmin(values)), int(np.nanargmax(values))]
    row = np.concatenate([sampled, np.resize(ends or [0], 2 * raster.bands)])
    return raster.at(*np.divmod(row[None], width))


def _span(raster: Raster) -> tuple[float, float, float] | None:
    """Return the least and greatest value and the usual white, or None if no scale is needed."""
    values = raster.floats(range(raster.bands))
    if raster.own_range or np.isnan(values).all():
        return None
    return float(np.nanmin(values)), float(np.nanmax(values)), raster.usual_white


def _with_scale(result: Survey, rasters: list[Raster], value_range: ValueRange | None) -> Survey:
    # Files with windows need no scale, but one is measured for any that come without.
    unscaled = [r for r in rasters if not r.own_range] or [r for r in rasters if r.window]
    if value_range or not unscaled:
        ranges = (value_range or rasters[0].own_range or (0, 255),) * result.bands
    else:
        ranges = tuple(_band_range(unscaled, band) for band in range(result.bands))
        ranges = (standard,) * result.bands if (standard := standard_range(ranges)) else ranges
    # With NaN for a mean, missing pixels stay missing.
    decoder = Decoder(result.bands, value_range, band_ranges=ranges, mean=(np.nan,))
    levels = np.concatenate([decoder.levels(raster)[0, : -2 * raster.bands] for raster in rasters])
    with warnings.catch_warnings(action="ignore"):  # of a band without any data
        mean = np.nan_to_num(np.nanmean(levels, axis=0, dtype=float) / 255)
        std = np.fmax(np.nanstd(levels, axis=0, dtype=float) / 255, 1e-6)
    if not value_range:
        std = std.clip(_MIN_STD)
    return replace(result, ranges=ranges, mean=tuple(mean.tolist()), std=tuple(std.tolist()))


def _band_range(rasters: list[Raster], band: int) -> ValueRange:
    """Return black and white for one band (from 0) of subsampled rasters."""
    rows = [raster.floats([min(band, raster.bands - 1)])[0, :, 0] for raster in rasters]
    drawn = _non_nan([row[: -2 * raster.bands] for row, raster in zip(rows, rasters, strict=True)])
    every = _non_nan(rows)
    if not len(every):
        return 0.0, 1.0
    black, white = np.percentile(drawn, _PERCENTILES, method="nearest") if len(drawn) else (0, 0)
    if black == white:
        black, white = every.min(), every.max()
    # A sparse signal may lie far outside the percentiles, and must not be clipped.
    white = max(white, black + max(every.max() - black, black - every.min()) / (MAX_RANGES - 1))
    return float(black), float(white if white > black else black + max(abs(black) / 1000, 1))


def _non_nan(rows: list[NDArray]) -> NDArray:
    joined = np.concatenate(rows)
    return joined[~np.isnan(joined)]
