"""Makes plain tables of Label Studio's exports: CSV, JSON-MIN and the full JSON."""

import json
import re
from contextlib import suppress
from urllib.parse import unquote

from sslvit.runtime.storage import Json

# Its own columns, by `key_of` their titles. The first two show that a table is one of its exports.
BOOKKEEPING = (
    "annotationid", "leadtime", "annotator", "id", "createdat", "updatedat", "agreement", "uniqueid"
)  # fmt: skip
_VALUES = "choices", "number", "rating"


def original_name(cell: str) -> str | None:
    """Return the name that an image had before it was uploaded or served, if it was."""
    if served := re.search(r"/data/local-files/?\?d=(.+)", cell):
        return unquote(served[1])
    uploaded = re.search(r"(?:^|/)[0-9a-f]{8}-([^/]+)$", cell)
    return unquote(uploaded[1]) if uploaded else None


def as_uploaded(name: str) -> str:
    """Return a file's name as an upload spells it: with underscores, and without punctuation."""
    return re.sub(r"[^-\w.]", "", name.rpartition("/")[2].strip().replace(" ", "_"))


def plain_cells(column: list[str]) -> list[str]:
    """Unwrap cells such as `{"choices": ["red", "round"]}` and `[{"number": 3.5}]`."""
    values = {cell: value for cell in set(column) if (value := _unwrap(cell)) is not None}
    if not any(isinstance(value, list) and len(value) != 1 for value in values.values()):
        single = {cell: str(v[0] if isinstance(v, list) else v) for cell, v in values.items()}
        return [single.get(cell, cell) for cell in column]
    # Beside several choices, a single one is written as plain text. An empty cell was skipped.
    return [
        json.dumps(values.get(cell, [cell])) if cell and cell != "NA" else "NA" for cell in column
    ]


def flatten_task(task: Json) -> Json:
    """Return a task of the full JSON export as one row, by its latest annotation."""
    if not (isinstance(task.get("data"), dict) and isinstance(task.get("annotations"), list)):
        return task
    done = [each for each in task["annotations"] if not each.get("was_cancelled")]
    results = done[-1].get("result", []) if done else []
    return task["data"] | {each["from_name"]: each["value"] for each in results if "value" in each}


def _unwrap(cell: str) -> object:
    if cell.startswith(('{"', '[{"')):
        with suppress(ValueError, StopIteration):
            value = json.loads(cell)
            (value,) = value if isinstance(value, list) else [value]
            return next(value[key] for key in _VALUES if key in value)
    return None
