"""Chooses the bands of a dataset that feed a model's channels. Bands count from 1."""

from collections.abc import Sequence

from sslvit.backbones.spec import BackboneSpec
from sslvit.data.images import colours
from sslvit.data.sources.profile import Profile
from sslvit.errors import InputError, require

Bands = tuple[int, ...]

_FLAGS = "--bands (data.bands in a config)"


def for_frozen(spec: BackboneSpec, images: Profile, asked: Bands | None) -> Bands | None:
    """Return the bands for a model that keeps its channels. None takes them as they are."""
    if asked:
        return asked
    if has_own_bands(spec):
        return _find_own_bands(spec, images)
    if packed := images.packed_bands:
        return red_green_blue(images, packed) if len(packed) > spec.channels == 3 else packed
    if spec.band_ranges and not spec.band_colours:  # from before models noted their files' bands
        drops = images.bands > spec.channels and images.bands != 3
        return numbered(spec.channels) if drops else None
    return red_green_blue(images, None) if spec.channels == 3 else None


def for_training(
    spec: BackboneSpec, images: Profile, asked: Bands | None, pretrained: bool
) -> Bands | None:
    """Return the bands for a model that gets a channel for each. None takes them as they are."""
    if not asked and has_own_bands(spec):
        return _find_own_bands(spec, images)
    chosen = asked or images.packed_bands
    every = chosen or numbered(images.bands)
    if len(every) == spec.channels == 3:
        return red_green_blue(images, chosen)
    if not (pretrained and len(every) > spec.channels == 3) or (chosen and spec.bands):
        return chosen
    # The RGB filters become those of the first three channels.
    first, rest = red_green_blue(images, chosen) or (), list(every)
    for band in first:
        rest.remove(band)
    return chosen if (*first, *rest) == every else (*first, *rest)


def red_green_blue(images: Profile, chosen: Bands | None) -> Bands | None:
    """Return an RGB model's three bands, from among any `chosen`. None takes them as they are."""
    named = images.colours
    if chosen:
        if len(chosen) > 3 and named and {*named} <= {*chosen}:
            return named
        return chosen if len(chosen) == 1 else (*chosen, chosen[-1])[:3]
    if images.bands in (1, 3):
        return None if named == colours.IN_ORDER else named
    require(
        named,
        f"The model takes red, green and blue, and the files in {images.name} do not say which of "
        f"their {images.bands} bands those are. Name them first in {_FLAGS}, such as 4,3,2 for "
        "Sentinel-2. One may come twice.",
    )
    return named


def has_own_bands(spec: BackboneSpec) -> bool:
    """Return whether the model has learned certain bands, and not just any grey or RGB."""
    return bool(spec.bands or (spec.band_colours and spec.channels not in (1, 3)))


def same_numbering(spec: BackboneSpec, images: Profile) -> bool:
    """Return whether a band's number means in these images what it meant in the model's."""
    if spec.band_colours:
        return are_alike(spec.band_colours, images.band_colours)
    return max(spec.bands or [0]) <= images.bands or images.bands not in (1, spec.channels)


def are_alike(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    """Return whether two `band_colours` may be those of one kind of file."""
    return first == second or (len(first) == len(second) and not (any(first) and any(second)))


def read_by(spec: BackboneSpec, images: Profile) -> Bands:
    """Return the bands that the decoder will take, and refuse them unless they fit the model."""
    images.survey.check_bands(spec.bands, images.name)
    bands = spec.bands or numbered(images.bands)
    converts = len(bands) == 1 or (len(bands) == 3 and not spec.bands)
    require(
        len(bands) == spec.channels or (converts and spec.channels in (1, 3)),
        f"The model takes {spec.channels} channels, and {images.name} gives it {len(bands)} bands. "
        f"Choose {spec.channels} with {_FLAGS}; one may come twice.",
    )
    return bands


def numbered(count: int) -> Bands:
    return tuple(range(1, count + 1))


def in_words(bands: Sequence[int]) -> str:
    return ",".join(map(str, bands))


def _find_own_bands(spec: BackboneSpec, images: Profile) -> Bands | None:
    """Find the bands that the model has learned, in files that may hold them in other places."""
    if same_numbering(spec, images):
        return spec.bands
    if not spec.band_colours or images.bands == 1:
        return None
    own = spec.bands or numbered(spec.channels)
    wanted, offered = tuple(spec.band_colours[band - 1] for band in own), images.band_colours
    if are_alike(wanted, offered):  # the files hold just these bands
        return None
    if all(wanted) and any(offered):
        return tuple(offered.index(colour) + 1 for colour in wanted)
    raise InputError(
        f"The model takes {spec.channels} channels: bands {in_words(own)} of files with "
        f"{len(spec.band_colours)}. Those in {images.name} have {images.bands} bands, in another "
        f"order or of another kind. Name the matching ones with {_FLAGS}."
    )
