"""Divides the labels of `sslvit fit` into folds, without unreadable images or leaks."""

from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from sslvit import tasks
from sslvit.data.loading.order import Ints
from sslvit.errors import require, some_of
from sslvit.evaluation import leaks, splits
from sslvit.evaluation.eval_split import EvalSplit
from sslvit.evaluation.labels import Labelled
from sslvit.features import duplicates
from sslvit.features.extraction import Extractor
from sslvit.jobs.fit.plan import Folding
from sslvit.jobs.result import ChanceScore, TestSet
from sslvit.runtime.console import warn

_LEAST_BY_CHANCE = 5  # images, for a score and its interval
_MOST_UNLEARNED = 0.15  # of the labels. Whole groups may make a fold larger than planned.
_CURE = "Label more of them, or fit a head alone with sslvit probe --val DATA --save DIR."


@dataclass(frozen=True)
class FoldedLabels:
    train: Labelled
    fold_of: Ints  # [N], and `splits.NEVER` for an image that no run holds out
    val: Labelled | None = None
    found: leaks.Leaks = field(default_factory=leaks.Leaks)
    not_afforded: int = 0  # labelled images that the budget leaves unused
    trains_on_all: bool = True  # whether a last run follows those of the folds

    @classmethod
    def of(cls, train: Labelled, folding: Folding) -> "FoldedLabels":
        """Hold out the folds that are nearest to the planned size, and have a variety of labels."""
        dealt, strata = splits.for_scoring(train, folding.folds), train.strata

        def unfitness(fold: int) -> tuple[bool, float]:
            its = strata[dealt == fold]
            return len(np.unique(its)) < 2, abs(len(its) - len(train) / folding.folds) // 2

        fold_of = np.full(len(train), splits.NEVER)
        chosen = sorted(sorted(range(dealt.max() + 1), key=unfitness)[: folding.held_out])
        for number, fold in enumerate(chosen):
            fold_of[dealt == fold] = number
        if (drawn := train.targets.by_chance) is not None:  # all are needed for `score_by_chance`
            left = np.isin(train.groups, train.groups[drawn]) & (fold_of == splits.NEVER)
            left &= dealt != splits.NEVER
            fold_of[left] = dealt[left] % len(chosen)
        is_large = np.mean(fold_of != splits.NEVER) > _MOST_UNLEARNED
        return cls(train, fold_of, trains_on_all=folding.trains_on_all or bool(is_large))

    @property
    def folds(self) -> range:
        return range(self.fold_of.max() + 1)

    @property
    def held_out(self) -> Labelled:
        """The images that some run never sees, which calibrate the confidences."""
        return self.train.subset(np.flatnonzero(self.fold_of != splits.NEVER))

    @property
    def scored(self) -> Labelled:
        return self.val or self.held_out

    @property
    def parts(self) -> list[Labelled]:
        """What each fold's run learns from, and then any last run."""
        rests = [self.train.subset(np.flatnonzero(self.fold_of != fold)) for fold in self.folds]
        return rests + [self.train] * self.trains_on_all

    def score_by_chance(self, predictions: Tensor) -> ChanceScore | None:
        """Score the images that were drawn at random. Chosen ones stand for no dataset."""
        scored = self.scored
        if scored.targets.by_chance is None:
            return None
        if len(drawn := np.flatnonzero(scored.targets.by_chance)) < _LEAST_BY_CHANCE:
            return ChanceScore(len(drawn))
        if scored.targets.kind == "classes":  # so few images lack the rare classes
            scored = replace(scored, task=tasks.create(scored.targets, metric="top1"))
        score = scored.subset(drawn).score(predictions[drawn])
        return ChanceScore(len(drawn), score.metric.name, score.value, score.interval)

    def describe(self, probed: int) -> TestSet:
        """Return what became of the labels, of which the probes could afford so many."""
        return TestSet(
            cross_validated=self.val is None,
            samples=len(self.scored),
            labelled=len(self.train),
            choosing=0,
            left_out=self.found.left_out,
            not_afforded=self.not_afforded,
            in_pretraining_data=None,
            groups=self.scored.group_count,
            leaks=self.found.to_json(),
            probed=probed if probed < len(self.train) else None,
        )


def divide(
    split: EvalSplit,
    images: int,
    folding: Folding,
    val_images: int,
    extractor: Extractor,
    keep_leaks: bool,
) -> FoldedLabels:
    """Take about so many `images` of the labelled ones, and `val_images` of the val set."""
    train = split.train.fraction(min(images / len(split.train), 1))
    unused, train = len(split.train) - len(train), _readable(train, extractor)
    groups, found = leaks.group_duplicates(train.source, train.groups, extractor)
    train, val = replace(train, groups=groups), None
    require(
        len(np.unique(groups)) > 1,
        f"The labelled images of {train.source.name} are all one group or one picture, and sslvit "
        f"fit must hold some out. {_CURE}",
    )
    if split.val:
        val = split.val.fraction(min(val_images / len(split.val), 1))
        unused += len(split.val) - len(val)
        clean = EvalSplit(train, _readable(val, extractor)).without_leaks(extractor, keep_leaks)
        val, found = clean.val, clean.leaks
    return replace(FoldedLabels.of(train, folding), val=val, found=found, not_afforded=unused)


def _readable(labelled: Labelled, extractor: Extractor) -> Labelled:
    read = duplicates.thumbnails(labelled.source, replace(extractor, quiet=True))
    if read.unreadable:
        warn(f"Unreadable in {labelled.source.name}, and left out: {some_of(read.unreadable)}.")
    return labelled.subset(read.samples)


def check_classes(train: Labelled) -> None:
    """Refuse labels with too few images or groups of each class to hold any out."""
    lone = splits.lone_classes(train) if train.targets.kind == "classes" else []
    require(
        not lone,
        f"Only one image or group has the label {some_of(lone)}, and sslvit fit needs two of most "
        f"classes, to hold some out. {_CURE}",
    )
    splits.report_lone_classes(train)
