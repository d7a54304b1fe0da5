"""Fits a model's input to a dataset: its bands, one scale for their values, and its shape.

What is settled here on the training images is stored in the spec, and holds for all other images.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace

from sslvit.backbones.spec import BackboneSpec, Size
from sslvit.data.images.raster import ValueRange
from sslvit.data.images.survey import Survey
from sslvit.data.sources.source import Source
from sslvit.errors import require, some_of
from sslvit.runtime.console import say, warn

Bands = tuple[int, ...]  # from 1

_ELONGATED = 1.7  # times the model's shape. A photo of 3:2 is not, and a frame of 16:9 is.


def for_training(
    spec: BackboneSpec,
    source: Source,
    pretrained: bool,
    bands: Bands | None = None,
    channels: int | None = None,
    stretch: bool | None = None,
) -> BackboneSpec:
    """A fresh model gets a channel for each band, and so do grey or RGB weights."""
    survey = source.survey(source.value_range or spec.value_range)
    spec = _with_shape(spec, survey, source, stretch)
    if spec.band_ranges and spec.channels in (1, 3) and not survey.ranges:  # on to photos
        spec = replace(spec, band_ranges=None)
    spec, known = _with_bands(replace(spec, eight_bit=source.eight_bit), survey, source, bands)
    given, wanted = spec, len(spec.bands) if spec.bands else channels or survey.bands
    if wanted not in (1, 3) and given.channels in (1, 3) and not source.eight_bit:
        spec = replace(spec, mean=(0.5,) * wanted, std=(0.25,) * wanted, band_ranges=None)
    picked = _picked(spec, survey, source)
    spec = _with_scale(spec, survey, source, picked, known)
    if not (spec.band_ranges and survey.ranges):
        return spec

    # The channels that pretrained weights know stay normalised as they were.
    kept = min(given.channels, spec.channels) if pretrained else 0
    if pretrained and spec.channels != given.channels:
        say(
            f"The weights are widened from {given.channels} channels to {spec.channels} bands, and "
            "start from the first. If those are not red, green and blue, order them in data.bands."
        )
    mean = given.mean[:kept] + _of(survey.mean, picked, spec)[kept:]
    std = given.std[:kept] + _of(survey.std, picked, spec)[kept:]
    return replace(spec, mean=mean, std=std)


def for_scoring(spec: BackboneSpec, train: Source, bands: Bands | None = None) -> BackboneSpec:
    """A model without a scale of its own gets that of the training images."""
    return _frozen(spec, train, bands, as_a_viewer=spec.eight_bit)


def for_inference(spec: BackboneSpec, source: Source, bands: Bands | None = None) -> BackboneSpec:
    """Features must compare from one call to the next, so a scale is measured only if need be."""
    if spec.band_ranges and not spec.value_range:  # measured, so no pack's range may replace it
        source = copy.copy(source)
        source.value_range = None
    fitted = _frozen(spec, source, bands, as_a_viewer=True)
    if (
        fitted.band_ranges
        and not fitted.value_range
        and not {*fitted.band_ranges} <= {*(spec.band_ranges or ())}
    ):
        warn(
            f"This model has no scale for such images, so that of {source.name} is used. Its "
            "outputs do not compare with those for another dataset, unless you pack both with the "
            "same --value-range."
        )
    return fitted


def bands_of_teacher(
    spec: BackboneSpec, source: Source, bands: Sequence[int] | None
) -> Bands | None:
    """The bands that it reads beside a student of those: its own, or else the student's first."""
    if spec.bands:
        return None
    if spec.channels not in (1, 3):
        takes_all = source.survey(source.value_range or spec.value_range).bands == spec.channels
        return tuple(bands) if bands and len(bands) == spec.channels and not takes_all else None
    chosen = tuple(bands or source.bands or ())
    return chosen[: spec.channels if len(chosen) >= spec.channels else 1] or None


def is_elongated(source: Source, size: Size) -> bool:
    """Whether training stretches those images to that size."""
    return source.survey(source.value_range).mismatch(*size) >= _ELONGATED


