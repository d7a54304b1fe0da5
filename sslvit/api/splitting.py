"""Splitting a dataset so that val is a fair test of train."""

from pathlib import Path
from typing import Unpack

import numpy as np

from sslvit.api.opening import as_options, start_ranks, with_shared_arguments
from sslvit.data.labels.attach import with_labels
from sslvit.data.labels.options import LabelKeywords
from sslvit.data.packing.writing import copy_samples
from sslvit.data.sources.opening import Data, open_data
from sslvit.data.targets import UNLABELLED
from sslvit.errors import require, some_of
from sslvit.evaluation import labels, splits
from sslvit.evaluation.leaks import group_duplicates
from sslvit.evaluation.output_files import print_table
from sslvit.runtime import storage
from sslvit.runtime.console import say, warn


@with_shared_arguments
def split(
    data: Data,
    out: str | Path,
    *,
    val: float = 0.2,
    seed: int = 0,
    **label_options: Unpack[LabelKeywords],
) -> tuple[Path, Path]:
    """Write and return OUT/train and OUT/val. Groups and duplicates stay on one side.

    Args:
        out: A new folder.
        val: The share of the images to hold out, between 0 and 1.
        seed: Decides which.
    """
    require(0 < val < 1, f"--val is the share to hold out, such as 0.2, not {val}.")
    out = Path(out).expanduser()
    with start_ranks("fp32", None) as extractor:
        storage.check_unused(out)
        (source,) = with_labels([open_data(data)], as_options(label_options))
    targets = source.targets()
    strata = labels.strata_of(targets)
    groups = labels.number_groups(source, labels.shuffle_keys(source, seed))
    groups, leaks = group_duplicates(source, groups, extractor)
    one_class_each = targets.kind == "classes"
    held = splits.held_out(strata, groups, val, whole_strata=not one_class_each)
    require(
        held.any(),
        f"Nothing in {source.name} can be held out. That takes two groups, and two images of a "
        "class that are neither of one group nor the same picture.",
    )
    if one_class_each:
        absent = np.setdiff1d(targets.values, [UNLABELLED, *targets.values[held]])
        if names := [targets.names[label] for label in absent]:
            warn(f"Classes with too few images or groups are not in val: {some_of(names)}.")
    with storage.new_folder(out) as folder:
        copy_samples(source, np.flatnonzero(~held), folder / "train")
        scale = open_data(folder / "train").survey(source.value_range)
        copy_samples(source, np.flatnonzero(held), folder / "val", scale)
        if leaks.pairs:
            with (folder / "duplicates.csv").open("w", encoding="utf-8", newline="") as stream:
                print_table(("key", "other"), leaks.pairs, stream)
    for name, side in (("train", ~held), ("val", held)):
        in_groups = f" in {len(np.unique(groups[side])):,} groups" if source.groups() else ""
        say(f"{out / name}: {side.sum():,} images ({side.mean():.0%}){in_groups}")
    return out / "train", out / "val"
