"""The baseline of `sslvit fit`: linear probes of the pretrained model, on the same folds."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.evaluation import linear_probe, splits
from sslvit.evaluation.eval_split import Folds
from sslvit.evaluation.examples import Examples, examples_of
from sslvit.evaluation.linear_probe import LinearProbe
from sslvit.features.extraction import Extractor
from sslvit.jobs.fit.labels import FoldedLabels
from sslvit.jobs.held_out import subsample

_PATCH_VALUES = 1 << 22  # that a probe for masks is fitted to, so that it leaves time to train


@dataclass(frozen=True)
class Probe:
    """The probe at one size. It keeps the features, and no model."""

    train: Examples
    poolings: linear_probe.Poolings
    extractor: Extractor

    @cached_property
    def on_all(self) -> LinearProbe:
        return self.fit(self.train)

    def fit(self, train: Examples) -> LinearProbe:
        return linear_probe.fit(train, self.poolings, self.extractor.world.device, _PATCH_VALUES)


def fit_and_predict(
    backbone: Backbone, labels: FoldedLabels, count: int, extractor: Extractor
) -> tuple[Probe, Tensor]:
    """Fit a probe to about `count` labels, and return its predictions for the scored images."""
    used = _afforded(labels, count)
    train = examples_of(backbone, labels.train.subset(used), extractor, with_mean=True)
    probe = Probe(train, linear_probe.poolings_of(backbone, train, to_save=True), extractor)
    if labels.val:
        val = examples_of(backbone, labels.val, extractor, with_mean=True)
        return probe, probe.on_all.predict(val)[0]
    fold_of = labels.fold_of[used]
    folds = Folds(train, train.subset(np.flatnonzero(fold_of != splits.NEVER)), fold_of)
    return probe, folds.predict(lambda rest, held: probe.fit(rest).predict(held))[0]


def _afforded(labels: FoldedLabels, count: int) -> np.ndarray:
    """Return the samples to embed, which include all that are scored."""
    train = labels.train
    scored = (labels.fold_of != splits.NEVER) & (labels.val is None)
    if scored.all():
        return np.arange(len(train))
    others = subsample(train.subset(np.flatnonzero(~scored)), max(count - scored.sum(), count // 2))
    return np.flatnonzero(scored | np.isin(train.shuffle_keys, others.shuffle_keys))
