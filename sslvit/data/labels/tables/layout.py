"""Finds a table's header, and the column that names the images."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace

from sslvit.data.images.files import is_image_name
from sslvit.data.labels.tables import label_studio
from sslvit.data.labels.tables.cells import are_marks
from sslvit.data.labels.tables.columns import GROUP_TITLE, LABEL_TITLES
from sslvit.data.labels.tables.finder import NO_FILE, Finder
from sslvit.data.labels.tables.reading import Rows, Table, key_of
from sslvit.errors import InputError, require
from sslvit.runtime.outputs import PREDICTION_COLUMNS

_FILE_TITLE = re.compile(r"key|name|(file|image|img|photo|path)+(name|id|index)?")
_TOTAL = re.compile(r"(grand)?totals?|sum|count")
_ROW_NUMBER_TITLE = re.compile(r"|unnamed\d+|index|idx|row|#|n[or]?")


class NamesNoImage(InputError):
    """A table is not about these images. It may be about another dataset of the command."""


def as_table(name: str, rows: Rows, finder: Finder, file_column: str | None) -> Table:
    """Lay `rows` out as a table. The first of its `taken` columns holds the file names."""
    lines, cells = list(rows), list(rows.values())
    columns: list[Sequence[str]] = list(itertools.zip_longest(*cells, fillvalue=""))
    files = [finder.find_all(column) for column in columns]
    ranks = [_rank(column, found) for column, found in zip(columns, files, strict=True)]
    best = ranks.index(max(ranks)) if ranks else 0
    # Beside the names of other images, a grade of 3 is no name for 3.png.
    elsewhere = any(is_image_name(column[-1]) for column in columns) and not max(ranks)[0]
    if not any(count for _, count in ranks) or (elsewhere and file_column is None):
        raise NamesNoImage(
            f"No column of {name} names the images, such as {finder.names[0]}. Each row needs a "
            "file's name or path, and its label, with a comma, semicolon, tab, | or space between."
        )
    start = _first_row(cells, columns[best], files[best], with_extension=ranks[best][0])
    header = cells[start - 1] if start else []
    if best == 0 and _lacks_first_title(header, cells[start:]):
        header = ["", *header]
    titles = header + [""] * (len(columns) - len(header))
    table = Table(name, titles, [column[start:] for column in columns], lines[start:], [], [])
    files = [found[start:] for found in files]

    numbering = [i for i in range(len(columns)) if header and _numbers_rows(table, i)]
    if set(label_studio.BOOKKEEPING[:2]) <= set(table.keys):
        numbering += [i for i, key in enumerate(table.keys) if key in label_studio.BOOKKEEPING]
    if file_column is None:
        naming = _file_columns(table, files, numbering if len(columns) > 2 else [])
    else:
        naming = [table.column(file_column, "--file-column")]
    found, names = files[naming[0]], table.columns[naming[0]]
    if not set(found) - {NO_FILE}:
        raise NamesNoImage(f"Column {table.listed(naming)} of {name} names no image.")

    # Rows for images elsewhere stay, so that every part of a dataset reads the table alike.
    kept = [i for i, cell in enumerate(names) if cell and cells[start + i] != header]
    if found[kept[-1]] == NO_FILE and _TOTAL.fullmatch(key_of(names[kept[-1]])):
        kept.pop()  # its sums would make one-hot columns look like others
    for i in kept:
        if header and any(cells[start + i][len(header) :]):
            raise InputError(
                f"Line {table.lines[i]} of {name} has more cells than the header: "
                f"{', '.join(cells[start + i])[:200]}. Put quotes around a cell that holds the "
                "separator, as a decimal comma does, or join tags with |."
            )
    is_prediction = header[:3] == PREDICTION_COLUMNS
    if is_prediction:  # an unreadable image has no confidence, unlike one without tags
        pairs = zip(*table.columns[1:3], strict=True)
        kept = [i for i, (name, sure) in enumerate(pairs) if name or sure.strip("0.,")]
        naming += range(2, len(columns))
    return replace(
        table,
        columns=[label_studio.plain_cells([column[i] for i in kept]) for column in table.columns],
        lines=[table.lines[i] for i in kept],
        files=[found[i] for i in kept],
        taken=naming + numbering,
        exact=is_prediction,
    )


def _rank(column: Sequence[str], files: list[int]) -> tuple[bool, int]:
    """Return whether a column matches names with an extension (no accident), and how many files."""
    named = (cell for cell, file in zip(column, files, strict=True) if file != NO_FILE)
    return any(map(is_image_name, itertools.islice(named, 10))), len(set(files) - {NO_FILE})


def _first_row(
    rows: list[list[str]], names: Sequence[str], files: list[int], with_extension: bool
) -> int:
    """Return the first row below the header. It may name an absent file; titles may lie above."""

    def has_titles(row: int) -> bool:
        keys = [key_of(cell) for cell in rows[row]]
        return any(key in LABEL_TITLES or _FILE_TITLE.fullmatch(key) for key in keys)

    def like_data(row: int) -> bool:
        return is_image_name(names[row]) if with_extension else bool(re.search(r"\d", names[row]))

    # An image may be called key.png, as its column is.
    named = (i for i, file in enumerate(files) if file != NO_FILE)
    first = next((i for i in named if not _FILE_TITLE.fullmatch(key_of(names[i]))), 0)
    above = [i for i in range(first) if any(rows[i][1:]) and not rows[i][0].startswith("# ")]
    above = [
        i for i in above if not like_data(i) or (i == 0 and not with_extension and has_titles(i))
    ]
    return 1 + max(above, key=lambda i: (has_titles(i), sum(map(bool, rows[i])), i), default=-1)


def _lacks_first_title(header: list[str], rows: list[list[str]]) -> bool:
    """Return whether the header has no title for the first column, as in CelebA's attributes."""
    return (
        len(header) > 2
        and not _FILE_TITLE.fullmatch(key_of(header[0]))
        and all(len(row) == len(header) + 1 and row[-1] for row in rows)
        and are_marks({cell for row in rows for cell in row[1:]})  # else a cell may have split
    )


