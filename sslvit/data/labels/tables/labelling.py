"""Reads the labels and groups that a table gives some images, and reports how it was read."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from sslvit.data import targets
from sslvit.data.labels.options import LabelOptions
from sslvit.data.labels.tables import cells, columns, layout, numbers, reading, sheets
from sslvit.data.labels.tables.cells import Names
from sslvit.data.labels.tables.finder import NO_FILE, SEVERAL, Finder
from sslvit.data.labels.tables.reading import Table
from sslvit.errors import InputError, require, some_of
from sslvit.runtime.console import say, warn


@dataclass
class TableLabels:
    """What a table says of the images, each by its place among their names."""

    name: str
    kind: str | None = None  # of `Targets`. None if it has only groups.
    labels: dict[int, str] = field(default_factory=dict)  # in the form that shards store
    groups: dict[int, str] = field(default_factory=dict)
    by_chance: set[int] | None = None  # of a sheet: those that `select` drew at random
    files: dict[int, int] = field(default_factory=dict)  # the image that each line names
    others: list[str] = field(default_factory=list)  # the names in its other rows
    depth: int = 0  # see `Finder.depth`
    group_title: str = ""  # by `key_of`
    # The columns that are titled like groups, and were passed over since they never repeat.
    spare_groups: dict[str, dict[int, str]] = field(default_factory=dict)


def read(
    path: Path,
    finder: Finder,
    flags: LabelOptions,
    subfolders: bool = False,
    expected: Sequence[str] = (),
) -> TableLabels:
    """Read the table at `path`.

    Args:
        subfolders: Whether those offer classes, so that the table need not.
        expected: The titles of the label columns to take, if it has them all.
    """
    table = _lay_out(path, finder, flags)
    flags = sheets.with_own_groups(table, _with_expected(table, flags, expected))
    labels, group = columns.choose_columns(table, flags, subfolders=subfolders)
    if labels and columns.is_sheet(table):
        table = sheets.filled_rows(table, labels)
    result = interpret(table, labels, group, flags, finder.names)
    repeats = [file for file, count in Counter(table.files).items() if file >= 0 and count > 1]
    if repeats and not flags.multi_label:
        warn(f"{path} has several rows for {some_of([finder.names[file] for file in repeats])}.")
    names = list(zip(table.columns[table.taken[0]], table.files, strict=True))
    depth = finder.depth(next(name for name, file in names if file >= 0))
    return replace(result, others=[name for name, file in names if file == NO_FILE], depth=depth)


def read_metadata(
    path: Path, finder: Finder, flags: LabelOptions, expected: Sequence[str] = ()
) -> TableLabels | None:
    """Read a folder's own table, which nobody named. Only a title or a flag shows its labels."""
    try:
        table = _lay_out(path, finder, flags)
        flags = _with_expected(table, flags, expected)
        labels, group = columns.choose_columns(
            table, replace(flags, multi_label=None), optional=True
        )
        if labels or flags.group_column:
            return interpret(table, labels, group, flags, finder.names)
        reason = "none of its columns is titled label."
    except InputError as error:
        if flags.label_column or flags.group_column:
            raise
        reason = str(error)
    warn(f"{path} is not used: {reason} If it has labels, give it as --labels.")
    return None


def reconcile(tables: Sequence[TableLabels]) -> None:
    """Give a command's tables the same column of groups, and one letter case for each name."""
    titles = [table.group_title for table in tables if table.groups]
    spellings: dict[tuple[str | None, str], str] = {}  # earlier ones, by kind and folded name
    for table in tables if len(tables) > 1 else ():
        if titles and not table.groups:  # its patients may have one image each, and still leak
            table.groups = table.spare_groups.get(titles[0], {})
        table.labels = _respelled(table.labels, table.kind, spellings)
        table.groups = _respelled(table.groups, "groups", spellings)


def _respelled(
    stored: dict[int, str], kind: str | None, spellings: dict[tuple[str | None, str], str]
) -> dict[int, str]:
    own: dict[tuple[str | None, str], str] = {}

    def spell(name: str) -> str:
        own.setdefault((kind, name.casefold()), name)
        return spellings.get((kind, name.casefold()), name)

    def changed(text: str) -> str:
        if kind == "numbers":
            return json.dumps({spell(name): value for name, value in json.loads(text).items()})
        return targets.encode_tags(map(spell, json.loads(text))) if kind == "tags" else spell(text)

    new = {text: changed(text) for text in set(stored.values())}
    spellings |= own | spellings
    return {file: new[text] for file, text in stored.items()}


