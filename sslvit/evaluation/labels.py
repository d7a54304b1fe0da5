"""The labelled images of a dataset, with their task and their groups."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sslvit import tasks
from sslvit.backbones.spec import BackboneSpec
from sslvit.data.loading.order import Ints
from sslvit.data.sources.folder import splits_message
from sslvit.data.sources.source import Source, Subset
from sslvit.data.targets import Mask, Targets
from sslvit.errors import InputError, require, some_of
from sslvit.runtime import seeds
from sslvit.runtime.console import say
from sslvit.tasks.base import Task
from sslvit.tasks.score import Score
from sslvit.tasks.segmentation import pixels_by_class
from sslvit.tasks.significance import GroupErrors

_MISTAKES = 24  # that a score lists


class LabelBudget(NamedTuple):
    """How many of the labels to use: a fraction of each class, or so many images of each."""

    fraction: float = 1.0
    shots: int | None = None


@dataclass(frozen=True)
class Labelled:
    """N images that all have a label."""

    source: Source
    targets: Targets  # as the task encodes them
    task: Task
    groups: Ints  # [N]. An image without a group is a group of its own.
    shuffle_keys: NDArray[np.uint64]  # [N] seeded hashes of the names, the same in a pack

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def labels(self) -> Tensor:
        return torch.from_numpy(self.targets.values)

    @property
    def strata(self) -> Ints:
        return self.task.strata(self.labels)

    @property
    def group_count(self) -> int | None:
        """The number of groups, or None if every image is its own."""
        count = len(np.unique(self.groups))
        return count if count < len(self) else None

    def stratified_samples(self, budget: LabelBudget) -> Ints:
        """Return at least one sample of each class. A smaller budget's are among a larger one's."""
        require(0 < budget.fraction <= 1, "The label fraction must be above 0 and at most 1.")
        if budget == LabelBudget():
            return np.arange(len(self))
        strata = self.strata
        by_fraction = np.maximum(1, np.round(budget.fraction * np.bincount(strata)))[strata]
        return np.flatnonzero(self.ranks_in_strata() < (budget.shots or by_fraction))

    def ranks_in_strata(self) -> Ints:
        """Return each sample's place [N] among those of its stratum, in the shuffled order."""
        strata = self.strata
        order, ranks = np.lexsort([self.shuffle_keys, strata]), np.empty(len(self), dtype=np.int64)
        ranks[order] = np.arange(len(self)) - np.searchsorted(strata[order], strata[order])
        return ranks

    def random_samples(self, count: int) -> Ints:
        """Return at most so many samples, in ascending order."""
        return np.sort(self.shuffle_keys.argsort()[:count])

    def subset(self, samples: Ints) -> "Labelled":
        if len(samples) == len(self):
            return self
        source, targets = Subset(self.source, samples), self.targets.subset(samples)
        return Labelled(
            source, targets, self.task, self.groups[samples], self.shuffle_keys[samples]
        )

    def fraction(self, fraction: float) -> "Labelled":
        return self.subset(self.stratified_samples(LabelBudget(fraction)))

    def masks(self, samples: Sequence[int]) -> Iterator[Mask]:
        assert self.targets.read_masks
        return self.targets.read_masks(samples)

    def score(self, predictions: Tensor) -> Score:
        score = self.task.measure(predictions, self.labels, self.groups)
        return replace(score, samples=len(self), groups=self.group_count)

    def diagnosed(self, score: Score, predictions: Tensor) -> Score:
        """Add what explains a trained head's score, such as its worst mistakes."""
        keys = self.source.unique_keys()
        mistakes = [
            {"key": keys[sample], "truth": truth, "predicted": predicted}
            for sample, truth, predicted in self.task.mistakes(predictions, self.labels, _MISTAKES)
        ]
        score = self.task.with_diagnostics(score, predictions, self.labels)
        return replace(score, mistakes=mistakes)

    def group_errors(self, predictions: Tensor) -> GroupErrors:
        errors = self.task.group_errors(predictions, self.labels, self.groups)
        return errors._replace(metric=self.task.metric)


