"""Which labels are fitted to and which are scored: train and val, or else cross-validation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sslvit.data.loading.order import Ints
from sslvit.data.sources.source import Source
from sslvit.errors import require
from sslvit.evaluation import splits
from sslvit.evaluation.examples import Examples
from sslvit.evaluation.labels import LabelBudget, Labelled
from sslvit.evaluation.leaks import Leaks, group_duplicates, remove_leaks
from sslvit.features.extraction import Extractor
from sslvit.runtime.console import say
from sslvit.tasks.score import Score

# Fits to train `Examples`, and returns K sets of predictions [K, N, ...] for val `Examples`.
# K is 1 for a probe, and for k-NN the number of its values of k.
FitPredict = Callable[[Any, Any], Tensor]


@dataclass(frozen=True)
class Folds:
    """The features of an `EvalSplit`. With a val set there is one fold."""

    train: Examples
    val: Examples  # in cross-validation, those of train that some fold holds out
    fold_of: Ints | None = None  # in cross-validation, for each of train
    budget: LabelBudget = field(default_factory=LabelBudget)

    def __iter__(self) -> Iterator[tuple[Ints, Ints]]:
        """Yield each fold's samples of `train`, and its samples of `val`."""
        labelled = self.train.labelled
        if self.fold_of is None:
            yield labelled.stratified_samples(self.budget), np.arange(len(self.val.labelled))
            return
        of_val = self.fold_of[self.fold_of != splits.NEVER]
        for fold in range(self.fold_of.max() + 1):
            rest = np.flatnonzero(self.fold_of != fold)
            used = rest[labelled.subset(rest).stratified_samples(self.budget)]
            yield used, np.flatnonzero(of_val == fold)

    def train_sizes(self) -> list[int]:
        return [len(train) for train, _ in self]

    def predict(self, method: FitPredict) -> Tensor:
        """Return every val image's predictions [K, N, ...], from the fold that held it out."""
        folds = list(self)
        found = [method(self.train.subset(train), self.val.subset(val)) for train, val in folds]
        return torch.cat(found, dim=1)[:, np.concatenate([val for _, val in folds]).argsort()]

    def score(self, predictions: Tensor) -> Score:
        sizes, crossed = self.train_sizes(), self.fold_of is not None
        return replace(
            self.val.labelled.score(predictions),
            folds=len(sizes) if crossed else None,
            train_samples=round(sum(sizes) / len(sizes)),
            unreadable={
                "train": self.train.unreadable,
                "val": [] if crossed else self.val.unreadable,
            },
        )


@dataclass(frozen=True)
class EvalSplit:
    train: Labelled
    val: Labelled | None  # None cross-validates
    fraction: float = 1.0  # of train's labels
    leaks: Leaks = field(default_factory=Leaks)  # that `without_leaks` has found
    whole: Source | None = None  # the dataset of `train`, with its unlabelled images

    def __post_init__(self) -> None:
        self.train.stratified_samples(LabelBudget(self.fraction))  # refuses a bad one early
        if self.val is None:
            _require_groups(self.train)

    def without_leaks(self, extractor: Extractor, keep: bool = False) -> "EvalSplit":
        """Drop the val images that leak from train, or for folds, put duplicates in one group.

        With `keep`, val images are only counted. Folds keep groups and duplicates whole anyway.
        """
        train = self.train
        if self.val:
            val, leaks = remove_leaks(train.source, self.val, extractor, keep)
            require(
                val,
                f"Every image of {self.val.source.name} copies one of {train.source.name} or "
                "shares its group. Leave out --val to cross-validate, or use sslvit split. To "
                "score them all the same, add --keep-leaks.",
            )
            return replace(self, val=val, leaks=leaks)
        whole = " Groups stay whole." if train.group_count else ""
        say(f"Without --val, each fold of {train.source.name} is held out in turn.{whole}")
        groups, leaks = group_duplicates(train.source, train.groups, extractor)
        grouped = replace(self, train=replace(train, groups=groups), leaks=leaks)
        splits.report_lone_classes(grouped.train)
        return grouped

    def folds(self, embed: Callable[[Labelled], Examples]) -> Folds:
        if self.val:
            return Folds(embed(self.train.fraction(self.fraction)), embed(self.val))
        train = embed(self.train)
        _require_groups(train.labelled)
        fold_of = splits.for_scoring(train.labelled)
        val = train.subset(np.flatnonzero(fold_of != splits.NEVER))
        return Folds(train, val, fold_of, LabelBudget(self.fraction))


def _require_groups(train: Labelled) -> None:
    require(
        len(np.unique(train.groups)) > 1,
        f"The images of {train.source.name} are all one group or one picture, so none can be held "
        "out. Give other images as --val.",
    )
