"""Which labels teach and which are scored: train and val, or else each fold of train in turn."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sslvit.data.loading.order import Ints
from sslvit.errors import require
from sslvit.evaluation import splits
from sslvit.evaluation.examples import Examples
from sslvit.evaluation.features import Extractor
from sslvit.evaluation.labels import Few, Labelled
from sslvit.evaluation.leaks import Leaks, group_duplicates, remove_leaks
from sslvit.runtime.console import say

Method = Callable[[Any, Any], Tensor]  # from train and val `Examples` to answers [K, N, ...]


@dataclass(frozen=True)
class Rounds:
    train: Examples
    val: Examples  # in cross-validation, those of train that some fold holds out
    folds: Ints | None = None  # of train
    few: Few = field(default_factory=Few)

    def each(self) -> Iterator[tuple[Ints, Ints]]:
        """The samples that teach, and those that are scored."""
        labelled = self.train.labelled
        if self.folds is None:
            yield labelled.chosen(self.few), np.arange(len(self.val.labelled))
            return
        of_val = self.folds[self.folds != splits.NEVER]
        for fold in range(self.folds.max() + 1):
            rest = np.flatnonzero(self.folds != fold)
            yield rest[labelled.part(rest).chosen(self.few)], np.flatnonzero(of_val == fold)

    def train_sizes(self) -> list[int]:
        return [len(known) for known, _ in self.each()]

    def answers(self, method: Method) -> Tensor:
        """Each val image's, from the round that held it out."""
        rounds = list(self.each())
        found = [method(self.train.part(known), self.val.part(held)) for known, held in rounds]
        return torch.cat(found, dim=1)[:, np.concatenate([held for _, held in rounds]).argsort()]

    def facts(self) -> dict[str, Any]:
        sizes, crossed = self.train_sizes(), self.folds is not None
        unreadable = {"train": self.train.unreadable, "val": [] if crossed else self.val.unreadable}
        facts = {"train_samples": round(sum(sizes) / len(sizes)), "unreadable": unreadable}
        return facts | ({"folds": len(sizes)} if crossed else {})


@dataclass(frozen=True)
class Protocol:
    train: Labelled
    val: Labelled | None
    fraction: float = 1.0  # of the labels that teach
    leaks: Leaks = field(default_factory=Leaks)  # that `without_leaks` has found

    def __post_init__(self) -> None:
        self.train.chosen(Few(self.fraction))  # which refuses a bad one before the long work
        if self.val is None:
            _require_groups(self.train)

    def without_leaks(self, extractor: Extractor, keep: bool = False) -> "Protocol":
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
        whole = " Groups stay whole." if train.is_grouped else ""
        say(f"Without --val, each fold of {train.source.name} is held out in turn.{whole}")
        groups, leaks = group_duplicates(train.source, train.groups, extractor)
        grouped = replace(self, train=replace(train, groups=groups), leaks=leaks)
        splits.tell_of_lone_classes(grouped.train)
        return grouped

    def rounds(self, embed: Callable[[Labelled], Examples]) -> Rounds:
        if self.val:
            return Rounds(embed(self.train.fraction(self.fraction)), embed(self.val))
        train = embed(self.train)
        _require_groups(train.labelled)
        folds = splits.for_scoring(train.labelled)
        return Rounds(
            train, train.part(np.flatnonzero(folds != splits.NEVER)), folds, Few(self.fraction)
        )


def _require_groups(train: Labelled) -> None:
    require(
        len(np.unique(train.groups)) > 1,
        f"The images of {train.source.name} are all one group or one picture, so none can be held "
        "out. Give other images as --val.",
    )
