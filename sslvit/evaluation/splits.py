"""Folds and splits by scikit-learn's splitters: classes in proportion, and every group whole."""

import warnings
from fractions import Fraction

import numpy as np

from sslvit.data.loading.order import Ints
from sslvit.errors import some_of
from sslvit.evaluation.labels import Labelled
from sslvit.runtime.console import say, warn

FOLDS = 5
NEVER = -1  # the fold of an image that is not held out
_TOLERANCE = 0.1  # of the share that is to be held out
_MOST_CELLS = 20_000_000  # groups times classes, which the stratified splitter tabulates


def folds(strata: Ints, groups: Ints, count: int = FOLDS) -> Ints:
    """Return each image's fold [N], taking groups in the order of their (random) numbers."""
    from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, StratifiedKFold

    order, group = groups.argsort(kind="stable"), np.unique(groups, return_inverse=True)[1]
    distinct = group.max() + 1
    count, fold = min(count, distinct), np.zeros(len(groups), np.int64)
    if count < 2:
        return fold
    if np.bincount(strata).max() < count:  # the splitters refuse that, so they are dealt in turn
        classes = np.zeros(distinct, np.int64)
        np.maximum.at(classes, group, strata)
        return classes.argsort(kind="stable").argsort()[group] % count
    if distinct == len(groups):
        splitter = StratifiedKFold(count)
    elif distinct * len(np.unique(strata)) <= _MOST_CELLS:
        splitter = StratifiedGroupKFold(count)
    else:
        splitter = GroupKFold(count)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of small classes
        for number, (_, held) in enumerate(splitter.split(order, strata[order], groups[order])):
            fold[order[held]] = number
    return np.unique(fold, return_inverse=True)[1]


def for_tuning(train: Labelled, enough: int, rows_per_image: float = 1) -> Ints:
    """Return as many folds as hold out `enough` rows. No fold holds a whole class."""
    strata = train.strata
    fold = folds(strata, train.groups)
    fold[_places_per_class(strata, fold)[strata] == 1] = NEVER
    numbers, sizes = np.unique(fold[fold != NEVER], return_counts=True)
    used = numbers[(sizes.cumsum() - sizes) * rows_per_image < enough]
    return np.where(np.isin(fold, used), np.searchsorted(used, fold), NEVER)


def held_out(strata: Ints, groups: Ints, share: float, whole_strata: bool = False) -> np.ndarray:
    """Return a mask [N] of about that share of the images, in whole groups.

    It never takes all that there is of a stratum, unless `whole_strata` allows that to reach the
    share. That suits tags, of which an image's stratum is only the rarest.
    """
    wanted = Fraction(share).limit_denominator(100 if min(share, 1 - share) < 0.1 else 20)
    fold = folds(
        strata, groups, wanted.denominator if 0 < wanted < 1 else round(1 / min(share, 1 - share))
    )
    count = fold.max() + 1
    taken = np.clip(round(share * count), 1, count - 1)
    val = np.isin(fold, np.arange(taken) * count // max(taken, 1))
    for stratum in np.setdiff1d(strata[val], strata[~val]):
        val[groups == groups[strata == stratum].min()] = False
    _correct_size(val, strata, groups, share, whole_strata=False)
    if whole_strata:
        _correct_size(val, strata, groups, share, whole_strata=True)
    return val


def _correct_size(
    val: np.ndarray, strata: Ints, groups: Ints, share: float, whole_strata: bool
) -> None:
    """Move groups in or out of `val` until its size is right: folds of few groups are uneven."""
    wanted, held = share * len(val), int(val.sum())
    tolerance = _TOLERANCE * min(wanted, len(val) - wanted)
    if abs(held - wanted) <= tolerance:
        return
    order, left = groups.argsort(kind="stable"), np.bincount(strata, ~val)
    members = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)

    def may_go(group: Ints) -> bool:
        own, counts = np.unique(strata[group], return_counts=True)
        return len(group) < len(val) - held and (whole_strata or all(left[own] > counts))

    for group in 2 * members:  # twice, as a large group that leaves makes room for small ones
        change = -len(group) if val[group[0]] else len(group)
        closer = abs(held + change - wanted) < abs(held - wanted)
        if closer and abs(held - wanted) > tolerance and (change < 0 or may_go(group)):
            val[group], held = change > 0, held + change
            np.subtract.at(left, strata[group], np.sign(change))
    if not held and (allowed := [group for group in members if may_go(group)]):
        val[min(allowed, key=len)] = True


def for_scoring(train: Labelled, count: int = FOLDS) -> Ints:
    """Return the folds [N] of a cross-validation, which never holds out a whole class."""
    scored = np.flatnonzero(~_in_lone_groups(train)[0])
    fold = np.full(len(train), NEVER)
    fold[scored] = folds(train.strata[scored], train.groups[scored], count)
    return fold


def lone_classes(train: Labelled) -> list[str]:
    """Return the classes that have one image or group, if they leave too few others to score."""
    kept, names = _in_lone_groups(train)
    return [] if kept.any() else names


def report_lone_classes(train: Labelled) -> None:
    kept, names = _in_lone_groups(train)
    lone = f"Only one image or group has the label {some_of(names)}"
    if kept.any():
        say(f"{lone}, so {kept.sum():,} images are always learned from, and never scored.")
    elif names:
        warn(f"{lone}. Cross-validation cannot learn that, so give other images as --val.")


def _in_lone_groups(train: Labelled) -> tuple[np.ndarray, list[str]]:
    """Return which images [N] are in the only group that has some class or tag, and those names.

    None is marked where the others would be too few to stand for the set.
    """
    task, images, outputs = train.task, np.arange(len(train)), train.strata
    if train.targets.kind == "tags":
        images, outputs = train.targets.values.nonzero()
    elif train.targets.kind != "classes":
        return np.zeros(len(train), bool), []
    lone = np.flatnonzero(_places_per_class(outputs, train.groups[images]) == 1)
    kept = np.isin(train.groups, train.groups[images[np.isin(outputs, lone)]])
    enough = kept.mean() <= 0.5 and len(np.unique(train.strata[~kept])) > 1
    return kept & enough, [task.outputs[i] for i in lone]


def _places_per_class(classes: Ints, places: Ints) -> Ints:
    """Return for each class how many different folds or groups it is in."""
    return np.bincount(np.unique(np.stack([classes, places]), axis=1)[0])
