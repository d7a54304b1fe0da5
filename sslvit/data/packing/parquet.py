"""Images in Parquet files, as the Hugging Face hub stores them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sslvit.data.images.formats.base import optional
from sslvit.data.packing.listing import Entry, Listing
from sslvit.data.packing.notes import Notes
from sslvit.data.packing.tables import labelling
from sslvit.data.packing.tables.columns import LABEL_TITLES, Asked, choose
from sslvit.data.packing.tables.reading import text_of
from sslvit.data.packing.tables.table import Table, key_of
from sslvit.errors import InputError, require, some_of

_ROWS_AT_ONCE = 64


def add_rows(listing: Listing, names: list[str], asked: Asked | None, notes: Notes) -> None:
    """With `asked`, the labels and groups come from the files' own columns."""
    files = [listing.root / name for name in names]
    if asked:  # first, so that a question about them comes before the long work
        table = _other_columns(files, asked.label_column)
        labels, group = choose(table, asked, optional=True)
    for number, (file, name) in enumerate(zip(files, names, strict=True)):
        listing.add(_unpack(file, name, listing.scratch / f"parquet-{number}"))
    if asked:
        is_test_set = not any(any(table.columns[i]) for i in labels)
        labelling.apply(listing, table, [] if is_test_set else labels, group, asked, notes)


def _unpack(file: Path, name: str, scratch: Path) -> Iterator[Entry]:
    """Writes each row's image to the scratch folder. `name` is the file's, within the dataset."""
    scratch.mkdir()
    with _opened(file) as (pyarrow, table):
        image = _image_column(pyarrow, table.schema_arrow, file)
        batches = table.iter_batches(_ROWS_AT_ONCE, columns=[image])
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            cell = row[image] if isinstance(row[image], dict) else {"bytes": row[image]}
            staged = scratch / str(number)
            staged.write_bytes(cell["bytes"] or b"")
            origin = {"parquet": name, "row": number}
            yield Entry(cell.get("path") or f"{name}#row={number}", None, str(staged), origin)


def _other_columns(files: list[Path], label_column: str | None) -> Table:
    """Those that may hold labels or groups, with a row for each image of `_unpack`."""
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
    pyarrow, parquet = (
        optional(module, "pyarrow", "Parquet") for module in ("pyarrow", "pyarrow.parquet")
    )
    try:
        yield pyarrow, parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    except pyarrow.ArrowException as error:
        raise InputError(f"Cannot read {file} as Parquet: {error}. Fetch it again.") from None


def _image_column(pyarrow: Any, schema: Any, file: Path) -> str:
    def holds_bytes(kind: Any) -> bool:
        if pyarrow.types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return pyarrow.types.is_binary(kind) or pyarrow.types.is_large_binary(kind)

    found = [column.name for column in schema if holds_bytes(column.type)]
    found = [name for name in found if name.lower() in ("image", "img")] or found
    require(
        len(found) == 1,
        f"{file} must have one column of images, or one titled image. Its columns are "
        f"{', '.join(schema.names)}.",
    )
    return found[0]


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
