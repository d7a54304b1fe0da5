"""Splitting a dataset so that val is a fair test of train."""

import csv
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from sslvit import tasks
from sslvit.api.opening import preparing
from sslvit.data.packing.copying import copy_samples
from sslvit.data.packing.spreadsheet import escape
from sslvit.data.sources.opening import Data, open_data
from sslvit.data.sources.source import UNLABELLED, Source
from sslvit.errors import require, some_of
from sslvit.evaluation import labels, splits
from sslvit.evaluation.leaks import Leaks, group_duplicates
from sslvit.runtime import storage
from sslvit.runtime.console import say, warn
from sslvit.tasks.classification import Classification


def split(data: Data, out: str | Path, *, val: float = 0.2, seed: int = 0) -> tuple[Path, Path]:
    """Writes and returns OUT/train and OUT/val. Groups and duplicates stay on one side."""
    require(0 < val < 1, f"--val is the share to hold out, such as 0.2, not {val}.")
    out = Path(out).expanduser()
    with preparing("fp32", None) as extractor:
        storage.check_unused(out)
        source = open_data(data)
    strata = _strata(source)
    groups = labels.groups_of(source, labels.draws_of(source, seed))
    groups, leaks = group_duplicates(source, groups, extractor)
    one_class_each = tasks.of_dataset(source) is Classification
    held = splits.held_out(strata, groups, val, whole_strata=not one_class_each)
    require(
        held.any(),
        f"Nothing in {source.name} can be held out. That takes two groups, and two images of a "
        "class that are neither of one group nor the same picture.",
    )
    if one_class_each:
        absent = np.setdiff1d(source.labels(), [UNLABELLED, *source.labels()[held]])
        if names := [source.classes[label] for label in absent]:
            warn(f"Classes with too few images or groups are not in val: {some_of(names)}.")
    with storage.new_folder(out) as folder:
        copy_samples(source, np.flatnonzero(~held), folder / "train")
        scale = open_data(folder / "train").survey(source.value_range)
        copy_samples(source, np.flatnonzero(held), folder / "val", scale)
        if leaks.pairs:
            _list_duplicates(leaks, folder / "duplicates.csv")
    for name, side in (("train", ~held), ("val", held)):
        in_groups = f" in {len(np.unique(groups[side])):,} groups" if source.groups() else ""
        say(f"{out / name}: {side.sum():,} images ({side.mean():.0%}){in_groups}")
    return out / "train", out / "val"


def _list_duplicates(leaks: Leaks, path: Path) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
        csv.writer(stream).writerows([("key", "other"), *(map(escape, p) for p in leaks.pairs)])


def _strata(source: Source) -> NDArray[np.int64]:
    """Images without a label are one more class."""
    numbers = source.labels()
    strata, known = np.zeros(len(source), np.int64), numbers != UNLABELLED
    if len(source.classes) > 1:
        task = tasks.of_dataset(source).of(source)
        strata[known] = task.strata(torch.from_numpy(numbers[known])) + 1
    return strata
