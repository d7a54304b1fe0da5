"""Keeps the labels that select a setting apart from those that test the result."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sslvit.data.sources.source import Source
from sslvit.data.sources.subset import Subset
from sslvit.evaluation import duplicates, leaks, splits
from sslvit.evaluation.features import Extractor
from sslvit.evaluation.labels import Few, Labelled
from sslvit.evaluation.protocol import Protocol
from sslvit.jobs.planning import SELECTING, ScoringPlan
from sslvit.runtime.console import say

_SELECTION_SHARE = 0.25  # of the labels, without a val set
_LEAST_PER_CLASS = 3  # with fewer, the labels could select nothing, and all of them are scored


@dataclass(frozen=True)
class HeldOut:
    protocol: Protocol  # whose labels k-NN and the probe learn from, and whose are scored
    selection: Labelled | None = None  # which decide on turns and flips, and are never scored

    @property
    def scored(self) -> Labelled:
        return self.protocol.val or self.protocol.train

    @property
    def images(self) -> int:
        """The number that each model embeds."""
        return len(self.protocol.train) + len(self.protocol.val or ())

    def tested(self, scored: Labelled) -> np.ndarray:
        """Return the samples of `scored` whose answers count."""
        if self.protocol.val or not self.selection:
            return np.arange(len(scored))
        return np.flatnonzero(~np.isin(scored.groups, self.selection.groups))

    def facts(self, given: Protocol) -> dict[str, Any]:
        """Return what became of the labels that were `given`."""
        available = len(given.train) + (len(given.val or ()) if self.protocol.val else 0)
        found = self.protocol.leaks
        return {
            "cross_validated": self.protocol.val is None,
            "labelled": len(self.protocol.train),
            "choosing": len(self.selection or ()),
            "left_out": found.left_out,
            "leaks": found.to_json(),
            "not_afforded": available - self.images - found.left_out,
        }

    def seen_in(self, data: Source, searched: int, extractor: Extractor) -> dict[str, Any]:
        """Count the scored images that are among the first `searched` of the data."""
        at_hand, scored = data.at_hand(), self.scored.source
        first = Subset(at_hand, np.arange(min(searched, len(at_hand))))
        pairs = duplicates.find(scored, replace(extractor, cached=False), among=first)
        return {
            "images": len(np.unique(pairs[:, 0])),
            "of": len(scored),
            "in_its_groups": int(leaks.in_groups_of(at_hand, scored).sum()),
            "searched": len(first),
            "whole": len(first) == len(data),
        }


def hold_out(
    protocol: Protocol, plan: ScoringPlan, extractor: Extractor, keep_leaks: bool = False
) -> HeldOut:
    """Take as many labels as the plan affords, without leaks, and set some aside to select by."""
    train = subsample(protocol.train, plan.train)
    if protocol.val:
        val = subsample(protocol.val, plan.val)
        val, found = leaks.remove_leaks(train.source, val, extractor, keep_leaks)  # type: ignore[assignment]
        if val:
            return HeldOut(Protocol(train, val, leaks=found), _selection(train))
        say("That leaves none, so the labelled images are cross-validated instead.")

    protocol = Protocol(train, None).without_leaks(extractor)
    train = protocol.train
    share = min(_SELECTION_SHARE, SELECTING / len(train))
    chosen = np.flatnonzero(splits.held_out(train.strata, train.groups, share))
    spare = len(chosen) <= 2 * _SELECTION_SHARE * len(train)  # a few large groups may not allow it
    return HeldOut(protocol, _selection(train.part(chosen)) if spare and len(chosen) else None)


def subsample(labelled: Labelled, count: int) -> Labelled:
    """Return about `count` images. Every class keeps one, unless there are too many classes."""
    sizes = np.unique(labelled.strata, return_counts=True)[1]
    if count >= len(labelled) or len(sizes) > count / 2:
        return labelled.part(labelled.some(count))
    if labelled.task.metric != "balanced":
        return labelled.fraction(count / len(labelled))
    # Each class counts alike, so the rare ones' images tell the most.
    shots = np.arange(1, count + 1)
    taken = np.array([np.minimum(sizes, each).sum() for each in shots])
    return labelled.part(labelled.chosen(Few(shots=int(shots[taken <= count][-1]))))


def _selection(labelled: Labelled) -> Labelled | None:
    """Turning an image turns its mask too, so masks have nothing to select."""
    enough = len(labelled) >= _LEAST_PER_CLASS * len(labelled.task.outputs)
    return subsample(labelled, SELECTING) if enough and not labelled.task.dense else None
