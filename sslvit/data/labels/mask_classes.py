"""Maps the values in a set of masks to classes, under names that other such sets share."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from sslvit.data.labels.mask_files import COLOUR, GREY, VOID, MaskFile, as_value
from sslvit.data.targets import IGNORED
from sslvit.errors import require
from sslvit.runtime.console import say, warn

_WHITES = {255, 65535}


@dataclass
class MaskStats:
    """The values that occur in one or more masks."""

    pixels: Counter[int] = field(default_factory=Counter)  # by value
    solid: set[int] = field(default_factory=set)  # values that fill more than a thin line
    plain: set[int] = field(default_factory=set)  # values in files without a palette
    colours: set[tuple[int, int]] = field(default_factory=set)  # palette numbers, with colours
    one_beside_white: bool = False  # whether one file has both 1 and white
    lossy: bool = False
    nodata: set[int] = field(default_factory=set)  # values in files that declare them missing
    valid: set[int] = field(default_factory=set)  # values in files that do not

    @classmethod
    def of(cls, mask: MaskFile) -> "MaskStats":
        values, inner = mask.values, mask.values[1:-1, 1:-1]
        around = values[:-2, 1:-1], values[2:, 1:-1], values[1:-1, :-2], values[1:-1, 2:]
        solid = _counts(inner[np.all([inner == side for side in around], axis=0)])
        pixels = _counts(values)
        colours = {(value, mask.palette[value]) for value in pixels if mask.palette}
        plain = set() if mask.palette else set(pixels)
        both = 1 in pixels and bool(_WHITES & set(pixels))
        nodata = {value for value in pixels if value == mask.nodata} - {VOID}
        return cls(
            pixels, set(solid), plain, colours, both, mask.lossy, nodata, set(pixels) - nodata
        )

    def add(self, other: "MaskStats") -> None:
        self.pixels.update(other.pixels)
        self.solid |= other.solid
        self.plain |= other.plain
        self.colours |= other.colours
        self.one_beside_white |= other.one_beside_white
        self.lossy |= other.lossy
        self.nodata |= other.nodata
        self.valid |= other.valid

    def without(self, values: set[int]) -> "MaskStats":
        colours = {pair for pair in self.colours if pair[0] not in values}
        return replace(self, solid=self.solid - values, plain=self.plain - values, colours=colours)


@dataclass(frozen=True)
class Numbering:
    classes: list[str]
    number: dict[int, int]  # the class number of each value
    by_colour: bool  # whether a palette's colours count, and not its numbers
    ignores_nodata: bool = False

    def __call__(self, mask: MaskFile) -> NDArray[np.uint8]:
        values = mask.coloured() if self.by_colour else mask.values
        if values.dtype == np.uint8:
            numbers = np.array([self.number.get(i, IGNORED) for i in range(256)], np.uint8)[values]
        else:
            known = sorted(self.number)
            table = np.array([*(self.number[i] for i in known), IGNORED], np.uint8)
            numbers = table[np.searchsorted(known, values)]
        if self.ignores_nodata and mask.nodata is not None:
            numbers[mask.values == mask.nodata] = IGNORED
        return numbers


def parse_ignore_label(given: int | str | None) -> int | None:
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


def number_classes(stats: MaskStats, ignored: int | None, name: str) -> Numbering:
    """Return the classes of the masks called `name`. `ignored` is the value of --ignore-label."""
    nodata = " and ".join(map(str, sorted(stats.nodata - {ignored})))
    # Tools that burn shapes into a raster declare their background as nodata.
    if not nodata or len(stats.valid - {ignored, VOID}) < 2:
        return _number_values(stats, ignored, name)
    say(f"The masks declare {nodata} as nodata, so those pixels are ignored.")
    missing = stats.nodata - stats.valid - {ignored}
    return replace(_number_values(stats.without(missing), ignored, name), ignores_nodata=True)


def _number_values(stats: MaskStats, ignored: int | None, name: str) -> Numbering:
    numbers, colours = ({pair[i] for pair in stats.colours} for i in (0, 1))
    # Programs that shrink PNGs give each file a palette of its own.
    own_palettes = len(stats.colours) > len(numbers)
    two_tone = colours == {0, 255} and len(numbers) == 2
    by_colour = own_palettes or two_tone or max(stats.pixels) >= COLOUR
    values = stats.plain | (colours if by_colour else numbers)
    if ignored is not None and ignored not in values:
        warn(f"No mask in {name} has the value given to --ignore-label.")
    kept = values - {ignored, VOID}

    if max(values) < COLOUR and _is_black_and_white(stats, kept):
        if kept - {0, 1}:
            say("The masks are black and white, which are the classes 0 and 1.")
        soft = bool(kept - {0, 1} - _WHITES)
        classes = ["0", "1"]
        number = {value: int(value > (127 if soft else 0)) for value in kept}
    else:
        require(not stats.lossy, f"{name} has lossy masks among those of many classes. Use PNG.")
        _check_not_blended(stats, name)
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
        distinct, counts = np.flatnonzero(counts), counts[counts > 0]
    else:
        distinct, counts = np.unique(values, return_counts=True)
    return Counter(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))


def _is_black_and_white(stats: MaskStats, values: set[int]) -> bool:
    if values <= {0, 1} | _WHITES:
        return not (stats.one_beside_white and values & _WHITES) and bool(values - {0})
    # With smoothed outlines, or once saved as JPEG: many greys, of which none fills an area.
    is_smoothed = len(values) > 8 and any(191 < value < 255 for value in values)
    return is_smoothed and max(values) == 255 and not any(40 < v < 215 for v in stats.solid)


def _void_white(values: set[int]) -> int | None:
    """Return white if it means void. It is a class only atop well spread greys: 0, 128, 255."""
    ordered = sorted(values)
    if len(ordered) < 2 or ordered[-1] not in _WHITES:
        return None
    spread = 4 * ordered[-2] > ordered[-1] and min(np.diff(ordered)) >= 8
    return None if spread else ordered[-1]


def _check_not_blended(stats: MaskStats, name: str) -> None:
    thin = set(stats.pixels) - stats.solid
    share = sum(stats.pixels[value] for value in thin) / stats.pixels.total()
    require(
        len(thin) <= max(8, 2 * len(stats.solid)) or share > 0.5,
        f"The masks in {name} have {len(stats.pixels):,} colours or values, of which "
        f"{len(thin):,} occur only along outlines. They were smoothed, or once saved as JPEG. "
        "Export them without anti-aliasing, and resize them only by nearest neighbour.",
    )


def _colour_name(value: int) -> str:
    return f"#{value - COLOUR if value >= COLOUR else value * GREY:06x}"
