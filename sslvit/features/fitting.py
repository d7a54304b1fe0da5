"""Fits a model's input to a dataset: its bands, one scale for their values, and its shape.

Every command reads images by one rule, `_fitted`, so a model and a dataset always give the same
pixels. What is fitted to the training images is stored in the spec, and holds for all others.
"""

import shlex
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from sslvit.backbones.spec import BackboneSpec, Size
from sslvit.data.images import colours
from sslvit.data.images.files import extension
from sslvit.data.images.raster import Raster, ValueRange
from sslvit.data.images.survey import Survey, standard_range
from sslvit.data.images.survey import survey as survey_of_files
from sslvit.data.images.tiff_files import parts_of
from sslvit.data.sources.folder import ImageFiles
from sslvit.data.sources.profile import Profile
from sslvit.data.sources.source import Source
from sslvit.errors import require, some_of
from sslvit.features import bands as choosing
from sslvit.features.bands import Bands, in_words
from sslvit.runtime.console import say, warn

_ELONGATED = 1.7  # times the model's shape. A photo of 3:2 is not, and a frame of 16:9 is.
_LEAST_TO_MEASURE = 8  # files that were named one by one
_FAR_OFF = 4  # ranges from black. With 16 bits on a scale of 12, the usual value is about 6.
_OTHER_UNITS = 100  # times as large
_STACKS_STOP_FROM = 3  # the version of the listing. A run that began earlier goes on as it did.
_TIFFS_READ = 16
_STATE_A_RANGE = "Give their black and white with sslvit pack --value-range"


def for_training(
    spec: BackboneSpec,
    source: Source,
    pretrained: bool,
    bands: Bands | None = None,
    channels: int | None = None,
    stretch: bool | None = None,
) -> BackboneSpec:
    """Fit a model that will train. Fresh, grey and RGB ones get a channel for each band."""
    images = _checked_profile(source, source.value_range or spec.value_range)
    survey = images.survey
    spec = replace(_with_shape(spec, survey, source, stretch), eight_bit=source.eight_bit)
    if spec.band_ranges and spec.channels in (1, 3) and not survey.ranges:  # on to photos
        spec = replace(spec, band_ranges=None)
    if bands or source.bands or choosing.has_own_bands(spec) or channels == survey.bands:
        channels = None  # the bands decide
    if source.eight_bit or channels in (1, 3):  # then it is not widened
        chosen = choosing.for_frozen(spec, images, bands)
    else:
        chosen = None if channels else choosing.for_training(spec, images, bands, pretrained)
    wanted = len(chosen) if chosen else channels or survey.bands
    widens = wanted not in (1, 3) and spec.channels in (1, 3) and not source.eight_bit
    fitted = _with_scale(spec, images, chosen, wanted if widens else spec.channels)
    _check_and_report(spec, fitted, images, bands)
    if not (fitted.band_ranges and survey.ranges):
        return fitted

    # The channels that pretrained weights know stay normalised as they were.
    kept = min(spec.channels, fitted.channels) if pretrained else 0
    read = choosing.read_by(fitted, images)
    if pretrained and widens:
        say(
            f"The weights are widened from {spec.channels} channels to {wanted} bands. Their "
            f"filters start on {in_words(read[:kept])}."
        )
    mean = spec.mean[:kept] + _by_channel(survey.mean, read, fitted)[kept:]
    std = spec.std[:kept] + _by_channel(survey.std, read, fitted)[kept:]
    return replace(fitted, mean=mean, std=std)


def for_scoring(spec: BackboneSpec, train: Source, bands: Bands | None = None) -> BackboneSpec:
    """Fit a frozen model to the images that a k-NN, a probe or a student learns from."""
    fitted, images = _fit_frozen(spec, train, bands)
    _check_and_report(spec, fitted, images, bands)
    return fitted


def for_embedding(spec: BackboneSpec, source: Source, bands: Bands | None = None) -> BackboneSpec:
    """Fit a frozen model as `for_scoring` does, but measure no scale on a few loose files."""
    fitted, images = _fit_frozen(spec, source, bands)
    few = isinstance(source, ImageFiles) and len(source) < _LEAST_TO_MEASURE
    require(
        not (few and _is_measured(spec, fitted, images)),
        f"This model has no scale for {source.name}, and features on a scale of so few files would "
        f"compare with no others. {_STATE_A_RANGE}, or embed them together with the others.",
    )
    _check_and_report(spec, fitted, images, bands)
    _report_crop(spec, images)
    return fitted


