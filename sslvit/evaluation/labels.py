"""The labelled samples of a train and a val set, with their classes matched by name."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sslvit.console import warn
from sslvit.data.order import Ints
from sslvit.data.source import UNLABELLED, Source
from sslvit.errors import require, some_of


@dataclass(frozen=True)
class Labelled:
    source: Source
    samples: Ints
    labels: Tensor  # by the train set's numbering


def match(train: Source, val: Source) -> tuple[Labelled, Labelled]:
    for source in (train, val):
        require(
            source.classes,
            f"{source.name} has no labels, and scoring needs them. "
            "Put the images in one subfolder per class.",
        )
    unknown = sorted(set(val.classes) - set(train.classes))
    require(
        not unknown,
        f"{val.name} has classes that {train.name} lacks: {some_of(unknown)}. Classes are "
        f"matched by name, and those there are {some_of(train.classes, 10)}.",
    )
    return _labelled(train, train.classes), _labelled(val, train.classes)


def _labelled(source: Source, classes: list[str]) -> Labelled:
    labels = source.labels()
    samples = np.flatnonzero(labels != UNLABELLED)
    require(len(samples), f"No readable image in {source.name} has a label.")
    if len(samples) < len(labels):
        warn(f"{len(labels) - len(samples):,} images in {source.name} have no label: not used.")
    number = {name: i for i, name in enumerate(classes)}
    renumber = np.array([number[name] for name in source.classes])
    return Labelled(source, samples, torch.from_numpy(renumber[labels[samples]]))
