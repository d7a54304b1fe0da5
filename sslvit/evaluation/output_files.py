"""The files that `predict` and `embed` write."""

import csv
import math
import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image

from sslvit.data.images.files import is_image_name
from sslvit.data.labels.tables.cells import escape
from sslvit.evaluation.pictures import are_colours, colours
from sslvit.evaluation.predictions import Prediction
from sslvit.features.row_file import RowFile
from sslvit.runtime import outputs, storage

_VALUES_AT_ONCE = 1 << 22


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


def write_masks(out: Path, predictions: Iterable[Prediction], classes: Sequence[str]) -> int:
    """Write masks with the values or colours of those that were packed, and return how many."""
    numbered, taken = not are_colours(classes), set[str]()
    numbers = map(int, classes) if all(map(str.isdecimal, classes)) else range(len(classes))
    values = np.array(list(numbers)) if numbered else colours(classes)
    values = values.astype(np.uint8 if values.max() < 256 else np.uint16)
    palette = np.zeros((256, 3), np.uint8)
    if numbered and values.dtype == np.uint8:  # to look at: the values alone are nearly black
        palette[values] = colours(classes)
    with storage.new_folder(out) as folder:
        for key, mask, _ in predictions:
            if mask is not None:
                picture, path = Image.fromarray(values[mask]), folder / _file_name(key, taken)
                if picture.mode == "L":
                    picture.putpalette(palette.tobytes())
                path.parent.mkdir(parents=True, exist_ok=True)
                picture.save(path)
    return len(taken)


def _file_name(key: str, taken: set[str]) -> str:
    """Return a new name that stays inside the folder, whatever a tar calls the image."""
    stem = key.rpartition(".")[0] if is_image_name(key) else key
    stem = "/".join(part for part in stem.split("/") if part.strip("."))
    name, number = f"{stem}.png", len(taken)
    while name.casefold() in taken:
        name, number = f"{stem}-{number}.png", number + 1
    taken.add(name.casefold())
    return name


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
