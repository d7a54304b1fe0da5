"""The labelled samples of a train and a val set, with their classes matched by name."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sslvit import tasks
from sslvit.data.loading.order import Ints
from sslvit.data.sources.source import IGNORED, UNLABELLED, Source
from sslvit.data.sources.subset import Subset
from sslvit.errors import require
from sslvit.runtime import seeds
from sslvit.runtime.console import say
from sslvit.tasks.base import Score, Task
from sslvit.tasks.significance import Evidence


class Few(NamedTuple):
    """How many of the labels to use: a fraction of each class, or so many images of each."""

    fraction: float = 1.0
    shots: int | None = None


@dataclass(frozen=True)
class Labelled:
    source: Source  # every sample of it has a label
    labels: Tensor  # by the task's numbering
    task: Task
    groups: Ints  # a number for each sample. One without a group is a group of its own.
    draws: NDArray[np.uint64]  # from each sample's name: chance, the same however it is stored

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def strata(self) -> Ints:
        return self.task.strata(self.labels)

    @property
    def is_grouped(self) -> bool:
        return len(np.unique(self.groups)) < len(self)

    def chosen(self, few: Few) -> Ints:
        """At least one of each class. Fewer are part of more."""
        require(0 < few.fraction <= 1, "The label fraction must be above 0 and at most 1.")
        if few == Few():
            return np.arange(len(self))
        strata = self.strata
        order, ranks = np.lexsort([self.draws, strata]), np.empty(len(self), dtype=np.int64)
        ranks[order] = np.arange(len(self)) - np.searchsorted(strata[order], strata[order])
        wanted = few.shots or np.maximum(1, np.round(few.fraction * np.bincount(strata)))[strata]
        return np.flatnonzero(ranks < wanted)

    def some(self, count: int) -> Ints:
        """At most so many samples, by chance and in order."""
        return np.sort(self.draws.argsort()[:count])

    def part(self, samples: Ints) -> "Labelled":
        if len(samples) == len(self):
            return self
        source, labels = Subset(self.source, samples), self.labels[samples]
        return Labelled(source, labels, self.task, self.groups[samples], self.draws[samples])

    def fraction(self, fraction: float) -> "Labelled":
        return self.part(self.chosen(Few(fraction)))

    def masks(self, samples: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
        """By the task's numbering."""
        numbers = np.full(IGNORED + 1, IGNORED, np.uint8)
        numbers[: len(self.source.classes)] = _numbers(self.source, self.task)
        return (numbers[mask] for mask in self.source.masks(samples))

    def score(self, answers: Tensor) -> Score:
        figures = self.task.measure(answers, self.labels, self.groups)
        main = {"metric": self.task.metric, "score": figures[self.task.metric]}
        return main | self.counts() | figures

    def counts(self) -> dict[str, int]:
        groups = {"groups": len(np.unique(self.groups))} if self.is_grouped else {}
        return {"samples": len(self)} | groups

    def evidence(self, answers: Tensor) -> Evidence:
        return self.task.evidence(answers, self.labels, self.groups)


def match(
    train: Source, val: Source, seed: int = 0, metric: str | None = None
) -> tuple[Labelled, Labelled]:
    """Number the classes of both sets alike. Before scoring, `val` must lose its leaks."""
    require_labels(train)
    require_labels(val)
    task = tasks.create(train, val, metric)
    return _labelled(train, task, seed), _labelled(val, task, seed)


def require_labels(source: Source) -> None:
    require(
        source.classes,
        f"{source.name} has no labels, and this needs them. "
        "Put the images in one subfolder per class, or pack them with --labels or --masks.",
    )


def labelled(source: Source, seed: int = 0, metric: str | None = None) -> Labelled:
    """Return the images of a source that have a label."""
    require_labels(source)
    return _labelled(source, tasks.create(source, metric=metric), seed)


def _labelled(source: Source, task: Task, seed: int) -> Labelled:
    labels = source.labels()
    samples = np.flatnonzero(labels != UNLABELLED)
    require(len(samples), f"No readable image in {source.name} has a label.")
    if len(samples) < len(labels):
        say(f"{len(labels) - len(samples):,} images in {source.name} have no label: not scored.")
    numbers, draws = torch.from_numpy(_numbers(source, task)[labels]), draws_of(source, seed)
    return Labelled(source, numbers, task, groups_of(source, draws), draws).part(samples)


def draws_of(source: Source, seed: int) -> NDArray[np.uint64]:
    return np.array([seeds.derive(seed, "labels", key) for key in source.keys()], np.uint64)


def groups_of(source: Source, draws: NDArray[np.uint64]) -> Ints:
    """Numbered by their first sample in the order of the draws."""
    names, numbers = source.groups() or [""] * len(source), np.empty(len(source), np.int64)
    first: dict[str, int] = {}
    for place, sample in enumerate(draws.argsort(kind="stable").tolist()):
        numbers[sample] = first.setdefault(names[sample], place) if names[sample] else place
    return numbers


def _numbers(source: Source, task: Task) -> Ints:
    number = {name: i for i, name in enumerate(task.classes)}
    return np.array([number[name] for name in source.classes])
