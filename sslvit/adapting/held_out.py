"""Keeps the labels that choose a setting apart from those that prove the result."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sslvit.data.sources.source import Source
from sslvit.evaluation import duplicates, splits
from sslvit.evaluation.features import Extractor
from sslvit.evaluation.labels import Labelled
from sslvit.evaluation.protocol import Protocol
from sslvit.runtime.console import warn

_CHOOSING_SHARE = 0.25  # of the labels, without a val set
_MOST_CHOOSING = 128
_LEAST_PER_CLASS = 3  # with fewer, the labels could choose nothing, and all of them prove
_LEAST_SCORED = 32  # on each side, however short the budget
_MOST_TEACHING = 2000  # past that, fitting the probes would take much of the budget
_LOOKED_AT_PER_MINUTE, _LEAST_LOOKED_AT = 200, 1000  # of each set, for duplicates


@dataclass(frozen=True)
class HeldOut:
    protocol: Protocol  # whose labels teach k-NN and the probe, and whose are scored
    choosing: Labelled | None  # never scored. They may teach.
    left_out: int = 0  # val images that share a picture or a group with the labelled ones

    @property
    def scored(self) -> Labelled:
        return self.protocol.val or self.protocol.train

    @property
    def images(self) -> int:
        """That each model embeds."""
        return len(self.protocol.train) + len(self.protocol.val or ())

    def proves(self, scored: Labelled) -> np.ndarray:
        """The samples of `scored` whose answers count."""
        if self.protocol.val or not self.choosing:
            return np.arange(len(scored))
        return np.flatnonzero(~np.isin(scored.groups, self.choosing.groups))

    def within(self, images: int) -> "HeldOut":
        """With about so many images to embed, if it has more."""
        train, val = self.protocol.train, self.protocol.val
        teaching = max(images // 2, images - len(val)) if val else images
        train = _some(train, min(max(teaching, _LEAST_SCORED), _MOST_TEACHING))
        val = val and _some(val, max(images - len(train), _LEAST_SCORED))
        return replace(self, protocol=Protocol(train, val))

    def facts(self, given: Protocol) -> dict[str, Any]:
        """What became of the labels that were `given`."""
        available = len(given.train) + (len(given.val or ()) if self.protocol.val else 0)
        return {
            "cross_validated": self.protocol.val is None,
            "labelled": len(self.protocol.train),
            "choosing": len(self.choosing or ()),
            "left_out": self.left_out,
            "not_afforded": available - self.images - self.left_out,
        }

    def seen_in(self, data: Source, extractor: Extractor, seconds: float) -> dict[str, Any]:
        """How many of the scored images are in that data, going by a search of about that long."""
        found, searched = duplicates.among(self.scored.source, data.at_hand(), extractor, seconds)
        return {
            "images": int(found.sum()),
            "of": len(found),
            "in_its_groups": int(_in_groups(self.scored, data.at_hand().groups()).sum()),
            "searched": searched,
            "whole": searched == len(data),
        }


def hold_out(protocol: Protocol, extractor: Extractor, minutes: float) -> HeldOut:
    most = max(round(_LOOKED_AT_PER_MINUTE * minutes), _LEAST_LOOKED_AT)
    train = _some(protocol.train, most)
    if protocol.val:
        val = _some(protocol.val, most)
        shared = duplicates.among(val.source, train.source, extractor)[0]
        shared |= _in_groups(val, protocol.train.source.groups())
        if not shared.all():
            apart = Protocol(train, val.part(np.flatnonzero(~shared)))
            return HeldOut(apart, _choosing(train), int(shared.sum()))
        warn("Every --val image shares its picture or group with --labelled, so none can prove.")

    protocol = Protocol(train, None).with_copies_grouped(extractor)
    train = protocol.train
    share = min(_CHOOSING_SHARE, _MOST_CHOOSING / len(train))
    chosen = np.flatnonzero(splits.held_out(train.strata, train.groups, share))
    spare = len(chosen) <= 2 * _CHOOSING_SHARE * len(train)  # a few large groups may not allow it
    return HeldOut(protocol, _choosing(train.part(chosen)) if spare and len(chosen) else None)


def _in_groups(labelled: Labelled, groups: list[str] | None) -> np.ndarray:
    known, own = set(groups or ()) - {""}, labelled.source.groups() or [""] * len(labelled)
    return np.array([name in known for name in own])


def _choosing(labelled: Labelled) -> Labelled | None:
    """Turning an image turns its mask too, so masks have nothing to choose."""
    enough = len(labelled) >= _LEAST_PER_CLASS * len(labelled.task.outputs)
    return _some(labelled, _MOST_CHOOSING) if enough and not labelled.task.dense else None


def _some(labelled: Labelled, count: int) -> Labelled:
    """Every class keeps an image, unless there are too many classes or sets of tags for that."""
    if len(np.unique(labelled.strata)) > count / 2:
        return labelled.part(labelled.some(count))
    return labelled.fraction(min(1, count / len(labelled)))
