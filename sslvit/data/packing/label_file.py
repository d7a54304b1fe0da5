"""Labels from a CSV file as spreadsheets save it. Its columns are found by what they hold."""

import csv
import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from sslvit.data.images.files import is_image_name
from sslvit.data.packing.listing import Listing, blob, unblob
from sslvit.data.packing.spreadsheet import escape, unescape
from sslvit.errors import InputError, require, some_of
from sslvit.runtime.console import warn
from sslvit.runtime.outputs import PREDICTION_COLUMNS

_SEPARATORS = ",;\t|"
_LABEL_TITLES = ("label", "labels", "class", "category", "target", "class_name", "classname")
_SAMPLE = 2000  # rows that decide the layout

Row = tuple[int, list[str]]  # its line number and cells


def apply_labels(listing: Listing, path: Path, column: str | None) -> Iterator[str]:
    """Replaces the classes from the subfolders. Yields the rows that name no file."""
    finder = _Finder(listing)
    separator, files, labels, header_line = _layout(path, finder, column)
    listing.db.execute("UPDATE files SET class = NULL")
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for line, cells in _rows(path, separator):
        cell = _cell(cells, files)
        label = _tidy(unescape(_cell(cells, labels)))
        if line <= header_line or not cell:
            continue
        found = finder.find(cell)
        require(
            len(found) < 2,
            f"Line {line} of {path} names {cell}, and several files are called that. "
            "Give the path from the image folder on.",
        )
        if not found:
            yield cell
        elif label:
            before = next(listing.names(_CLASS_SO_FAR, found[0]), label.casefold())
            require(
                before == label.casefold(),
                f"Line {line} of {path} calls {cell} {label}, and an earlier line {before}. "
                "An image can have only one class.",
            )
            spellings[label.casefold()][label] += 1
            listing.db.execute(_SET_CLASS, (blob(label.casefold()), found[0]))
    require(spellings, f"No row of {path} has a label in column {labels + 1}.")

    usual = {blob(key): blob(forms.most_common(1)[0][0]) for key, forms in spellings.items()}
    listing.db.create_function("usual", 1, usual.get)
    listing.db.execute("UPDATE files SET class = usual(class)")
    if merged := [" = ".join(forms) for forms in spellings.values() if len(forms) > 1]:
        warn(f"Labels that differ only in letter case are one class: {some_of(merged)}.")


_CLASS_SO_FAR = "SELECT class FROM files WHERE rowid = ? AND class IS NOT NULL"
_SET_CLASS = "UPDATE files SET class = ? WHERE rowid = ?"


class _Finder:
    """Finds a file by its path or name, in any letter case, with or without its extension."""

    def __init__(self, listing: Listing) -> None:
        self.db = listing.db
        self.db.execute("CREATE TABLE aliases (alias BLOB, looseness INT, file INT)")
        files = self.db.execute("SELECT rowid, name FROM files")
        rows = (
            (blob(alias), looseness, file)
            for file, name in files
            for alias, looseness in _aliases(unblob(name)).items()
        )
        self.db.executemany("INSERT INTO aliases VALUES (?, ?, ?)", rows)
        self.db.execute("CREATE INDEX by_alias ON aliases (alias, looseness)")

    def find(self, cell: str) -> list[int]:
        """The closest match; two of them if it is ambiguous."""
        query = "SELECT file FROM aliases WHERE alias = ? AND looseness = ? LIMIT 2"
        if exact := self.db.execute(query, (blob(cell), _AS_PREDICT_WRITES)).fetchall():
            return [file for (file,) in exact]
        parts = [part for part in re.split(r"[/\\]", _nfc(cell)) if part not in ("", ".")]
        for start in range(len(parts)):  # the path may start above the image folder
            name = "/".join(parts[start:])
            for alias in dict.fromkeys((name, name.casefold())):
                query = "SELECT looseness, file FROM aliases WHERE alias = ? ORDER BY 1 LIMIT 2"
                found = self.db.execute(query, (blob(alias),)).fetchall()
                # With folders cut off, only a whole path counts: test/1.jpg is not train/1.jpg.
                if found and (start == 0 or found[0][0] < _WITHOUT_FOLDERS):
                    return [file for looseness, file in found if looseness == found[0][0]]
        return []


