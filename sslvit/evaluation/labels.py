"""The labelled samples of a train and a val set, with their classes matched by name."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sslvit import tasks
from sslvit.data.loading.order import Ints
from sslvit.data.sources.source import UNLABELLED, Source
from sslvit.data.sources.subset import Subset
from sslvit.errors import require, some_of
from sslvit.runtime import seeds
from sslvit.runtime.console import warn
from sslvit.tasks.base import Score, Task

_LOOKED_FOR, _MOST_ALIKE = 8, 256


@dataclass(frozen=True)
class Labelled:
    source: Source  # every sample of it has a label
    labels: Tensor  # by the train set's numbering
    task: Task  # with the train set's classes

    def ranks_in_class(self, seed: int) -> Ints:
        """Each sample's place within its class, shuffled by name: the same however it is stored."""
        keys = self.source.keys()
        draws = np.array([seeds.derive(seed, "labels", key) for key in keys], np.uint64)
        labels = self.labels.numpy()
        order = np.lexsort([draws, labels])
        ranks = np.empty(len(labels), dtype=np.int64)
        ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
        return ranks

    def chosen(self, fraction: float, seed: int) -> Ints:
        """That fraction of each class, at least one. A smaller fraction is part of a larger."""
        require(0 < fraction <= 1, "The label fraction must be above 0 and at most 1.")
        if fraction == 1:
            return np.arange(len(self.labels))
        labels = self.labels.numpy()
        wanted = np.maximum(1, np.round(fraction * np.bincount(labels)))
        return np.flatnonzero(self.ranks_in_class(seed) < wanted[labels])

    def score(self, answers: Tensor) -> Score:
        return self.task.score(answers, self.labels)

    def part(self, samples: Ints) -> "Labelled":
        if len(samples) == len(self.labels):
            return self
        return Labelled(Subset(self.source, samples), self.labels[samples], self.task)

    def fraction(self, fraction: float, seed: int) -> "Labelled":
        return self.part(self.chosen(fraction, seed))


def match(train: Source, val: Source) -> tuple[Labelled, Labelled]:
    known = labelled(train)
    unknown = sorted(set(val.classes) - set(train.classes))
    require(
        not unknown,
        f"{val.name} has classes that {train.name} lacks: {some_of(unknown)}. Classes are "
        f"matched by name, and those there are {some_of(train.classes, 10)}.",
    )
    _warn_if_the_same(train, val)
    return known, labelled(val, known.task)


def _warn_if_the_same(train: Source, val: Source) -> None:
    """By a few val images, of which each is looked for under its own file name."""
    if train.is_fetched or val.is_fetched:
        same = train.fingerprint() == val.fingerprint()
    else:
        names = {sample: _name(val.key(sample)) for sample in val.spread(_LOOKED_FOR)}
        wanted = set(names.values())
        alike = [i for i, key in enumerate(train.keys()) if _name(key) in wanted]
        known = {hash(data) for data, _ in train.iterate(alike[:_MOST_ALIKE])}
        found = [hash(data) in known for data, _ in val.iterate(list(names))]
        same = sum(found) > len(found) / 2
    if same:
        warn(
            f"The images of {val.name} are in {train.name} too, so every score on them is inflated."
        )


def _name(key: str) -> str:
    return "/".join(key.split("/")[-2:])


def require_labels(source: Source) -> None:
    require(
        source.classes,
        f"{source.name} has no labels, and this needs them. "
        "Put the images in one subfolder per class.",
    )


def labelled(source: Source, task: Task | None = None) -> Labelled:
    require_labels(source)
    task = task or tasks.of_dataset(source)
    require(
        len(task.classes) > 1,
        f"{source.name} has the one class {source.classes[0]}, and this needs two or more. "
        "Name the folder whose subfolders are the classes.",
    )
    labels = source.labels()
    samples = np.flatnonzero(labels != UNLABELLED)
    require(len(samples), f"No readable image in {source.name} has a label.")
    if len(samples) < len(labels):
        warn(f"{len(labels) - len(samples):,} images in {source.name} have no label: not scored.")
    number = {name: i for i, name in enumerate(task.classes)}
    renumber = np.array([number[name] for name in source.classes])
    return Labelled(source, torch.from_numpy(renumber[labels]), task).part(samples)
