"""Tells measurements from numbered classes, and reads numbers as people write them."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from sslvit.data.labels.tables import cells
from sslvit.errors import InputError, require
from sslvit.runtime.console import say

_MOST_GRADES = 20  # distinct whole numbers, which are classes without a flag
_GAPS = {cell.casefold() for cell in cells.NOTHING} | {"-", "--", "---", "?", ".", "nd", "n.d."}
_GAPS |= {"n.a.", "n.a", "none", "nil", "missing", "unknown", "unk", "k.a.", "nat"}
_SENTINELS = -999, -9999, -99999  # for no value, among others that are never negative
_NUMBER = re.compile(
    r"([+-]?(?:\d[\d.,]*|[.,]\d+)(?:e[+-]?\d+)?) ?(%|[^\W\d][^\s\d]*\d?|°\w?)?", re.I
)
_THOUSANDS = r"[+-]?[1-9]\d{{0,2}}(\{0}\d{{3}})+"
# Titles, as lower-case words with single spaces.
_CLASS_TITLE = re.compile(
    r"(.*(class(es)?|categor(y|ies)|species|type|code)|tags?|labels)"
    r" ?(id|idx|index|no|num|number|label)?"
    r"|(.* |label|target)?(id|idx)|label (num|number|no|index)"
)
_MEASURE_TITLE = re.compile(
    r"\b(age|count|n|num|score|size|thickness|length|width|height|depth|diameter|distance|area"
    r"|volume|weight|mass|year|month|week|day|hour|time|temperature|percent|grade|level|value"
    r"|price|yield|angle)s?\b"
)


def are_measurements(column: Sequence[str], title: str, where: str) -> bool:
    """Return whether a column holds fractions or many distinct numbers. Refuse one in doubt."""
    title = " ".join(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", title).lower()))
    counts = Counter({cell: n for cell, n in Counter(column).items() if not _is_gap(cell)})
    found = {cell: parts[0] for cell in counts if (parts := _split_unit(cell)) and not parts[1]}
    # A few other cells are slips, which `parse_column` will name.
    if not found or sum(counts[cell] for cell in found) < 0.8 * counts.total():
        return False
    cure = "Give --task regression if they are measurements, or else --task class or --task tags."
    fractions = [text for text in found.values() if not re.fullmatch(r"-?\d+", cells.tidy(text))]
    if fractions:
        lists = [text.split(",") for text in fractions if re.fullmatch(r"\d+(,\d+)+", text)]
        as_tags = sum(all(part in counts for part in parts) for parts in lists)
        if 2 * as_tags <= len(fractions):
            numeric = any(not math.isnan(_to_float(text, None)) for text in fractions)
            is_code = numeric and title != "labels" and _CLASS_TITLE.fullmatch(title)
            require(not is_code, f"{min(fractions)} in {where} may be a code or a number. {cure}")
            return numeric
        is_list = _CLASS_TITLE.fullmatch(title) or title == "label" or max(map(len, lists)) > 2
        require(is_list, f"{min(fractions)} in {where} may be a fraction, or two tags. {cure}")
        return False
    values = {int(cells.tidy(text)) for text in found.values()}
    if len(values) <= _MOST_GRADES or _CLASS_TITLE.fullmatch(title):
        return False
    # Classes are numbered from 0 or 1 on, with hardly a gap.
    numbered = min(values) <= 1 and len(values) >= 0.9 * (max(values) - min(values))
    if not numbered or _MEASURE_TITLE.search(title):
        return True
    require(
        title in ("", "label", "fine label") and 2 * len(values) <= counts.total(),
        f"The {len(values):,} whole numbers in {where} may be classes or measurements. {cure}",
    )
    return False


def parse_column(
    column: Sequence[str], where: str, lines: Sequence[int] | None, decimal_comma: bool = False
) -> np.ndarray:
    """Return a column's numbers [N], with NaN for a missing value, or refuse its first bad cell.

    Args:
        decimal_comma: Whether the table's semicolons suggest that 1,250 is a fraction.
    """
    parts = {cell: _split_unit(cell) for cell in dict.fromkeys(column) if not _is_gap(cell)}
    texts = [each[0] for each in parts.values() if each]
    mark, unclear = _decimal_mark(texts, decimal_comma)
    units = Counter(each[1] for each in parts.values() if each)
    unit = max(units, key=units.__getitem__, default=None)
    number = {}
    for cell, each in parts.items():  # in the order of the rows
        number[cell] = _to_float(each[0], mark) if each else math.nan
        fault = "" if math.isfinite(number[cell]) else "which is no number. Correct it, or empty it"
        if each and each[1] != unit:
            others = f"are in {unit}" if unit else "are plain numbers"
            fault = f"and other rows {others}. Write all in one way"
        elif each and re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}[{unclear or ' '}]\d{{3}}", each[0]):
            fault = "whose mark may divide decimals or thousands. Write numbers as 1250 or 1.25"
        if fault:
            line = f"Line {lines[column.index(cell)]} of " if lines else "One of "
            raise InputError(f"{line}{where} has {cell[:50]!r}, {fault}.")
    values = np.array([number.get(cell, math.nan) for cell in column])
    absent = np.isin(values, _SENTINELS)
    if absent.any() and not (values[~absent] < 0).any():
        say(f"{values[absent][0]:g} in {where} is taken for a missing value.")
        values[absent] = math.nan
    return values


def _is_gap(cell: str) -> bool:
    return _plain(cell).casefold() in _GAPS


def _plain(cell: str) -> str:
    """Return a cell with ASCII's digits and minus, and without spaces between thousands."""
    text = cells.unescape(cell)
    if not text.isascii():
        text = re.sub("[\u2212\u2013\u2014]", "-", unicodedata.normalize("NFKC", text))
    return re.sub("(?<=\\d)[ '\u2019](?=\\d{3}(?!\\d))", "", text.strip())


def _split_unit(cell: str) -> tuple[str, str | None] | None:
    found = _NUMBER.fullmatch(_plain(cell))
    return (found[1], found[2]) if found else None


def _decimal_mark(texts: Collection[str], decimal_comma: bool) -> tuple[str | None, str]:
    """Return the column's decimal mark, and the marks that are unclear in a number like 1,250."""
    shown = {max(",.", key=text.rfind) for text in texts if "," in text and "." in text}
    for mark, other in (",.", ".,"):
        grouped = re.compile(_THOUSANDS.format(mark))
        for text in (text for text in texts if mark in text and other not in text):
            if not grouped.fullmatch(text):
                shown.add(mark)
            elif text.count(mark) > 1:
                shown.add(other)
    if shown:
        return (shown.pop(), "") if len(shown) == 1 else (None, ",.")
    if decimal_comma and any("," in text for text in texts):
        return ",", ""
    # Beside 928 and between semicolons, 1.250 is likelier a thousand than a fraction.
    return None, ",." if decimal_comma and any(re.fullmatch(r"\d{3}", t) for t in texts) else ","


def _to_float(text: str, mark: str | None) -> float:
    """Parse a number. The other mark than `mark` groups thousands, wherever it could."""
    other = "." if mark == "," else ","
    whole, _, rest = text.partition(mark or ".")
    if re.fullmatch(_THOUSANDS.format(other), whole):
        text = f"{whole.replace(other, '')}.{rest}"
    elif mark is None and "," in text and "." in text:
        text = text.replace(".", "")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan
