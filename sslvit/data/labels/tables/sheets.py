"""How the sheets of `select` differ from other tables: in their groups and their empty rows."""

from dataclasses import replace
from itertools import compress

from sslvit.data.labels.options import LabelOptions
from sslvit.data.labels.tables import columns, reading
from sslvit.data.labels.tables.finder import NO_FILE
from sslvit.data.labels.tables.reading import Table
from sslvit.errors import InputError, some_of
from sslvit.runtime.console import warn


class UnfilledSheet(InputError):
    """Nobody has begun a sheet of `select`. Those of other rounds may still have labels."""


def with_own_groups(table: Table, flags: LabelOptions) -> LabelOptions:
    """Take a sheet's groups even if they never repeat, since they may in another round."""
    if not columns.is_sheet(table):
        return flags
    named = flags.group_column and reading.key_of(flags.group_column)
    if named in ("none", *table.keys) or (named or "").isdecimal():
        return flags
    if columns.GROUP in table.keys:
        return replace(flags, group_column=columns.GROUP)
    return replace(flags, group_column=None) if len(flags.tables) > 1 else flags


def filled_rows(table: Table, labels: list[int]) -> Table:
    """Drop a sheet's rows that have no label yet. In another table they may mean "no tags"."""
    is_filled = list(map(any, zip(*(table.columns[i] for i in labels), strict=True)))
    rows = list(compress(zip(table.columns[table.taken[0]], table.files, strict=True), is_filled))
    if lost := [name for name, file in rows if file == NO_FILE]:
        warn(f"{table.name} has labels for images that are not there: {some_of(lost)}.")
    if len(lost) == len(rows):
        raise UnfilledSheet(f"Column {table.listed(labels)} of {table.name} is not filled in yet.")
    return replace(
        table,
        columns=[list(compress(column, is_filled)) for column in table.columns],
        lines=list(compress(table.lines, is_filled)),
        files=list(compress(table.files, is_filled)),
    )