_AS_PREDICT_WRITES = -1
_WITHOUT_FOLDERS = 4


def _aliases(name: str) -> dict[str, int]:
    paths = [_nfc(name), _nfc(name).rpartition("/")[2]]
    forms = [form for path in paths for form in (path, path.rpartition(".")[0])]
    cased = [alias for form in forms for alias in (form, form.casefold())]
    return {alias: cased.index(alias) for alias in cased} | {escape(name): _AS_PREDICT_WRITES}


def _layout(path: Path, finder: _Finder, column: str | None) -> tuple[str, int, int, int]:
    """The separator, the columns of files and of labels, and the last line before the data."""
    samples = {
        separator: list(itertools.islice(_rows(path, separator), _SAMPLE))
        for separator in _SEPARATORS
    }
    matches = defaultdict(set)  # the files that a column names, with their extension or without
    for separator, rows in samples.items():
        for _, cells in rows:
            for i, cell in enumerate(cells[:50] if len(cells) > 1 else ()):
                for file in finder.find(cell):
                    matches[separator, i, is_image_name(cell)].add(file)
    require(
        matches,
        f"No column of {path} names the images. Each row needs a file's name or path, and its "
        "label, with a comma, semicolon, tab or | between them.",
    )
    # With files called 0.png, 1.png and so on, a column of row numbers would match too.
    counts = {key: len(files) for key, files in matches.items()}
    best = sorted(counts, key=lambda key: (key[2], counts[key]), reverse=True)
    separator, files, with_extension = best[0]
    rows = samples[separator]

    def names_a_file(cells: list[str]) -> bool:
        return cells != PREDICTION_COLUMNS and bool(finder.find(_cell(cells, files)))

    first = next(i for i, (_, cells) in enumerate(rows) if names_a_file(cells))
    data = [cells for _, cells in rows[first:]]
    others = [
        i for i in range(max(map(len, data))) if i != files and any(_cell(c, i) for c in data)
    ]
    require(others, f"{path} names the images, but has no labels beside them.")

    # Rows for absent files may come first. The header is the last line before those.
    def like_data(cells: list[str]) -> bool:
        cell = _cell(cells, files)
        return is_image_name(cell) if with_extension else bool(re.search(r"\d", cell))

    above = [row for row in rows[:first] if not like_data(row[1])]
    header_line, header = above[-1] if above else (0, [])
    titles = {i: _cell(header, i).casefold().replace(" ", "_") for i in others}
    listed = ", ".join(f"{i + 1} ({_cell(header, i) or _cell(data[0], i)})" for i in others)
    if column is not None:
        wanted = column.strip().casefold().replace(" ", "_")
        by_title = [i for i in others if titles[i] == wanted]
        labels = by_title or [i for i in others if str(i + 1) == wanted]
    else:
        labels = [i for i in others if titles[i] in _LABEL_TITLES] or others
    require(
        len(labels) == 1,
        f"Which column of {path} holds the labels? Give --label-column one of {listed}.",
    )
    rivals = [
        i
        for sep, i, ext in best[1:]
        if (sep, ext) == (separator, with_extension)
        and i != labels[0]
        and counts[sep, i, ext] == counts[best[0]]
    ]
    if rivals:
        columns = f"{files + 1} and {rivals[0] + 1}"
        raise InputError(f"Columns {columns} of {path} both name the images. Remove one.")
    return separator, files, labels[0], header_line


def _rows(path: Path, separator: str) -> Iterator[Row]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as stream:
            reader = csv.reader(stream, delimiter=separator, skipinitialspace=True)
            for cells in reader:
                if any(cells := [cell.strip() for cell in cells]):
                    yield reader.line_num, cells
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    except (OSError, csv.Error) as error:
        raise InputError(f"Cannot read {path} as CSV: {error}.") from None


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _tidy(label: str) -> str:
    return " ".join(_nfc(label).replace("\0", " ").split())


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)
