"""The table that `sslvit predict` writes."""

import csv
from pathlib import Path

from sslvit.data.packing.spreadsheet import escape
from sslvit.runtime import storage
from sslvit.runtime.outputs import PREDICTION_COLUMNS

Prediction = tuple[str, str, float]  # key, class name, confidence


def write_csv(path: Path, predictions: list[Prediction]) -> None:
    with (
        storage.new_file(path) as partial,
        partial.open("w", encoding="utf-8", newline="") as stream,
    ):
        writer = csv.writer(stream)
        writer.writerow(PREDICTION_COLUMNS)
        for key, name, confidence in predictions:
            writer.writerow([escape(key), escape(name), f"{confidence:.4f}"])
