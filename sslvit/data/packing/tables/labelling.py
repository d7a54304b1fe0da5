"""Gives the listed images their labels and groups from a table, and says how it was read."""

from collections import Counter
from pathlib import Path

from sslvit.data.packing.listing import Listing
from sslvit.data.packing.notes import Notes
from sslvit.data.packing.tables import cells, columns, layout, reading
from sslvit.data.packing.tables.cells import Names
from sslvit.data.packing.tables.columns import Asked
from sslvit.data.packing.tables.finder import NO_FILE, SEVERAL, Finder
from sslvit.data.packing.tables.table import Table
from sslvit.data.sources import tag_sets
from sslvit.errors import InputError, require, some_of
from sslvit.runtime.console import say, warn


def from_file(listing: Listing, path: Path, asked: Asked, notes: Notes) -> bool:
    """Returns whether the table has labels. If not, the classes from the subfolders stay."""
    finder = Finder(listing.in_order(), listing.root)
    table = layout.table_of(str(path), reading.read_rows(path, finder), finder, asked.file_column)
    names = table.columns[table.taken[0]]
    if SEVERAL in table.files:
        row = table.files.index(SEVERAL)
        raise InputError(
            f"Line {table.lines[row]} of {path} names {names[row]}, and several files are called "
            "that. Give the path from the image folder on."
        )
    labels, group = columns.choose(table, asked, subfolders=len(listing.classes()) > 1)
    apply(listing, table, labels, group, asked, notes)
    absent = (name for name, file in zip(names, table.files, strict=True) if file == NO_FILE)
    notes.files("row without a file", absent, f"Rows of {path} that name no image")
    repeats = [file for file, count in Counter(table.files).items() if file >= 0 and count > 1]
    if repeats and not asked.multi_label:
        warn(f"{path} has several rows for {some_of([finder.names[file] for file in repeats])}.")
    return bool(labels)


def apply(
    listing: Listing, table: Table, labels: list[int], group: int | None, asked: Asked, notes: Notes
) -> None:
    read = [f"file names from column {table.listed(table.taken[:1])}"] if table.taken else []
    if labels:
        rows, are_tags = _labels(table, labels, asked.multi_label)
        rows = rows if table.exact else cells.in_usual_case(rows, "Labels")
        by_file = _by_file(table, rows, are_tags, "class", listing)
        require(
            by_file,
            f"Column {table.listed(labels)} of {table.name} is empty for these images. Fill it "
            "in, or name another with --label-column.",
        )
        classes, meant = len(set(by_file.values())), asked.label_column or table.exact
        require(
            are_tags or meant or classes <= max(20, 0.9 * len(by_file)),
            f"Column {table.listed(labels)} of {table.name} gives nearly every image a class of "
            f"its own, {classes:,} in all. Name the column of the labels with --label-column.",
        )
        name_of = {n: tag_sets.name_of(n) if are_tags else n[0] for n in set(by_file.values())}
        listing.fill("class", {file: name_of[names] for file, names in by_file.items()})
        kind = "tags" if are_tags else "classes"
        read.append(f"{kind} from column{'s' * (len(labels) > 1)} {table.listed(labels, 4)}")
    if group is not None:
        rows = cells.one_column(table.columns[group], False, False, table.name)[0]
        groups = _by_file(table, cells.in_usual_case(rows, "Groups"), False, "group", listing)
        require(
            groups, f"Column {table.listed([group])} of {table.name} is empty for these images."
        )
        listing.fill("patient", {file: name for file, (name,) in groups.items()})
        way_out = "; --group-column none turns that off" * (asked.group_column is None)
        count = len(set(groups.values()))
        read.append(f"{count:,} groups from column {table.listed([group])}{way_out}")
    if read:
        say(f"{table.name}: {', '.join(read)}.")
    if labels:
        _remark(table, labels, by_file)
    if group is not None:
        notes.files("ungrouped", listing.without("patient"), "Images without a group")


def _labels(table: Table, labels: list[int], multi_label: bool | None) -> tuple[list[Names], bool]:
    where = f"column {table.listed(labels, 4)} of {table.name}"
    chosen = [table.columns[i] for i in labels]
    if len(labels) == 1:
        title = table.keys[labels[0]]
        rows, are_tags = cells.one_column(chosen[0], multi_label, table.exact, where, title)
        if not any(rows):
            rows = [None] * len(rows)
    elif cells.are_marks(set().union(*chosen)):
        titles = [table.titles[i] or str(place) for place, i in enumerate(labels)]
        require(len(set(titles)) == len(titles), f"A title comes twice in {where}. Rename one.")
        rows, are_tags = cells.one_hot(titles, chosen)
        require(
            multi_label is not False or not are_tags,
            f"Not every row has exactly one 1 in {where}. Leave out --no-multi-label.",
        )
    else:  # a tag in each
        values = set().union(*chosen) - cells.NOTHING
        numbers = any(table.titles) and all(map(cells.is_number, values))
        require(
            multi_label and not numbers,
            f"One-hot columns hold 0 and 1, but {where} has {some_of(sorted(values))}. "
            + (
                "Change each to 0 or 1, also where -1 means uncertain."
                if numbers
                else "Change those, or give --multi-label if they are the names of tags."
            ),
        )
        meaning = {value: cells.tidy(value) for value in values}
        rows = [tuple(meaning[c] for c in row if c in values) for row in zip(*chosen, strict=True)]
        are_tags = True
    return rows, are_tags or bool(multi_label)


def _by_file(
    table: Table, rows: list[Names], are_tags: bool, what: str, listing: Listing
) -> dict[int, tuple[str, ...]]:
    found: dict[int, tuple[str, ...]] = {}
    for line, file, names in zip(table.lines, table.files, rows, strict=True):
        if file >= 0 and names is not None and (before := found.setdefault(file, names)) != names:
            if not are_tags:
                cure = " For a row per tag, give --multi-label." * (what == "class")
                raise InputError(
                    f"Line {line} of {table.name} calls {listing.in_order()[file]} {names[0]}, and "
                    f"an earlier line {before[0]}. An image can have only one {what}.{cure}"
                )
            found[file] = before + names
    return found


def _remark(table: Table, labels: list[int], by_file: dict[int, tuple[str, ...]]) -> None:
    """On readings that may not be what the table's author meant."""
    rows = zip(table.files, table.columns[labels[0]], strict=True)
    unlabelled = Counter(cell for file, cell in rows if file >= 0 and file not in by_file)
    if missing := sorted(cells.MISSING & set(unlabelled)):
        count = sum(unlabelled[cell] for cell in missing)
        say(f"{count:,} rows say {some_of(missing)}, which means no label.")
    if bare := sum(not names for names in by_file.values()):
        say(f"{bare:,} images have none of the tags. Write NA for one that is not labelled.")
