"""From the values in a set of masks to classes, under names that another such set shares."""

import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from sslvit.data.packing.mask_files import COLOUR, GREY, VOID, MaskFile, as_value
from sslvit.data.sources.source import IGNORED
from sslvit.errors import require
from sslvit.runtime.console import say, warn

_WHITES = {255, 65535}


@dataclass
class Census:
    """What some masks hold."""

    pixels: Counter[int] = field(default_factory=Counter)  # by value
    solid: set[int] = field(default_factory=set)  # values that fill more than a thin line
    plain: set[int] = field(default_factory=set)  # values in files without a palette
    colours: set[tuple[int, int]] = field(default_factory=set)  # those in the others, with theirs
    one_beside_white: bool = False  # in one file
    lossy: bool = False

    @classmethod
    def of(cls, mask: MaskFile) -> "Census":
        values, inner = mask.values, mask.values[1:-1, 1:-1]
        around = values[:-2, 1:-1], values[2:, 1:-1], values[1:-1, :-2], values[1:-1, 2:]
        solid = _counts(inner[np.all([inner == side for side in around], axis=0)])
        pixels = _counts(values)
        colours = {(value, mask.palette[value]) for value in pixels if mask.palette}
        plain = set() if mask.palette else set(pixels)
        both = 1 in pixels and bool(_WHITES & set(pixels))
        return cls(pixels, set(solid), plain, colours, both, mask.lossy)

    def add(self, other: "Census") -> None:
        self.pixels.update(other.pixels)
        self.solid |= other.solid
        self.plain |= other.plain
        self.colours |= other.colours
        self.one_beside_white |= other.one_beside_white
        self.lossy |= other.lossy


@dataclass(frozen=True)
class Numbering:
    classes: list[str]
    number: dict[int, int]  # of each value
    by_colour: bool  # whether a palette's colours count, and not its numbers

    def __call__(self, mask: MaskFile) -> NDArray[np.uint8]:
        values = mask.coloured() if self.by_colour else mask.values
        if values.dtype == np.uint8:
            return np.array([self.number.get(i, IGNORED) for i in range(256)], np.uint8)[values]
        known = sorted(self.number)
        return np.array([self.number[i] for i in known], np.uint8)[np.searchsorted(known, values)]


def ignored_value(given: int | str | None) -> int | None:
    if given is None:
        return None
    text = str(given).strip()
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        return int(as_value(np.array(COLOUR + int(text[1:], 16))))
    require(
        re.fullmatch(r"-?\d+", text),
        f"--ignore-label takes a number, or a colour such as '#ff00ff', not {text}.",
    )
    return max(int(text), VOID)


def numbering(census: Census, ignored: int | None, name: str) -> Numbering:
    numbers, looks = ({pair[i] for pair in census.colours} for i in (0, 1))
    # Programs that shrink PNGs give each file a palette of its own.
    own_palettes = len(census.colours) > len(numbers)
    two_tone = looks == {0, 255} and len(numbers) == 2
    by_colour = own_palettes or two_tone or max(census.pixels) >= COLOUR
    values = census.plain | (looks if by_colour else numbers)
    if ignored is not None and ignored not in values:
        warn(f"No mask in {name} has the value given to --ignore-label.")
    kept = values - {ignored, VOID}

    if max(values) < COLOUR and _is_black_and_white(census, kept):
        if kept - {0, 1}:
            say("The masks are black and white, which are the classes 0 and 1.")
        soft = bool(kept - {0, 1} - _WHITES)
        classes = ["0", "1"]
        number = {value: int(value > (127 if soft else 0)) for value in kept}
    else:
        require(not census.lossy, f"{name} has lossy masks among those of many classes. Use PNG.")
        _check_not_blended(census, name)
        coloured = max(values) >= COLOUR
        if not coloured and (white := _void_white(kept)):
            say(f"{white} in the masks is taken for void, and is ignored.")
            kept.remove(white)
        require(
            len(kept) <= IGNORED,
            f"The masks in {name} have {len(kept):,} values, and sslvit takes up to {IGNORED} "
            "classes. Give each class one number or colour, without smoothing, and save as PNG.",
        )
        names = {value: _colour_name(value) if coloured else str(value) for value in kept}
        classes = sorted(names.values(), key=None if coloured else int)
        number = {value: classes.index(text) for value, text in names.items()}
    require(number, f"Every pixel of the masks in {name} is ignored. Check --ignore-label.")
    if len(set(number.values())) == 1:
        warn(f"The masks in {name} show only one class.")
    return Numbering(classes, dict.fromkeys(values, IGNORED) | number, by_colour)


def _counts(values: NDArray) -> Counter[int]:
    if values.dtype == np.uint8:  # much faster than sorting
        counts = np.bincount(values.ravel())
        found, counts = np.flatnonzero(counts), counts[counts > 0]
    else:
        found, counts = np.unique(values, return_counts=True)
    return Counter(dict(zip(found.tolist(), counts.tolist(), strict=True)))


def _is_black_and_white(census: Census, values: set[int]) -> bool:
    if values <= {0, 1} | _WHITES:
        return not (census.one_beside_white and values & _WHITES) and bool(values - {0})
    # With smoothed outlines, or once saved as JPEG: many greys, of which none fills an area.
    is_smoothed = len(values) > 8 and any(191 < value < 255 for value in values)
    return is_smoothed and max(values) == 255 and not any(40 < v < 215 for v in census.solid)


def _void_white(values: set[int]) -> int | None:
    """White is a class only as the last of a few well spread greys, such as 0, 128 and 255."""
    ordered = sorted(values)
    if len(ordered) < 2 or ordered[-1] not in _WHITES:
        return None
    spread = 4 * ordered[-2] > ordered[-1] and min(np.diff(ordered)) >= 8
    return None if spread else ordered[-1]


def _check_not_blended(census: Census, name: str) -> None:
    thin = set(census.pixels) - census.solid
    share = sum(census.pixels[value] for value in thin) / census.pixels.total()
    require(
        len(thin) <= max(8, 2 * len(census.solid)) or share > 0.5,
        f"The masks in {name} have {len(census.pixels):,} colours or values, of which "
        f"{len(thin):,} occur only along outlines. They were smoothed, or once saved as JPEG. "
        "Export them without anti-aliasing, and resize them only by nearest neighbour.",
    )


def _colour_name(value: int) -> str:
    return f"#{value - COLOUR if value >= COLOUR else value * GREY:06x}"
