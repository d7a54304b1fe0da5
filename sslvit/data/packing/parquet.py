"""Reads images and their masks from Parquet files, as the Hugging Face hub stores them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from sslvit.data.images.formats.base import import_optional
from sslvit.data.labels.options import LabelOptions
from sslvit.data.labels.tables import labelling
from sslvit.data.labels.tables.columns import LABEL_TITLES, choose_columns
from sslvit.data.labels.tables.labelling import TableLabels
from sslvit.data.labels.tables.reading import Table, key_of, text_of
from sslvit.data.packing.listing import Entry, Listing
from sslvit.data.sources.mask_names import is_mask_title
from sslvit.errors import InputError, require, some_of
from sslvit.runtime.console import say, warn

_ROWS_AT_ONCE = 64


def add_rows(listing: Listing, names: list[str], flags: LabelOptions) -> TableLabels | None:
    """List each row as an image, with any mask. Without --labels, return the other labels."""
    files = [listing.root / name for name in names]
    # First, so that unclear columns are refused before the slow unpacking.
    images, others = zip(*map(_picture_columns, files), strict=True)
    pictures = {title: readable for columns in others for title, readable in columns.items()}
    named = [title for title in pictures if key_of(title) == key_of(str(flags.label_column or ""))]
    labels: list[int] = []
    if not flags.tables:
        flags = replace(flags, label_column="none") if named else flags
        table = _other_columns(files, flags.label_column)
        labels, group = choose_columns(table, flags, optional=True)
    mask = _mask_column(pictures, named, flags, has_labels=bool(labels or flags.tables))
    for number, (file, name) in enumerate(zip(files, names, strict=True)):
        scratch = listing.scratch / f"parquet-{number}"
        its_mask = mask if mask in others[number] else None
        listing.add(_unpack(file, name, images[number], its_mask, scratch, listing.raw_masks))
    if flags.tables:
        return None
    is_test_set = not any(any(table.columns[i]) for i in labels)
    return labelling.interpret(
        table, [] if is_test_set or mask else labels, group, flags, listing.in_order()
    )


def _mask_column(
    pictures: dict[str, bool], named: list[str], flags: LabelOptions, has_labels: bool
) -> str | None:
    """Return the column of masks to pack, if any, and warn of the pictures that are left out."""
    readable = [title for title in pictures if pictures[title]]
    chosen, asked = named, flags.task == "segmentation"
    if not named and flags.label_column is None and (asked or not (has_labels or flags.task)):
        chosen = [title for title in readable if is_mask_title(title)] or readable * asked
    require(
        len(chosen) < 2,
        f"Which column holds the masks? Give --label-column one of {some_of(chosen)}, or none.",
    )
    require(
        set(chosen) <= set(readable),
        f"Column {some_of(chosen)} holds lists, and sslvit reads a mask as one image file for "
        "each row. Save the masks as PNG.",
    )
    left_out = [title for title in pictures if title not in chosen]
    if chosen:
        say(f"Masks from the Parquet column {chosen[0]}.")
    if left_out and flags.label_column != "none":
        warn(
            f"Parquet columns that are left out: {some_of(left_out)}. If one holds masks as "
            "image files, name it with --label-column."
        )
    return chosen[0] if chosen else None


def _unpack(
    file: Path, name: str, image: str, mask: str | None, scratch: Path, masks: Path
) -> Iterator[Entry]:
    """Stage each row's image in `scratch` and its mask in `masks`. `name` is the file's own."""
    scratch.mkdir()
    (masks / name).parent.mkdir(parents=True, exist_ok=True)
    with _opened(file) as (_, table):
        batches = table.iter_batches(_ROWS_AT_ONCE, columns=[image, mask] if mask else [image])
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            cells = {key: c if isinstance(c, dict) else {"bytes": c} for key, c in row.items()}
            staged, place = scratch / str(number), f"{name}#row={number}"
            staged.write_bytes(cells[image]["bytes"] or b"")
            origin = {"parquet": name, "row": number}
            entry = Entry(cells[image].get("path") or place, None, str(staged), origin)
            if mask and any(cells[mask].values()):  # a test set has none
                (masks / place).write_bytes(cells[mask]["bytes"] or b"")
                entry = entry._replace(mask=place)
            yield entry


def _other_columns(files: list[Path], label_column: str | None) -> Table:
    """Read the columns that may hold labels or groups, with a row for each image."""
    wanted = {key_of(str(label_column))} if label_column else set(LABEL_TITLES)
    columns: dict[str, list[str]] = {}
    count, exact = 0, False
    for file in files:
        with _opened(file) as (pyarrow, table):
            for column in table.schema_arrow:
                kind, is_label = column.type, key_of(column.name) in wanted
                kind = getattr(kind, "value_type", kind) if is_label else kind  # of a list
                if pyarrow.types.is_nested(kind) or "binary" in str(kind):
                    continue
                names = _class_names(table.schema_arrow, column.name)
                exact |= is_label and bool(names)
                values = table.read([column.name])[column.name].to_pylist()
                cells = columns.setdefault(column.name, [])
                cells += [""] * (count - len(cells))
                cells += (_cell(value, names, is_label) for value in values)
            count += table.metadata.num_rows
    filled = [cells + [""] * (count - len(cells)) for cells in columns.values()]
    name = some_of([file.name for file in files], 1)
    return Table(name, list(columns), [*filled], range(1, count + 1), range(count), [], exact)


@contextmanager
def _opened(file: Path) -> Iterator[tuple[Any, Any]]:
    pyarrow = import_optional("pyarrow", "pyarrow", "Parquet")
    parquet = import_optional("pyarrow.parquet", "pyarrow", "Parquet")
    try:
        yield pyarrow, parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    except pyarrow.ArrowException as error:
        raise InputError(f"Cannot read {file} as Parquet: {error}. Fetch it again.") from None


def _picture_columns(file: Path) -> tuple[str, dict[str, bool]]:
    """Return the column of images, and those that may hold masks, with whether they are files."""

    def holds_bytes(kind: Any) -> bool:
        if pyarrow.types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return pyarrow.types.is_binary(kind) or pyarrow.types.is_large_binary(kind)

    with _opened(file) as (pyarrow, table):
        schema = table.schema_arrow
    files = [column.name for column in schema if holds_bytes(column.type)]
    found = [name for name in files if name.lower() in ("image", "img", "pixel_values")]
    found = found or [name for name in files if not is_mask_title(name)] or files
    require(
        len(found) == 1,
        f"{file} must have one column of images, or one titled image. Its columns are "
        f"{', '.join(schema.names)}.",
    )
    lists = [
        column.name
        for column in schema
        if is_mask_title(column.name)
        and pyarrow.types.is_nested(getattr(column.type, "value_type", pyarrow.null()))
    ]
    return found[0], {name: name in files for name in files + lists if name != found[0]}


def _class_names(schema: Any, column: str) -> list[str]:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    feature = features.get("features", {}).get(column)
    feature = feature[0] if isinstance(feature, list) and feature else feature
    return feature.get("feature", feature).get("names", []) if isinstance(feature, dict) else []


def _cell(value: Any, names: list[str], is_label: bool) -> str:
    if isinstance(value, list):
        return text_of([_cell(item, names, is_label) for item in value])
    if value is None or (is_label and value == -1):  # the hub's mark for a test set's labels
        return ""
    return names[value] if isinstance(value, int) and 0 <= value < len(names) else text_of(value)
