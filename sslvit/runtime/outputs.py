"""A command's output file may replace an earlier output of its kind, and nothing else."""

import csv
import json
import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sslvit.errors import require
from sslvit.runtime import storage
from sslvit.runtime.run_folder import RunFolder

PREDICTION_COLUMNS = ["key", "class", "confidence"]
PICTURE_MAKER = "sslvit probe"


def check_scores(path: Path) -> None:
    _check(path, "score", lambda: {"samples", "precision"} <= set(json.loads(path.read_bytes())))


def check_features(path: Path) -> None:
    def is_ours() -> bool:
        with zipfile.ZipFile(path) as archive:
            names = {name.removesuffix(".npy") for name in archive.namelist()}
        return names - {"labels", "classes", "unreadable", "patches", "groups"} == {
            "features",
            "keys",
        }

    _check(path, "file of features", is_ours)


def check_predictions(path: Path) -> None:
    def is_ours() -> bool:
        with path.open(encoding="utf-8", newline="") as stream:
            rows, usual = csv.reader(stream), len(PREDICTION_COLUMNS)
            titles = next(rows, [])
            if titles[:usual] != PREDICTION_COLUMNS or len(titles) == usual:
                return titles == PREDICTION_COLUMNS
            # More columns are probabilities, which an unreadable image lacks, or the user's.
            more = next((row[usual:] for row in rows if any(row[usual:])), [""])
        return all(re.fullmatch(r"[01]\.\d{6}", cell) for cell in more)

    _check(path, "table of predictions", is_ours)


def check_pictures(path: Path) -> None:
    require(path.suffix.lower() == ".png", f"The pictures are a PNG file, so end {path} in .png.")

    def is_ours() -> bool:
        with path.open("rb") as stream:
            return b"Software\0" + PICTURE_MAKER.encode() in stream.read(200)

    _check(path, "picture of masks", is_ours)


def _check(path: Path, kind: str, is_ours: Callable[[], bool]) -> None:
    real = path.resolve()
    for run in map(RunFolder, real.parents):
        in_its_place = any(real.is_relative_to(part) for part in (run.marker, *run.parts))
        require(
            not (run.marker.is_file() and in_its_place),
            f"{path} is part of the run {run.path}, so it is not replaced. Choose another name.",
        )
    storage.check_writable(path)
    replaceable = not path.exists()
    with suppress(OSError, ValueError, TypeError, csv.Error, zipfile.BadZipFile):
        if path.is_file():
            replaceable = path.stat().st_size == 0 or is_ours()
    require(
        replaceable,
        f"{path} exists and is no {kind} from sslvit, so it is not replaced. Choose another name.",
    )
