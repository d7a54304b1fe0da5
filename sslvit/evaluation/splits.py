"""Folds and splits by scikit-learn's splitters: classes in proportion, and every group whole."""

import warnings
from fractions import Fraction

import numpy as np
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, StratifiedKFold

from sslvit.data.loading.order import Ints
from sslvit.errors import some_of
from sslvit.evaluation.labels import Labelled
from sslvit.runtime.console import warn
from sslvit.tasks.classification import Classification
from sslvit.tasks.tags import Tags

FOLDS = 5
NEVER = -1  # the fold of an image that is not held out
_MOST_CELLS = 20_000_000  # groups times classes, which the stratified splitter tabulates


def folds(strata: Ints, groups: Ints, count: int = FOLDS) -> Ints:
    """Each image's fold. The groups' numbers are their random order. A lone group gets fold 0."""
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


def for_tuning(train: Labelled, rows_per_image: float = 1, enough: int = 5000) -> Ints:
    """Folds until `enough` rows are held out. None holds out all that there is of a class."""
    strata = train.strata
    fold = folds(strata, train.groups)
    fold[_spread(strata, fold)[strata] == 1] = NEVER
    numbers, sizes = np.unique(fold[fold != NEVER], return_counts=True)
    used = numbers[(sizes.cumsum() - sizes) * rows_per_image < enough]
    return np.where(np.isin(fold, used), np.searchsorted(used, fold), NEVER)


def held_out(strata: Ints, groups: Ints, share: float) -> np.ndarray:
    """True for about that share of the images, but never for all that there is of a class."""
    wanted = Fraction(share).limit_denominator(100 if min(share, 1 - share) < 0.1 else 20)
    fold = folds(
        strata, groups, wanted.denominator if 0 < wanted < 1 else round(1 / min(share, 1 - share))
    )
    count = fold.max() + 1
    taken = np.clip(round(share * count), 1, count - 1)
    val = np.isin(fold, np.arange(taken) * count // max(taken, 1))
    for stratum in np.setdiff1d(strata[val], strata[~val]):
        val[groups == groups[strata == stratum].min()] = False
    return val


def warn_of_lone_classes(train: Labelled) -> None:
    task, images, outputs = train.task, np.arange(len(train)), train.strata
    if isinstance(task, Tags):
        images, outputs = task.targets(train.labels).numpy().nonzero()
    elif not isinstance(task, Classification):
        return
    groups_of_class = _spread(outputs, train.groups[images])
    if lone := [task.outputs[i] for i in np.flatnonzero(groups_of_class == 1)]:
        warn(
            f"{'Tags' if isinstance(task, Tags) else 'Classes'} with only one image or group are "
            f"never learned when it is held out, and count as wrong: {some_of(lone)}."
        )


def _spread(classes: Ints, places: Ints) -> Ints:
    """For each class, how many different folds or groups it is in."""
    return np.bincount(np.unique(np.stack([classes, places]), axis=1)[0])
