"""The table that `sslvit predict` writes."""

import csv
import re
from pathlib import Path

from sslvit.runtime import storage
from sslvit.runtime.outputs import PREDICTION_COLUMNS

Prediction = tuple[str, str, float]  # key, class name, confidence


def write_csv(path: Path, predictions: list[Prediction]) -> None:
    with (
        storage.new_file(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream,
    ):
        writer = csv.writer(stream)
        writer.writerow(PREDICTION_COLUMNS)
        writer.writerows(
            [_text(key), _text(name), f"{sure:.4f}"] for key, name, sure in predictions
        )


def _text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if re.match(r"\s*[=+@-]", cell) and not re.fullmatch(r"-?\d+", cell) else cell
