"""Images in Parquet files, as the Hugging Face hub stores them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sslvit.data.images.formats.base import optional
from sslvit.data.packing.listing import Entry
from sslvit.errors import InputError, require

_LABEL_TITLES = ("label", "labels", "class", "category", "target", "fine_label")
_ROWS_AT_ONCE = 64


def unpack(file: Path, name: str, scratch: Path, label_column: str | None) -> Iterator[Entry]:
    """Writes each row's image to the scratch folder. `name` is the file's, within the dataset."""
    pyarrow, parquet = (
        optional(module, "pyarrow", "Parquet") for module in ("pyarrow", "pyarrow.parquet")
    )
    scratch.mkdir()
    try:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        schema = table.schema_arrow
        image, label = (
            _image_column(pyarrow, schema, file),
            _label_column(schema, label_column, file),
        )
        names = _class_names(schema, label)
        batches = table.iter_batches(_ROWS_AT_ONCE, columns=[image, *[label] * bool(label)])
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            cell = row[image] if isinstance(row[image], dict) else {"bytes": row[image]}
            staged = scratch / str(number)
            staged.write_bytes(cell["bytes"] or b"")
            origin = {"parquet": name, "row": number}
            key = cell.get("path") or f"{name}#row={number}"
            yield Entry(key, _class(row.get(label), names, file), str(staged), origin)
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


def _label_column(schema: Any, asked: str | None, file: Path) -> str | None:
    titles = (asked.strip().lower(),) if asked else _LABEL_TITLES
    found = [name for name in schema.names if name.lower() in titles]
    require(
        len(found) == 1 or not (found or asked),
        f"Which column of {file} holds the labels? Give --label-column one of "
        f"{', '.join(schema.names)}.",
    )
    return found[0] if found else None


def _class_names(schema: Any, column: str | None) -> list[str]:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    feature = features.get("features", {}).get(column)
    return feature.get("names", []) if isinstance(feature, dict) else []


def _class(value: Any, names: list[str], file: Path) -> str | None:
    require(
        not isinstance(value, list | dict | bytes),
        f"The labels in {file} are no single values. Name another column with --label-column.",
    )
    if isinstance(value, float):
        value = int(value) if value.is_integer() else None if value != value else value
    if value in (None, "", -1):
        return None
    return names[value] if isinstance(value, int) and 0 <= value < len(names) else str(value)