def labelled(source: Source, seed: int = 0, metric: str | None = None) -> Labelled:
    """Return the images of a source that have a label."""
    targets = required_targets(source)
    return _labelled(source, targets, tasks.create(targets, metric=metric), seed)


def match(
    train: Source, val: Source, seed: int = 0, metric: str | None = None
) -> tuple[Labelled, Labelled]:
    """Return the labelled images of two sets with one task. `val` may still have leaks."""
    ours, theirs = required_targets(train), required_targets(val)
    task = tasks.create(ours, theirs, metric)
    return _labelled(train, ours, task, seed), _labelled(val, theirs, task, seed)


def for_model(source: Source, spec: BackboneSpec, metric: str | None = None) -> Labelled:
    """Return the images of a source that have a label, numbered as a model's head is."""
    targets = required_targets(source)
    return _labelled(source, targets, tasks.of_model(spec.task, spec.classes, targets, metric), 0)


def required_targets(source: Source) -> Targets:
    targets = source.targets()
    if source.splits:
        raise InputError(splits_message(source.name, source.splits))
    require(
        targets.names or targets.known.any(),
        f"{source.name} has no labels, and this needs them. "
        "Put the images in one subfolder per class, or give --labels or --masks.",
    )
    return targets


def strata_of(targets: Targets) -> Ints:
    """Return each image's stratum [N]. Images without a label are one more."""
    strata, known = np.zeros(len(targets), np.int64), targets.known
    if len(targets.names) > (targets.kind != "numbers"):
        task = tasks.for_targets(targets).of(targets)
        strata[known] = task.strata(torch.from_numpy(task.encode(targets).values[known])) + 1
    return strata


def check_mask_classes(train: Labelled, val: Labelled | None) -> None:
    """Refuse masks from which a model could not learn what it is scored on.

    Datasets number their masks' classes together, so only the pixels tell which has what.
    """
    names = train.task.outputs
    unseen = set(range(len(names)))
    for mask in train.masks(range(len(train))):
        unseen -= set(np.flatnonzero(pixels_by_class([mask], len(names))).tolist())
        if not unseen:
            return
    require(
        len(names) - len(unseen) > 1,
        f"The masks of {train.source.name} all show one class, and this needs two or more.",
    )
    for sample, mask in enumerate(val.masks(range(len(val))) if val else ()):
        if found := [names[label] for label in sorted(unseen) if (mask == label).any()]:
            assert val
            raise InputError(
                f"The mask of {val.source.key(sample)} in {val.source.name} has the class "
                f"{some_of(found)}, which no mask of {train.source.name} has. Label some of it "
                "there too, or leave it out with --ignore-label (data.ignore_label in a config)."
            )


def report_metric(task: Task, how_to_change: str) -> None:
    """Say so if the labels have chosen balanced accuracy in place of top-1."""
    if task.metric.name == "balanced":
        say(f"Some classes are rare, so each counts alike. For plain accuracy, {how_to_change}.")


def _labelled(source: Source, targets: Targets, task: Task, seed: int) -> Labelled:
    samples, keys = np.flatnonzero(targets.known), shuffle_keys(source, seed)
    require(len(samples), f"No readable image in {source.name} has a label.")
    if len(samples) < len(targets):
        say(f"{len(targets) - len(samples):,} images in {source.name} have no label: not scored.")
    groups = number_groups(source, keys)
    return Labelled(source, task.encode(targets), task, groups, keys).subset(samples)


def shuffle_keys(source: Source, seed: int) -> NDArray[np.uint64]:
    return np.array([seeds.derive(seed, "labels", key) for key in source.keys()], np.uint64)


def number_groups(source: Source, shuffle_keys: NDArray[np.uint64]) -> Ints:
    """Return each sample's group [N], numbered by its first sample in the shuffled order."""
    names, numbers = source.groups() or [""] * len(source), np.empty(len(source), np.int64)
    first: dict[str, int] = {}
    for place, sample in enumerate(shuffle_keys.argsort(kind="stable").tolist()):
        numbers[sample] = first.setdefault(names[sample], place) if names[sample] else place
    return numbers