def for_predicting(spec: BackboneSpec, source: Source, bands: Bands | None = None) -> BackboneSpec:
    """Fit a classifier as `for_scoring` does, but let no prediction depend on other images."""
    fitted, images = _fit_frozen(spec, source, bands)
    require(
        not _is_measured(spec, fitted, images),
        f"This classifier has no scale for the images in {source.name}, which have more than 8 "
        f"bits. {_STATE_A_RANGE}, or fit a classifier to such images with sslvit probe --save.",
    )
    _check_and_report(spec, fitted, images, bands)
    _report_crop(spec, images)
    return fitted


def for_image(spec: BackboneSpec, image: Image.Image | Raster, bands: Bands | None) -> BackboneSpec:
    """Fit a frozen model to one image as `for_scoring` does, but measure no scale on it."""
    images = Profile.of_image("this input", image, spec.value_range)
    fitted = _fitted(spec, images, bands)
    require(
        not _is_measured(spec, fitted, images),
        "This model has no scale for images of more than 8 bits. Take that of your dataset, with "
        "sslvit.load(model, data=DATA).",
    )
    return fitted


def check_second_dataset(spec: BackboneSpec, first: Source, second: Source) -> None:
    """Refuse a dataset that a model cannot read, or would misread, once it is fitted to another.

    Args:
        spec: That of any model that has been fitted to `first`, whichever bands it reads.
        second: A validation set, for example, or labelled images beside unlabelled ones.
    """
    ours = Profile.of(first, _stated_range(spec, first))
    theirs = _checked_profile(second, _stated_range(spec, second))
    cure = "Give the same kind of images in both."
    grey_or_colour = {ours.bands, theirs.bands} == {1, 3} and max(spec.bands or [1]) == 1
    require(
        grey_or_colour or ours.bands == theirs.bands,
        f"The images in {first.name} have {ours.bands} bands, and those in {second.name} "
        f"{theirs.bands}. {cure}",
    )
    require(
        grey_or_colour or choosing.are_alike(ours.band_colours, theirs.band_colours),
        f"Red, green and blue are bands {in_words(ours.colours or ())} in {first.name}, and "
        f"{in_words(theirs.colours or ())} in {second.name}. {cure}",
    )
    if not theirs.unscaled or spec.eight_bit or second.eight_bit:
        return
    require(
        spec.band_ranges or theirs.value_range,
        f"The images in {second.name} have more than 8 bits, and those in {first.name} give no "
        f"scale for them. {_STATE_A_RANGE}.",
    )
    require(
        not spec.value_range or theirs.value_range == spec.value_range,
        f"{second.name} was packed with another --value-range than the one in use, "
        f"{_ranges_in_words([spec.value_range or (0, 0)])}. Pack it again with that.",
    )
    require(
        not _in_other_units(spec, theirs),
        f"The values in {second.name} reach {_largest(theirs.unscaled):g}, and seem to be in other "
        f"units than those in {first.name}. {cure}",
    )


def colour_bands(spec: BackboneSpec, source: Source, bands: Sequence[int] | None) -> Bands | None:
    """Return the `bands` for `for_scoring`, for a frozen model beside one that trains on `bands`.

    An RGB model gets red, green and blue by the files' metadata, or else the first three of
    `bands`, or else is refused. None leaves a model its own bands, or a photo its colours.
    """
    if spec.bands:
        return None
    images = Profile.of(source, _stated_range(spec, source))
    chosen = tuple(bands or source.bands or ()) or None
    if spec.channels == 3:
        return choosing.red_green_blue(images, chosen)
    if spec.channels == 1:
        return chosen and chosen[:1]
    return chosen if chosen and len(chosen) == spec.channels != images.bands else None


def bands_of_teacher(
    spec: BackboneSpec,
    source: Source,
    bands: Sequence[int] | None,
    student: BackboneSpec | None = None,
) -> Bands | None:
    """Return `colour_bands`, but the first bands where an earlier release began the `student`."""
    older = student and (student.bands or student.band_ranges) and not student.band_colours
    return first_bands(spec, source, bands) if older else colour_bands(spec, source, bands)


def first_bands(spec: BackboneSpec, source: Source, bands: Sequence[int] | None) -> Bands | None:
    """Return what earlier releases took in place of `colour_bands`, for work that they began."""
    if spec.bands or spec.channels not in (1, 3):
        return colour_bands(spec, source, bands)
    chosen = tuple(bands or source.bands or ())
    if not chosen and (count := source.survey(source.value_range).bands) >= 3:
        chosen = () if (count, spec.channels) == (3, 1) else choosing.numbered(count)
    return chosen[: spec.channels if len(chosen) >= spec.channels else 1] or None