def _frozen(
    spec: BackboneSpec, source: Source, bands: Bands | None, as_a_viewer: bool
) -> BackboneSpec:
    survey = source.survey(source.value_range or spec.value_range)
    mismatch = survey.mismatch(*spec.image_size)
    if mismatch >= _ELONGATED and spec.crop_mode == "center":
        warn(
            f"This model's centre crop sees about {spec.crop_pct**2 / mismatch:.0%} of each image "
            f"in {source.name}. A model that sslvit trains on such images sees all of them."
        )
    spec, known = _with_bands(spec, survey, source, bands)
    picked = _picked(spec, survey, source)
    stated = source.value_range or spec.value_range
    fits = survey.fits_usual_range if spec.eight_bit else survey.within_usual_range
    if as_a_viewer and not known and (stated or fits):
        return replace(spec, value_range=stated)
    return _with_scale(spec, survey, source, picked, known)


def _with_shape(
    spec: BackboneSpec, survey: Survey, source: Source, stretch: bool | None
) -> BackboneSpec:
    if stretch is None and (stretch := survey.mismatch(*spec.image_size) >= _ELONGATED):
        say(
            f"The images in {source.name} have another shape than the model's input, so they are "
            "stretched to it and seen whole. For their own shape, set backbone.image_size=[H,W]."
        )
    if stretch:
        return replace(spec.seen_whole(), stretch=True)
    return replace(spec, stretch=False)


def _with_bands(
    spec: BackboneSpec, survey: Survey, source: Source, asked: Bands | None
) -> tuple[BackboneSpec, dict[int, ValueRange]]:
    """Also the black and white that the model has for any band, by its number."""
    if survey.kinds:
        warn(f"{source.name} mixes {' and '.join(survey.kinds)}, which one scale may not suit.")
    if survey.frames > 1:
        warn(
            f"Files in {source.name} have up to {survey.frames:,} frames, of which only the first "
            "is read. sslvit pack makes each frame a sample."
        )
    own = spec.bands
    if own and max(own) > survey.bands and survey.bands in (1, spec.channels):
        say(f"{source.name} has {survey.bands} bands, taken for the model's {_words(own)}.")
        own = None
    bands = asked or own or source.bands
    survey.check_bands(bands, source.name)
    numbers = own or range(1, spec.channels + 1)
    known = dict(zip(numbers, spec.band_ranges or (), strict=False))
    return replace(spec, bands=bands, band_ranges=spec.band_ranges if bands == own else None), known


def _picked(spec: BackboneSpec, survey: Survey, source: Source) -> Bands:
    """The bands that the decoder will take, which must fit the model."""
    count = len(spec.bands) if spec.bands else survey.bands
    converts = count == 1 or (count, spec.channels, spec.bands) == (3, 1, None)
    takes_the_first = count > spec.channels and not spec.bands
    require(
        count == spec.channels or (converts and spec.channels in (1, 3)) or takes_the_first,
        f"The model takes {spec.channels} channels, and {source.name} gives it {count} bands. "
        f"Choose {spec.channels} with --bands or data.bands; one may come twice.",
    )
    if spec.bands or not takes_the_first or converts:
        return spec.bands or tuple(range(1, count + 1))
    first = tuple(range(1, spec.channels + 1))
    warn(
        f"{source.name} has {count} bands, and the model takes {spec.channels}: {_words(first)}. "
        "Choose others with --bands or data.bands."
    )
    return first


def _with_scale(
    spec: BackboneSpec, survey: Survey, source: Source, picked: Bands, known: dict[int, ValueRange]
) -> BackboneSpec:
    if spec.band_ranges and not source.value_range:
        return spec
    spec = replace(spec, value_range=source.value_range or spec.value_range)
    if not survey.ranges or (source.eight_bit and not known):
        return spec
    known = {} if source.value_range else known
    ranges = [known.get(band, survey.ranges[band - 1]) for band in picked]
    if len(ranges) > spec.channels:  # colour to grey
        ranges = [(min(black for black, _ in ranges), max(white for _, white in ranges))]
    if not spec.value_range and known.keys() < {*known, *picked}:
        say(f"Black and white by band, measured on {source.name}: {_in_words(ranges)}.")
    return replace(spec, band_ranges=tuple(ranges * (spec.channels // len(ranges))))


def _of(by_band: tuple[float, ...], picked: Bands, spec: BackboneSpec) -> tuple[float, ...]:
    values = [by_band[band - 1] for band in picked]
    if len(values) == spec.channels:
        return tuple(values)
    return (sum(values) / len(values),) * spec.channels


def _words(bands: Bands) -> str:
    return ",".join(map(str, bands))


def _in_words(ranges: list[ValueRange]) -> str:
    return some_of([f"{black:g} to {white:g}" for black, white in ranges], 16)
