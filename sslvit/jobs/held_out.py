"""Keeps the labels that select a setting apart from those that test the result."""

from dataclasses import dataclass, replace

import numpy as np

from sslvit.data.sources.source import Source, Subset
from sslvit.evaluation import leaks, splits
from sslvit.evaluation.eval_split import EvalSplit
from sslvit.evaluation.labels import LabelBudget, Labelled
from sslvit.features import duplicates
from sslvit.features.extraction import Extractor
from sslvit.jobs.planning import SELECTION_IMAGES, ScoringPlan
from sslvit.jobs.result import Overlap, TestSet
from sslvit.runtime.console import say

_SELECTION_SHARE = 0.25  # of the labels, without a val set
_LEAST_PER_CLASS = 3  # with fewer, the labels could select nothing, and all of them are scored


@dataclass(frozen=True)
class HeldOut:
    split: EvalSplit  # whose labels k-NN and the probe learn from, and whose are scored
    selection: Labelled | None = None  # which decide on turns and flips, and are never scored
    not_afforded: int = 0  # labelled images that the budget leaves unused

    @property
    def scored(self) -> Labelled:
        return self.split.val or self.split.train

    @property
    def images(self) -> int:
        """The number that each model embeds."""
        return len(self.split.train) + len(self.split.val or ())

    def tested(self, scored: Labelled) -> np.ndarray:
        """Return the samples of `scored` whose answers count."""
        if self.split.val or not self.selection:
            return np.arange(len(scored))
        return np.flatnonzero(~np.isin(scored.groups, self.selection.groups))

    def describe(self, samples: int, groups: int | None, overlap: Overlap) -> TestSet:
        """Return what became of the labels, of which so many `samples` and `groups` were scored."""
        found, selection = self.split.leaks, len(self.selection or ())
        counts = samples, len(self.split.train), selection, found.left_out, self.not_afforded
        return TestSet(self.split.val is None, *counts, overlap, groups, found.to_json())

    def overlap_with(self, data: Source, searched: int, extractor: Extractor) -> Overlap:
        """Count the scored images that are among the first `searched` of the data."""
        preview, scored = data.preview(), self.scored.source
        first = Subset(preview, np.arange(min(searched, len(preview))))
        pairs = duplicates.find(scored, replace(extractor, cached=False), among=first)
        copies, in_groups = len(np.unique(pairs[:, 0])), leaks.in_groups_of(preview, scored).sum()
        return Overlap(copies, len(scored), int(in_groups), len(first), len(first) == len(data))


def hold_out(
    split: EvalSplit, plan: ScoringPlan, extractor: Extractor, keep_leaks: bool = False
) -> HeldOut:
    """Take as many labels as the plan affords, without leaks, and set some aside to select by."""
    train = subsample(split.train, plan.train)
    unused = len(split.train) - len(train)
    if split.val:
        afforded = subsample(split.val, plan.val)
        val, found = leaks.remove_leaks(train.source, afforded, extractor, keep_leaks)
        if val:
            unused += len(split.val) - len(afforded)
            return HeldOut(EvalSplit(train, val, leaks=found), for_selection(train), unused)
        say("That leaves none, so the labelled images are cross-validated instead.")

    split = EvalSplit(train, None).without_leaks(extractor)
    train = split.train
    share = min(_SELECTION_SHARE, SELECTION_IMAGES / len(train))
    chosen = np.flatnonzero(splits.held_out(train.strata, train.groups, share))
    spare = len(chosen) <= 2 * _SELECTION_SHARE * len(train)  # a few large groups may not allow it
    selection = for_selection(train.subset(chosen)) if spare and len(chosen) else None
    return HeldOut(split, selection, unused)


def subsample(labelled: Labelled, count: int) -> Labelled:
    """Return about `count` images. Every class keeps one, unless there are too many classes."""
    sizes = np.unique(labelled.strata, return_counts=True)[1]
    if count >= len(labelled) or len(sizes) > count / 2:
        return labelled.subset(labelled.random_samples(count))
    if labelled.task.metric.name != "balanced":
        return labelled.fraction(count / len(labelled))
    # Each class counts alike, so the rare ones' images tell the most.
    shots = np.arange(1, count + 1)
    taken = np.array([np.minimum(sizes, each).sum() for each in shots])
    return labelled.subset(
        labelled.stratified_samples(LabelBudget(shots=int(shots[taken <= count][-1])))
    )


def for_selection(labelled: Labelled) -> Labelled | None:
    """Return labels to select symmetries by. A mask turns with its image, so masks give none."""
    enough = len(labelled) >= _LEAST_PER_CLASS * len(labelled.task.outputs)
    return subsample(labelled, SELECTION_IMAGES) if enough and not labelled.task.dense else None