def is_elongated(source: Source, size: Size) -> bool:
    """Return whether training would stretch the images to `size`, rather than crop them."""
    return source.survey(source.value_range).mismatch(*size) >= _ELONGATED


def _fit_frozen(
    spec: BackboneSpec, source: Source, bands: Bands | None
) -> tuple[BackboneSpec, Profile]:
    images = _checked_profile(source, _stated_range(spec, source))
    fitted = _fitted(spec, images, bands)
    if source.value_range and not images.value_range and _in_other_units(fitted, images):
        images = Profile.of(source, source.value_range)  # the model's scale is of no use here
        fitted = _fitted(spec, images, bands)
    return fitted, images


def _fitted(spec: BackboneSpec, images: Profile, bands: Bands | None) -> BackboneSpec:
    return _with_scale(spec, images, choosing.for_frozen(spec, images, bands), spec.channels)


def _stated_range(spec: BackboneSpec, source: Source) -> ValueRange | None:
    """Return a pack's range, or else the model's, or None if the model's scale was measured."""
    measured = spec.band_ranges and not spec.value_range
    return None if measured else source.value_range or spec.value_range


def _checked_profile(source: Source, value_range: ValueRange | None) -> Profile:
    images = Profile.of(source, value_range)
    if (source.listing or 0) >= _STACKS_STOP_FROM:
        _check_one_image_a_file(source, images.survey)
    elif images.survey.frames > 1:
        warn(
            f"Files in {source.name} have up to {images.survey.frames:,} frames, of which only the "
            "first is read. sslvit pack makes each frame a sample."
        )
    if images.survey.kinds and not images.eight_bit:
        _check_one_kind(images)
    return images