def join(tables: list[TableLabels], finder: Finder) -> TableLabels | None:
    """Return what several tables say together. They must not contradict each other."""
    if len(tables) < 2:
        return tables[0] if tables else None
    reconcile(tables)
    names, kinds = some_of([each.name for each in tables]), {each.kind for each in tables} - {None}
    require(len(kinds) < 2, f"{names} hold different kinds of labels. Choose one with --task.")
    joined = TableLabels(names, kinds.pop() if kinds else None)
    for table in tables:
        if table.by_chance is not None:
            joined.by_chance = table.by_chance | (joined.by_chance or set())
        for ours, theirs in ((joined.labels, table.labels), (joined.groups, table.groups)):
            for file, value in theirs.items():
                if ours.setdefault(file, value) != value:
                    raise InputError(
                        f"{table.name} calls {finder.names[file]} {value}, and an earlier table "
                        f"{ours[file]}. Correct one of them."
                    )
    return joined


def interpret(
    table: Table, labels: list[int], group: int | None, flags: LabelOptions, names: Sequence[str]
) -> TableLabels:
    """Read the chosen columns. `names` are those of the images, for messages."""
    files = {line: file for line, file in zip(table.lines, table.files, strict=True) if file >= 0}
    result = TableLabels(table.name, files=files)
    if columns.is_sheet(table):
        marks = zip(table.files, table.columns[table.column(columns.BY_CHANCE, "")], strict=True)
        result.by_chance = {file for file, cell in marks if file >= 0 and cells.is_yes(cell)}
    read = [f"file names from column {table.listed(table.taken[:1])}"] if table.taken else []
    if labels:
        if _are_numbers(table, labels, flags):
            result.kind, result.labels = "numbers", _numbers(table, labels, names)
        else:
            result.kind, result.labels = _classes_or_tags(table, labels, flags, names)
        require(
            result.labels,
            f"Column {table.listed(labels)} of {table.name} is empty for these images. Fill it "
            "in, or name another with --label-column.",
        )
        what = "numbers for regression" if result.kind == "numbers" else result.kind
        read.append(f"{what} from column{'s' * (len(labels) > 1)} {table.listed(labels, 4)}")
    if group is not None:
        rows = cells.one_column(table.columns[group], False, False, table.name)[0]
        groups = _by_file(table, cells.in_usual_case(rows, "Groups"), False, "group", names)
        column = table.listed([group])
        require(groups, f"Column {column} of {table.name} is empty for these images.")
        result.groups = {file: name for file, (name,) in groups.items()}
        result.group_title = table.keys[group]
        hint = "; --group-column none turns that off" * (flags.group_column is None)
        read.append(f"{len(set(groups.values())):,} groups from column {column}{hint}")
    elif flags.group_column is None:
        for i, key in enumerate(table.keys):
            if columns.GROUP_TITLE.fullmatch(key) and i not in labels:
                pairs = zip(table.files, table.columns[i], strict=True)
                named = ((file, cell) for file, cell in pairs if cell not in cells.NOTHING)
                result.spare_groups[key] = {f: cells.tidy(cell) for f, cell in named if f >= 0}
    if read:
        say(f"{table.name}: {', '.join(read)}.")
    if labels:
        _report_gaps(table, labels, result.labels)
    return result


def _lay_out(path: Path, finder: Finder, flags: LabelOptions) -> Table:
    rows, separator = reading.read_rows(path, finder)
    table = layout.as_table(str(path), rows, finder, flags.file_column)
    if SEVERAL in table.files:
        row = table.files.index(SEVERAL)
        name, cure = table.columns[table.taken[0]][row], "Give the path from the image folder on."
        if len(alike := finder.in_any_case(name)) > 1:
            cure = f"{some_of(alike)} differ only in letter case, so spell it as one of those."
        raise InputError(
            f"Line {table.lines[row]} of {path} names {name}, and several files are called that. "
            f"{cure}"
        )
    return replace(table, decimal_comma=separator == ";")


def _with_expected(table: Table, flags: LabelOptions, expected: Sequence[str]) -> LabelOptions:
    if flags.label_column or not expected or not set(expected) <= set(table.titles):
        return flags
    return replace(flags, label_column=",".join(str(table.titles.index(t) + 1) for t in expected))


def _are_numbers(table: Table, labels: list[int], flags: LabelOptions) -> bool:
    if flags.task or flags.multi_label is not None or table.exact:
        return flags.task == "regression"
    return any(
        numbers.are_measurements(table.columns[i], table.titles[i], _where(table, [i]))
        for i in labels
    )


def _where(table: Table, labels: list[int]) -> str:
    return f"column {table.listed(labels, 4)} of {table.name}"


