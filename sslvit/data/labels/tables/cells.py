"""Interprets a table's cells as a class, several tags, a mark in a one-hot column, or nothing."""

import ast
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

import numpy as np

from sslvit.errors import InputError, some_of
from sslvit.runtime.console import warn

Names = tuple[str, ...] | None  # a row's class or tags; None for a row without a label

# Not `None`, which is a usual class among grades and defects.
MISSING = frozenset(
    {"NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NAN", "NULL", "null"}
    | {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?"}
)
NOTHING = MISSING | {""}
_YES, _NO = {"1", "true", "yes", "y", "x"}, {"0", "false", "no", "n"}
# Where a spreadsheet that splits at semicolons or tabs starts a cell, even between quotes.
_CELL_START = r"(?:^|(?<=[;\t\r\n]))"
# Both also match a name that only looks escaped, so that `unescape` gives it back as it was.
_FORMULA = r"""[\s"']*[=+@-]"""
_BLANK = r"'*\s"  # at the start, where readers strip it


def tidy(cell: str) -> str:
    """Normalise a name's spaces, Unicode and digits, so that `1`, `1.0` and `01` are one name."""
    name = " ".join(unicodedata.normalize("NFC", unescape(cell)).replace("\0", " ").split())
    whole = re.fullmatch(r"(-?[0-9]{1,100})(\.0+([eE]\+0+)?|,00?)?", name)
    return str(int(whole[1])) if whole else name


def is_number(cell: str) -> bool:
    return re.fullmatch(r"-?[\d.,]+", cell) is not None


def in_usual_case(rows: list[Names], what: str) -> list[Names]:
    """Respell names that differ only in letter case in their commonest way, with a warning."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    counts = Counter(rows)
    for names, count in counts.items():
        for name in names or ():
            spellings[name.casefold()][name] += count
    if not (merged := [" = ".join(forms) for forms in spellings.values() if len(forms) > 1]):
        return rows
    warn(f"{what} that differ only in letter case are one: {some_of(merged)}.")
    usual = {key: forms.most_common(1)[0][0] for key, forms in spellings.items()}
    changed = {row: row and tuple(usual[name.casefold()] for name in row) for row in counts}
    return [changed[row] for row in rows]


def are_marks(cells: Iterable[str]) -> bool:
    """Return whether all cells say yes or no. -1 is no, but beside another no it is uncertain."""
    seen = set()
    for cell in cells:
        seen |= set() if cell in NOTHING else {tidy(cell).casefold()}
        if not (seen <= _YES | _NO or seen <= {"1", "-1"}):
            return False
    return not seen >= {"x", "y"}


def is_yes(cell: str) -> bool:
    return tidy(cell).casefold() in _YES


def one_hot(titles: list[str], columns: Sequence[Sequence[str]]) -> tuple[list[Names], bool]:
    """Return each row's marked titles, and whether those are tags."""
    values = set().union(*columns)
    yes = set(filter(is_yes, values))
    # Where zeros are written out, a row with gaps and no mark has not been labelled.
    blank = NOTHING if values - yes - NOTHING else MISSING
    marks = np.array([[cell in yes for cell in column] for column in columns]).T
    gaps = np.any([[cell in blank for cell in column] for column in columns], axis=0)
    known = marks.any(axis=1) | ~gaps
    names = np.array([tidy(title) for title in titles], dtype=object)
    rows = [tuple(names[row]) if ok else None for row, ok in zip(marks, known, strict=True)]
    return rows, any(row is not None and len(row) != 1 for row in rows)


def one_column(
    cells: Sequence[str], multi_label: bool | None, exact: bool, where: str, title: str = ""
) -> tuple[list[Names], bool]:
    """Return each row's class or tags, and whether they are tags. `exact` skips tidying."""
    name_of = unescape if exact else tidy
    values = set(cells) - ({""} if exact else NOTHING)
    split = None if multi_label is False else _split(values, multi_label, exact, where, title)
    if split is None:
        meaning = {value: (name_of(value),) for value in values}
        return [meaning.get(cell) for cell in cells], False
    tags = {value: tuple(name_of(tag.strip()) for tag in split[value]) for value in values}
    lengths = {len(row) for row in tags.values()}
    if len(lengths) == 1 and min(lengths) > 1 and set().union(*tags.values()) <= {"0", "1"}:
        tags = {v: tuple(str(i) for i, x in enumerate(row) if x == "1") for v, row in tags.items()}
        if all(len(row) == 1 for row in tags.values()):  # vectors with a place for each class
            return [tags.get(cell) for cell in cells], False
    tags = {value: tuple(filter(None, row)) for value, row in tags.items()} | {"": ()}
    return [tags.get(cell) for cell in cells], True


def _split(
    values: set[str], multi_label: bool | None, exact: bool, where: str, title: str
) -> dict[str, list[str]] | None:
    """Return the tags in each value, or None if the values are classes."""
    lists = {value: found for value in values if (found := _as_list(value)) is not None}
    if 2 * len(lists) > len(values):
        return {value: lists.get(value, [value]) for value in values}
    folded = set(map(str.casefold, values))
    for separator in "|" if exact else "|;, ":
        split = {value: [tag.strip() for tag in value.split(separator)] for value in values}
        several = [tags for tags in split.values() if len(tags) > 1]
        if not several or (separator == "," and all(tidy(v).isdecimal() for v in values)):
            continue
        uses = Counter(tag for tags in split.values() for tag in set(map(str.casefold, tags)))
        recurring = _mostly([any(uses[tag.casefold()] > 1 for tag in tags) for tags in several])
        if separator == "|" or (multi_label and (separator != " " or max(uses.values()) > 1)):
            return split
        if _mostly([all(tag.casefold() in folded for tag in tags) for tags in several]):
            return split  # their parts also stand alone, which those of "golden retriever" do not
        varied = len({len(tags) for tags in split.values()}) > 1
        suggestive = separator == ";" or title == "tags"
        if (varied and len(folded) > len(uses)) or (recurring and suggestive):
            raise InputError(
                f"Labels such as '{separator.join(min(several))}' in {where} may be several tags. "
                "Give --multi-label if they are, or --no-multi-label if each is one class."
            )
    return {value: [value] for value in values} if multi_label else None


def _mostly(cases: Collection[bool]) -> bool:
    return 2 * sum(cases) >= len(cases)


def _as_list(cell: str) -> list[str] | None:
    """Parse a list as JSON, Python or NumPy writes one, or return None."""
    if not (cell[0] + cell[-1] in ("[]", "{}") or cell.startswith("('")):
        return None
    with_commas = re.sub(r"(?<=['\d.])\s+(?=['\d])", ",", cell) if "," not in cell else cell
    for parse, text in ((json.loads, cell), (ast.literal_eval, with_commas)):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            found = parse(text)
            if isinstance(found, list | tuple | set):
                return [str(tag) for tag in found]
    return cell[1:-1].split(",") if cell[0] == "[" else None


def escape(name: str) -> str:
    """Quote a name for a CSV cell, so that no spreadsheet runs it and `unescape` restores it."""
    if re.fullmatch(r"-\d+", name):
        return name
    cell = re.sub(rf"{_CELL_START}(?={_FORMULA})|^(?={_BLANK})", "'", name)
    return cell.encode(errors="backslashreplace").decode()  # file names need not be UTF-8


def unescape(cell: str) -> str:
    if "'" not in cell and "\\u" not in cell:  # as in nearly all of a table's millions
        return cell
    name = re.sub(rf"{_CELL_START}'(?={_FORMULA})|^'(?={_BLANK})", "", cell)
    return re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda found: chr(int(found[1], 16)), name)