def _check_one_image_a_file(source: Source, survey: Survey) -> None:
    """Refuse a plain folder whose files are not its samples."""
    tiffs = [i for i, key in enumerate(source.keys()) if extension(key) in ("tif", "tiff")]
    chosen = tiffs[:: len(tiffs) // _TIFFS_READ + 1]
    frames = survey.frames
    if len(tiffs) < len(source):  # the survey may have seen only the photos around them
        frames = max(frames, survey_of_files(source.iterate(chosen), None).frames)
    cure = f"Run sslvit pack {shlex.quote(source.name)} OUT, and give OUT."
    require(
        not any(parts and not parts.is_whole for parts in map(parts_of, source.iterate(chosen))),
        f"{source.name} has OME-TIFF images that are spread over several files, which must be "
        f"joined. {cure}",
    )
    require(
        frames == 1,
        f"Files in {source.name} are stacks of up to {frames:,} frames, each of which must become "
        f"a sample. {cure}",
    )


def _with_shape(
    spec: BackboneSpec, survey: Survey, source: Source, stretch: bool | None
) -> BackboneSpec:
    if stretch is None and (stretch := survey.mismatch(*spec.image_size) >= _ELONGATED):
        say(
            f"The images in {source.name} have another shape than the model's input, so they are "
            "stretched to it and seen whole. For their own shape, set backbone.image_size=[H,W]."
        )
    return replace(spec.seen_whole(), stretch=True) if stretch else replace(spec, stretch=False)


def _with_scale(
    spec: BackboneSpec, images: Profile, bands: Bands | None, channels: int
) -> BackboneSpec:
    """Make the model read those bands into so many channels, each with its black and white."""
    survey = images.survey
    fitted = replace(spec, bands=bands, value_range=images.value_range, band_ranges=None)
    if channels != spec.channels:
        fitted = replace(fitted, mean=(0.5,) * channels, std=(0.25,) * channels)
    read = choosing.read_by(fitted, images)
    same_files = choosing.same_numbering(spec, images)
    same_input = channels == spec.channels and (bands == spec.bands or not same_files)
    restated = images.value_range and survey.ranges
    # What was stored at version 1 saw deeper files as a viewer shows them, and still does.
    as_a_viewer = images.eight_bit or (
        spec.eight_bit and (images.value_range or survey.fits_usual_range)
    )

    if spec.band_ranges and same_input and not restated:
        fitted = replace(fitted, band_ranges=spec.band_ranges)
    elif survey.ranges and (spec.band_ranges or not as_a_viewer):
        own = (spec.bands or choosing.numbered(spec.channels)) if same_files else read
        known = {} if restated else dict(zip(own, spec.band_ranges or (), strict=False))
        ranges = [known.get(band, survey.ranges[band - 1]) for band in read]
        if len(ranges) > channels:  # colour to grey
            ranges = [(min(black for black, _ in ranges), max(white for _, white in ranges))]
        fitted = replace(fitted, band_ranges=tuple(ranges * (channels // len(ranges))))
    band_colours = images.band_colours if bands or fitted.band_ranges else None
    return replace(fitted, band_colours=band_colours)


def _is_measured(given: BackboneSpec, fitted: BackboneSpec, images: Profile) -> bool:
    """Return whether the scale depends on which images there are."""
    new = {*(fitted.band_ranges or ())} - {*(given.band_ranges or ())}
    return bool(new and images.unscaled and not fitted.value_range and not standard_range(new))


def _check_and_report(
    given: BackboneSpec, fitted: BackboneSpec, images: Profile, asked: Bands | None
) -> None:
    require(
        not (given.band_ranges and _in_other_units(fitted, images)),
        f"The values in {images.name} reach {_largest(images.unscaled):g}, and seem to be in other "
        f"units than the model's scale of {_ranges_in_words(fitted.band_ranges or ())}. "
        f"{_STATE_A_RANGE}.",
    )
    read = choosing.read_by(fitted, images)
    if not asked and fitted.bands != given.bands and fitted.channels == given.channels:
        say(f"Of the {images.bands} bands in {images.name}, the model reads {in_words(read)}.")
    new = {*(fitted.band_ranges or ())} - {*(given.band_ranges or ())}
    if new and images.unscaled and not fitted.value_range:
        ranges = _ranges_in_words((fitted.band_ranges or ())[: len(read)])
        say(f"Black and white by band, measured on {images.name}: {ranges}.")


def _report_crop(spec: BackboneSpec, images: Profile) -> None:
    mismatch = images.survey.mismatch(*spec.image_size)
    if mismatch >= _ELONGATED and spec.crop_mode == "center":
        seen = spec.crop_pct**2 / mismatch
        say(f"This model's centre crop sees about {seen:.0%} of each image in {images.name}.")


def _check_one_kind(images: Profile) -> None:
    """Refuse a mix that would be misread. A file with too few bands is only unreadable."""
    for raster in images.rasters:
        as_photo = images.bands in (1, 3) and raster.colours == colours.IN_ORDER
        require(
            raster.bands <= images.bands or as_photo or raster.bands == 3,
            f"{images.name} mixes images of {images.bands} bands and of {raster.bands}. Give each "
            "kind as a dataset of its own.",
        )
    floats, integers = (
        _largest([each for each in images.unscaled if (each.values.dtype.kind == "f") == wanted])
        for wanted in (True, False)
    )
    require(
        not (floats and integers) or 1 / _OTHER_UNITS < floats / integers < _OTHER_UNITS,
        f"{images.name} mixes floats up to {floats:g} and integers up to {integers:g}, which one "
        "scale cannot suit. Convert them to the same units.",
    )


def _in_other_units(spec: BackboneSpec, images: Profile) -> bool:
    """Return whether the images cannot be on the model's scale. Merely dark or bright ones can."""
    rasters = [raster for raster in images.unscaled if raster.bands == images.bands]
    if images.eight_bit or not (rasters and spec.band_ranges):
        return False
    read = [band - 1 for band in choosing.read_by(spec, images)]
    values = np.concatenate([raster.floats(read)[0] for raster in rasters])  # [pixels, bands]
    black, white = np.array(spec.band_ranges).T
    distances = np.abs(values - black) / (white - black)
    near, far = np.sum(distances <= _FAR_OFF), np.sum(distances > _FAR_OFF)
    # A stated range may clip most pixels on purpose, as a narrow window on a CT does.
    if far and (not near if spec.value_range else far > near):
        return True
    are_fractions = rasters[0].values.dtype.kind == "f" and 0 < _largest(rasters) < 2
    return are_fractions and bool((white - black).min() > _OTHER_UNITS)


def _largest(rasters: list[Raster]) -> float:
    sizes = (np.abs(raster.floats(range(raster.bands))) for raster in rasters)
    return max((float(np.nan_to_num(each).max()) for each in sizes), default=0)


def _by_channel(by_band: tuple[float, ...], read: Bands, spec: BackboneSpec) -> tuple[float, ...]:
    values = [by_band[band - 1] for band in read]
    if len(values) == spec.channels:
        return tuple(values)
    return (sum(values) / len(values),) * spec.channels


def _ranges_in_words(ranges: Sequence[ValueRange]) -> str:
    return some_of([f"{black:g} to {white:g}" for black, white in ranges], 16)
