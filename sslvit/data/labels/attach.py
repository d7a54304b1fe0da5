"""Gives any source the labels of tables and masks, with the same result as packing it with them."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from sslvit.data.labels import masking
from sslvit.data.labels.options import KINDS, LabelOptions
from sslvit.data.labels.tables import labelling, numbers
from sslvit.data.labels.tables.finder import Finder
from sslvit.data.labels.tables.labelling import TableLabels
from sslvit.data.labels.tables.layout import NamesNoImage
from sslvit.data.labels.tables.sheets import UnfilledSheet
from sslvit.data.sources.folder import ImageFolder
from sslvit.data.sources.source import Relabelled, Source
from sslvit.data.targets import UNLABELLED, Targets, sort_classes
from sslvit.errors import InputError, require
from sslvit.runtime.console import say

_COMPARED = 16  # pairs of images that one row names, to see whether they are one picture


def with_labels(
    sources: Sequence[Source],
    options: LabelOptions,
    expected: Sequence[str] = (),
    required: bool = True,
) -> list[Source]:
    """Return a command's datasets with the labels that its flags name.

    A table serves every dataset whose images it names. Any other keeps its own labels.

    Args:
        expected: The titles of the label columns to take, if the table has them all.
        required: Whether every dataset must end up with labels, once a table is given.
    """
    options = options.checked()
    tables = _read_tables(sources, options, expected, required)
    masks = masking.targets_of(sources, options) if options.masks else [None] * len(sources)
    labelled = []
    for source, table, targets in zip(sources, tables, masks, strict=True):
        if table and table.kind:
            targets = _targets(source, table)
        if options.task and (given := targets or source.targets()).names:
            targets = given if given.kind == KINDS[options.task] else _as_task(given, options.task)
        if targets and table and table.kind and table.by_chance is not None:
            targets = replace(targets, by_chance=np.isin(range(len(source)), [*table.by_chance]))
        groups = None
        if table and table.groups:
            groups = [table.groups.get(sample, "") for sample in range(len(source))]
        changed = targets or groups
        labelled.append(
            Relabelled(source, targets or source.targets(), groups) if changed else source
        )
    return labelled


def with_groups(source: Source, options: LabelOptions) -> Source:
    """Return a dataset with any groups that its own table or the named ones give its images."""
    options = replace(options.checked(), label_column="none", task=None, multi_label=None)
    finder, groups = _finder(source), dict[int, str]()
    own = source.metadata if isinstance(source, ImageFolder) else None
    for path in filter(None, [own, *options.tables]):
        with suppress(InputError):  # it names none of these images, or has no groups
            table = labelling.read(path, finder, options, subfolders=True)
            groups |= table.groups or next(iter(table.spare_groups.values()), {})
    names = [groups.get(sample, "") for sample in range(len(source))]
    return Relabelled(source, source.targets(), names) if groups else source


def _read_tables(
    sources: Sequence[Source], options: LabelOptions, expected: Sequence[str], required: bool
) -> list[TableLabels | None]:
    """Return what all the tables say of each source. Refuse a table that serves none."""
    if not options.tables:
        found = [_read_metadata(source, options, expected) for source in sources]
        labelling.reconcile([table for table in found if table])
        if not any(found):
            options.refuse_column_flags()
        return found
    finders = list(map(_finder, sources))
    parts: list[list[TableLabels]] = [[] for _ in sources]
    misses: dict[int, InputError] = {}
    unfilled: list[UnfilledSheet] = []
    for path in options.tables:
        served: dict[int, TableLabels] = {}
        skipped = len(unfilled)
        for number, (source, finder) in enumerate(zip(sources, finders, strict=True)):
            try:
                subfolders = len(source.classes) > 1
                served[number] = table = labelling.read(path, finder, options, subfolders, expected)
            except (NamesNoImage, UnfilledSheet) as error:
                misses[number] = error
                unfilled += [error] if isinstance(error, UnfilledSheet) else []
                continue
            if table.kind and not options.task:  # so that every part is read alike
                task = {"numbers": "regression", "classes": "classes or tags"}.get(table.kind)
                options = replace(options, task=task)
        if not served and len(unfilled) == skipped:
            raise misses[0]
        for (a, one), (b, other) in itertools.permutations(list(served.items()), 2):
            shared = sorted(one.files.keys() & other.files.keys())
            if shared and one.depth < other.depth:  # rows such as train/1.jpg are not about test/
                misses[a] = NamesNoImage(f"The rows of {path} are not about {sources[a].name}.")
                del served[a]
            elif one.depth == other.depth:
                _check_same_images(path, shared, (sources[a], one), (sources[b], other))
        for number, table in served.items():
            parts[number].append(table)
    tables = [table for each in parts for table in each]
    for sheet in unfilled:
        cure = "If a spreadsheet shows it as one column, split that at the commas first."
        require(any(table.kind for table in tables), f"{sheet} {cure}")
        say(f"{sheet} It is left out.")
    require(
        (options.group_column or "none").lower() == "none" or any(each.groups for each in tables),
        f"None of the tables has the column {options.group_column} that --group-column names.",
    )
    labelling.reconcile(tables)
    for number, source in enumerate(sources):
        if required and not (parts[number] or options.masks or source.targets().names):
            raise misses[number]
    return [labelling.join(each, finder) for each, finder in zip(parts, finders, strict=True)]


def _finder(source: Source) -> Finder:
    root = source.root if isinstance(source, ImageFolder) else Path(source.name)
    return Finder(source.keys(), root)


def _read_metadata(
    source: Source, options: LabelOptions, expected: Sequence[str]
) -> TableLabels | None:
    if isinstance(source, ImageFolder) and source.metadata and not options.masks:
        return labelling.read_metadata(source.metadata, _finder(source), options, expected)
    return None


def _check_same_images(path: Path, lines: list[int], *sides: tuple[Source, TableLabels]) -> None:
    """Refuse a row that fits different images, as `1.jpg` does in both train/ and test/."""
    (first, table), (second, _) = sides
    for line in lines[:_COMPARED]:
        require(
            len({source.read(its.files[line]) for source, its in sides}) == 1,
            f"Line {line} of {path} fits {first.key(table.files[line])} in both {first.name} and "
            f"{second.name}, which are different images. Write each one's folder before its name, "
            "or pack each folder with its own table.",
        )


def _targets(source: Source, table: TableLabels) -> Targets:
    stored = [table.labels.get(sample, "") for sample in range(len(source))]
    if table.kind == "numbers":
        return Targets.from_numbers(source.name, stored)
    classes = sort_classes(set(table.labels.values()))
    number = {name: i for i, name in enumerate(classes)}
    labels = np.array([number.get(name, UNLABELLED) for name in stored], np.int64)
    return Targets.from_labels(source.name, classes, labels)


def _as_task(targets: Targets, task: str) -> Targets:
    """Read a dataset's own labels as another task's, where that is possible."""
    change = targets.kind, task
    if change == ("classes", "regression"):
        where = f"the classes of {targets.origin}"
        values = numbers.parse_column(targets.names, where, lines=None)[targets.values, None]
        known = targets.known & ~np.isnan(values[:, 0])
        return Targets(targets.origin, "numbers", ["label"], values, known)
    if change == ("classes", "tags"):
        marks = targets.values[:, None] == np.arange(len(targets.names))
        return replace(targets, kind="tags", values=marks)
    if change == ("numbers", "class") and len(targets.names) == 1:
        distinct = np.unique(targets.values[targets.known])
        labels = np.where(
            targets.known, np.searchsorted(distinct, targets.values[:, 0]), UNLABELLED
        )
        return Targets.from_labels(targets.origin, [f"{x:.15g}" for x in distinct], labels)
    raise InputError(
        f"{targets.origin} is labelled with {targets.kind}, which --task {task} cannot take. Leave "
        "that out, or give other labels with --labels or --masks."
    )