def _numbers(table: Table, labels: list[int], names: Sequence[str]) -> dict[int, str]:
    titles = [
        table.titles[i] or (f"column {i + 1}" if len(labels) > 1 else "label") for i in labels
    ]
    require(
        len(set(titles)) == len(titles),
        f"A title comes twice in {_where(table, labels)}. Rename one.",
    )
    parsed = [
        numbers.parse_column(table.columns[i], _where(table, [i]), table.lines, table.decimal_comma)
        for i in labels
    ]
    values = np.stack(parsed, axis=1)
    rows: list[Names] = [
        (targets.encode_numbers(titles, row),) if known else None
        for row, known in zip(values.tolist(), ~np.isnan(values).all(axis=1), strict=True)
    ]
    return {file: text for file, (text,) in _by_file(table, rows, False, "value", names).items()}


def _classes_or_tags(
    table: Table, labels: list[int], flags: LabelOptions, names: Sequence[str]
) -> tuple[str, dict[int, str]]:
    rows, are_tags = _labels(table, labels, flags.multi_label)
    rows = rows if table.exact else cells.in_usual_case(rows, "Labels")
    if are_tags and columns.is_sheet(table):
        rows = [row and tuple(tag for tag in row if tag.casefold() != "none") for row in rows]
    by_file = _by_file(table, rows, are_tags, "class", names)
    distinct = set(by_file.values())
    meant = flags.label_column or flags.task == "class" or table.exact
    require(
        are_tags or meant or len(distinct) <= max(20, 0.9 * len(by_file)),
        f"Column {table.listed(labels)} of {table.name} gives nearly every image a class of its "
        f"own, {len(distinct):,} in all. Name the column of the labels with --label-column, or "
        "for measurements give --task regression.",
    )
    stored = {row: targets.encode_tags(row) if are_tags else row[0] for row in distinct}
    return "tags" if are_tags else "classes", {file: stored[row] for file, row in by_file.items()}


def _labels(table: Table, labels: list[int], multi_label: bool | None) -> tuple[list[Names], bool]:
    """Return each row's class or tags from the columns `labels`, and whether they are tags."""
    where = _where(table, labels)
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
        numeric = any(table.titles) and all(map(cells.is_number, values))
        fault = f"One-hot columns hold 0 and 1, but {where} has {some_of(sorted(values))}."
        cure = "Change each to 0 or 1, also where -1 means uncertain, or give --task regression."
        require(not numeric, f"{fault} {cure}")
        cure = "Change those, or give --multi-label if they are the names of tags."
        require(multi_label, f"{fault} {cure}")
        meaning = {value: cells.tidy(value) for value in values}
        rows = [tuple(meaning[c] for c in row if c in values) for row in zip(*chosen, strict=True)]
        are_tags = True
    return rows, are_tags or bool(multi_label)


def _by_file(
    table: Table, rows: list[Names], are_tags: bool, what: str, images: Sequence[str]
) -> dict[int, tuple[str, ...]]:
    found: dict[int, tuple[str, ...]] = {}
    for line, file, names in zip(table.lines, table.files, rows, strict=True):
        if file >= 0 and names is not None and (before := found.setdefault(file, names)) != names:
            if not are_tags:
                cure = " For a row per tag, give --multi-label." * (what == "class")
                rows_of_file = (
                    zip(table.columns[table.taken[0]], table.files, strict=True)
                    if table.taken
                    else ()
                )
                spelled = list(dict.fromkeys(name for name, its in rows_of_file if its == file))
                if len({name.casefold() for name in spelled}) < len(spelled):
                    cure = (
                        f" {some_of(spelled)} differ only in letter case, and name that one file."
                    )
                    cure += " Correct or remove a row."
                raise InputError(
                    f"Line {line} of {table.name} calls {images[file]} {names[0]}, and "
                    f"an earlier line {before[0]}. An image can have only one {what}.{cure}"
                )
            found[file] = before + names
    return found


def _report_gaps(table: Table, labels: list[int], by_file: dict[int, str]) -> None:
    """Report readings that may not be what the table's author meant."""
    rows = zip(table.files, table.columns[labels[0]], strict=True)
    unlabelled = Counter(cell for file, cell in rows if file >= 0 and file not in by_file)
    if missing := sorted(cells.MISSING & set(unlabelled)):
        count = sum(unlabelled[cell] for cell in missing)
        say(f"{count:,} rows say {some_of(missing)}, which means no label.")
    if bare := sum(stored == targets.encode_tags(()) for stored in by_file.values()):
        say(f"{bare:,} images have none of the tags. Write NA for one that is not labelled.")
