"""Chooses the columns of a table that hold the labels and the groups."""

import re
from collections import Counter

from sslvit.data.labels.options import LabelOptions
from sslvit.data.labels.tables import cells
from sslvit.data.labels.tables.reading import Table, key_of
from sslvit.errors import InputError, require

_USUAL_TITLES = ("label", "labels", "class", "category", "target", "classname", "finelabel")
LABEL_TITLES = (*_USUAL_TITLES, "tag", "tags", "classes", "categories", "findinglabels")
GROUP_TITLE = re.compile(
    r"(patient|slide|scene|subject|lesion|participant|specimen|study|case|video|group)"
    r"(u?id|no|nr|num|number|name|code)?"
)
BY_CHANCE, GROUP = "by chance", "group"  # titles in a sheet of `select`
_NO_LABEL_TITLE = re.compile(
    r"(image|img)?(width|height)|split|fold|(note|comment|remark)s?|copy|bychance"
)


def is_sheet(table: Table) -> bool:
    """Return whether `select` wrote the table, for someone to fill in."""
    return key_of(BY_CHANCE) in table.keys


def choose_columns(
    table: Table, flags: LabelOptions, optional: bool = False, subfolders: bool = False
) -> tuple[list[int], int | None]:
    """Return the label columns and the group column, or refuse an ambiguous table.

    With `optional`, labels need a title that says so. `subfolders` is whether those offer classes.
    """
    group = None
    if flags.group_column is not None and not _is_none(table, flags.group_column):
        group = table.column(flags.group_column, "--group-column")
    free = [i for i in range(len(table.columns)) if i not in table.taken and i != group]
    groups = [i for i in free if GROUP_TITLE.fullmatch(table.keys[i])]

    if flags.label_column is not None:
        labels = _named_columns(table, flags.label_column)
    else:
        labels = [i for i in free if table.keys[i] in _USUAL_TITLES]
        labels = labels or [i for i in free if table.keys[i] in LABEL_TITLES]
        if len(labels) > 1:
            raise _ambiguous(table, labels)
        if not labels and (flags.multi_label or not optional):
            # A table with no other column may well be one of kinds of scene or lesion.
            rest = [i for i in free if i not in groups or _is_marks(table, i)]
            groups = [i for i in groups if i not in rest]
            rest = rest or (free if group is None else [])
            unlikely = _NO_LABEL_TITLE.fullmatch
            if flags.task != "regression" or len(rest) > 1:  # a height may well be the target
                rest = [i for i in rest if not unlikely(table.keys[i])]
            labels = _labels_by_content(table, rest, flags.multi_label)
            require(labels or group is not None, f"{table.name} has no labels beside the images.")
            if labels and subfolders and (group is not None or groups):
                raise _ambiguous(table, labels, ", or none to take the classes from the subfolders")

    if flags.group_column is None:
        groups = [i for i in groups if i not in labels and _repeats(table, i)]
        require(
            len(groups) < 2,
            f"Which column of {table.name} holds the groups, whose images must stay on one side of "
            f"a split? Give --group-column one of {table.listed(groups)}, or none.",
        )
        group = groups[0] if groups else None
    return labels, group


def _is_none(table: Table, name: str) -> bool:
    return key_of(str(name)) in ("none", "") and name not in filter(None, table.titles)


def _named_columns(table: Table, name: str) -> list[int]:
    """Return the columns that `--label-column` names: one, or several as in `a,b,c` and `a:c`."""
    if _is_none(table, name):
        return []
    if name in table.titles:
        return [table.column(name, "--label-column")]
    spans = [
        [table.column(end, "--label-column") for end in span.split(":")]
        for span in str(name).split(",")
    ]
    return sorted({i for ends in spans for i in range(min(ends), max(ends) + 1)})


def _labels_by_content(table: Table, free: list[int], multi_label: bool | None) -> list[int]:
    values = {i: set(table.columns[i]) - cells.NOTHING for i in free}
    free = [i for i in free if values[i] or table.titles[i]]
    filled = [i for i in free if values[i]]
    marks = [i for i in free if _is_marks(table, i)]
    if len(set(marks) & set(filled)) > 1:
        # Any other column of a few values could be the labels as well.
        if all(2 * len(values[i]) > len(table.lines) for i in filled if i not in marks):
            return marks
    elif len(filled) == 1:
        # Beside an empty column, numbers are likelier to be measurements.
        if len(free) == 1 or not all(map(cells.is_number, values[filled[0]])):
            return filled
    elif not filled or (multi_label and not any(table.titles)):
        return filled
    raise _ambiguous(table, free, ", or several as in 2,3,4 or 2:4")


def _is_marks(table: Table, column: int) -> bool:
    return cells.are_marks(set(table.columns[column]))


def _repeats(table: Table, column: int) -> bool:
    """Return whether some different images, but not all, share a value in `column`."""
    names = table.columns[table.taken[0]] if table.taken else table.files
    by_image = dict(zip(names, table.columns[column], strict=True))
    counts = Counter(value for value in by_image.values() if value not in cells.NOTHING)
    distinct = {cells.tidy(value).casefold() for value in counts}
    return 1 < len(distinct) < counts.total()


def _ambiguous(table: Table, columns: list[int], more: str = "") -> InputError:
    return InputError(
        f"Which column of {table.name} holds the labels? Give --label-column one of "
        f"{table.listed(columns)}{more}."
    )