def _numbers_rows(table: Table, column: int) -> bool:
    is_titled_so = _ROW_NUMBER_TITLE.fullmatch(table.keys[column])
    return bool(is_titled_so) and all(cell.isdecimal() for cell in table.columns[column] if cell)


def _file_columns(table: Table, files: list[list[int]], numbering: list[int]) -> list[int]:
    """Return the column that names the files, followed by any that name the same ones."""
    # With files called 0.png, 1.png and so on, any column of numbers matches.
    ranks = {i: _rank(table.columns[i], found) for i, found in enumerate(files)}
    ranks = {i: rank for i, rank in ranks.items() if rank[1]}
    others = [
        i
        for i, key in enumerate(table.keys)
        if i in numbering or key in LABEL_TITLES or GROUP_TITLE.fullmatch(key)
    ]
    # Images may well be named after their slides or patients.
    likely = [i for i in ranks if i not in others or ranks[i][0]]
    likely = likely or [i for i in ranks if GROUP_TITLE.fullmatch(table.keys[i])]
    question = f"Which column of {table.name} names the images? Give --file-column one of"
    if not likely:
        raise NamesNoImage(f"{question} {table.listed(range(len(files)))}.")
    best = max(likely, key=ranks.__getitem__)

    def variety(i: int) -> float:
        return len(set(table.columns[i])) / len(table.lines)

    def is_rival(i: int) -> bool:
        as_good = 2 * ranks[i][1] >= ranks[best][1] and variety(i) >= 0.9 * variety(best)
        plausible = as_good or bool(_FILE_TITLE.fullmatch(table.keys[i]))
        return ranks[i][0] == ranks[best][0] and plausible

    same = [i for i in likely if i != best and files[i] == files[best]]
    rivals = [i for i in likely if i not in same and is_rival(i)]
    require(rivals == [best], f"{question} {table.listed(rivals)}.")
    return [best, *same]
