"""The tables and arrays that commands write."""

import csv
import io
import math
import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from sslvit.data.labels.tables.cells import escape
from sslvit.evaluation.predictions import Prediction
from sslvit.features.row_file import RowFile
from sslvit.runtime import outputs

_VALUES_AT_ONCE = 1 << 22

Row = Iterable[str | float]


def write_csv(
    path: Path,
    predictions: Iterable[Prediction],
    columns: Sequence[str],
    titles: Sequence[str] = (),
) -> int:
    """Write predictions under `columns`, and any probabilities under `titles`. Return how many."""
    count, digits = 0, ".4f" if ["key", *columns] == outputs.PREDICTION_COLUMNS else ".8g"
    with (
        outputs.new_file(path, outputs.PREDICTIONS) as partial,
        partial.open("w", encoding="utf-8", newline="") as stream,
    ):
        writer = csv.writer(stream)
        writer.writerow(map(escape, ["key", *columns, *titles]))
        for row in predictions:
            own = row[: 1 + len(columns)]
            cells = [
                escape(x) if isinstance(x, str) else "" if x is None else f"{x:{digits}}"
                for x in own
            ]
            writer.writerow(cells + [f"{row[-1][t]:.6f}" if row[-1] else "" for t in titles])
            count += 1
    return count


def write_table(path: Path, kind: str, columns: Sequence[str], rows: Iterable[Row]) -> None:
    """Write CSV. Past ASCII it gets a byte order mark, without which Excel garbles the names."""
    print_table(columns, rows, stream := io.StringIO())
    text = stream.getvalue()
    with outputs.new_file(path, kind) as partial:
        partial.write_bytes(text.encode("ascii" if text.isascii() else "utf-8-sig"))


def print_table(columns: Sequence[str], rows: Iterable[Row], stream: IO[str]) -> None:
    """Write CSV in which no spreadsheet takes a name for a formula."""
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(columns)
    for row in rows:
        writer.writerow(escape(x) if isinstance(x, str) else round(x, 4) for x in row)


def write_npz(path: Path, arrays: dict[str, np.ndarray], patches: "Patches | None") -> None:
    """Write arrays as `np.savez` does, but `patches` only a few images at a time."""
    with outputs.new_file(path, outputs.FEATURES) as partial, zipfile.ZipFile(partial, "w") as npz:
        for name, array in arrays.items():
            with npz.open(f"{name}.npy", "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, array, allow_pickle=False)
        if patches:
            with npz.open("patches.npy", "w", force_zip64=True) as stream:
                patches.write(stream)


class Patches(NamedTuple):
    """Patch features [N, h, w, D] on disk, as the last columns of `rows`."""

    rows: RowFile
    shape: tuple[int, ...]

    def write(self, stream: IO[bytes]) -> None:
        """Write them as a `.npy` file."""
        header = {"descr": "<f4", "fortran_order": False, "shape": self.shape}
        np.lib.format.write_array_header_1_0(stream, header)
        width, step = math.prod(self.shape[1:]), max(1, _VALUES_AT_ONCE // self.rows.width)
        for start in range(0, len(self.rows), step):
            stream.write(self.rows[start : start + step].read()[:, -width:].numpy().tobytes())

    def mapped(self) -> np.ndarray:
        with tempfile.TemporaryFile() as file:  # it has no name for a kill to leave behind
            self.write(file)
            file.flush()
            header = file.tell() - 4 * math.prod(self.shape)
            return np.memmap(file, "<f4", "c", header, self.shape)
