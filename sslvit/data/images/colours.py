"""Finds the red, green and blue bands of an image from what its file says about each band."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

Colours = tuple[int, ...]  # the numbers of the red, green and blue band, from 1

NAMES = "red", "green", "blue"
IN_ORDER: Colours = 1, 2, 3

_WAVELENGTHS = (620, 655, 690), (515, 555, 590), (440, 480, 510)  # nm: least, best and most
_NAME = re.compile(r"(?:(?:band|channel|sr|toa|b\d+|\d+) )*([a-z]+)(?: (?:band|channel|\d+|nm))*")
_IN_NANOMETRES = re.compile(r"(\d+(?:\.\d+)?) ?(?:nm|nanometer)", re.IGNORECASE)
_SATELLITE_BAND = re.compile(r"(?:\w+_)?B(0?[1-9]|1[0-2]|8A)(?:_\d0m)?", re.IGNORECASE)


@dataclass(frozen=True)
class BandInfo:
    """What a file says about one band."""

    name: str = ""
    shown_as: str = ""  # the colour that a viewer gives it
    wavelength: float | None = None  # in nanometres


def find_colours(bands: Sequence[BandInfo]) -> Colours | None:
    """Return the red, green and blue band, or None unless all three are known."""
    return (
        _by_word([_word(band.name) for band in bands])
        or _by_word([band.shown_as.lower() for band in bands])
        or _by_wavelength([band.wavelength or _wavelength_in(band.name) for band in bands])
        or _by_satellite([band.name for band in bands])
    )


def contradicts_rgb(bands: Sequence[BandInfo]) -> bool:
    """Return whether the first three bands are described as something else than RGB."""
    for colour, band, (least, _, most) in zip(NAMES, bands, _WAVELENGTHS, strict=False):
        if _word(band.name) in {*NAMES, "nir"} - {colour}:
            return True
        if band.wavelength and not least <= band.wavelength <= most:
            return True
    return False


def colour_name(red: int, green: int, blue: int) -> str:
    """Return "red", "green" or "blue" if that channel dominates the colour, and else ""."""
    _, (second, _), (first, name) = sorted(zip((red, green, blue), NAMES, strict=True))
    return name if first > 2 * second else ""


def _word(name: str) -> str:
    """Return "red" for "Red", "R" or "Band 4 (red)", but not for "red edge"."""
    match = _NAME.fullmatch(" ".join(re.findall(r"[a-z0-9]+", name.lower())))
    word = match[1] if match else ""
    return {colour[0]: colour for colour in NAMES}.get(word, word)


def _by_word(words: list[str]) -> Colours | None:
    if any(words.count(colour) != 1 for colour in NAMES):
        return None
    return tuple(words.index(colour) + 1 for colour in NAMES)


def _wavelength_in(name: str) -> float | None:
    match = _IN_NANOMETRES.search(name)
    return float(match[1]) if match else None


def _by_wavelength(wavelengths: list[float | None]) -> Colours | None:
    chosen = []
    for least, best, most in _WAVELENGTHS:
        distances = {
            band: abs(length - best)
            for band, length in enumerate(wavelengths, 1)
            if length and least <= length <= most
        }
        if not distances:
            return None
        chosen.append(min(distances, key=distances.__getitem__))
    return tuple(chosen)


def _by_satellite(names: list[str]) -> Colours | None:
    """Take B4, B3 and B2 if the names fit Sentinel-2 or Landsat 8. Landsat 7's bands differ."""
    matches = [_SATELLITE_BAND.fullmatch(name.strip()) for name in names]
    written = [match[1].upper() if match else "" for match in matches]
    numbers = [number.lstrip("0") for number in written]
    recent = (
        "04" in written
        or {"8A", "9", "10", "11", "12"} & {*numbers}
        or {*numbers} == {"2", "3", "4", "8"}
    )
    # Weather satellites have more bands, and number them in yet another way.
    if not recent or "B13" in names or any(numbers.count(number) != 1 for number in "432"):
        return None
    return tuple(numbers.index(number) + 1 for number in "432")
