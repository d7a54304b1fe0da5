"""Whether a job's images may be turned or flipped, going by the start's features of them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GroupKFold, cross_val_score
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.data.sources.source import Source
from sslvit.data.sources.subset import Subset
from sslvit.evaluation import weighted_knn
from sslvit.evaluation.features import Extractor
from sslvit.evaluation.labels import Labelled
from sslvit.jobs.planning import TURNED
from sslvit.jobs.start import Start
from sslvit.tasks import significance

_UPRIGHT = 0.7  # if more turns than this are noticed, the images have an up
_RIDGE = 100.0

Change = Callable[[Tensor], Tensor]  # of [B, C, H, W]


class Symmetries(NamedTuple):
    turns: bool
    flip: bool
    reasons: dict[str, str]


def find(
    start: Start, images: Source, selection: Labelled | None, extractor: Extractor
) -> Symmetries:
    """Allow turns if the images have no up, and both unless they change the labels."""
    small = start.at(start.scaled(0.375, square=True) or start.own.image_size)
    turns, why_turns = False, "no; the model takes no square image to try them on."
    if small.image_size[0] == small.image_size[1]:
        noticed = turns_noticed(small, images, extractor)
        turns = noticed <= _UPRIGHT
        why_turns = (
            f"{'yes; the images have no up' if turns else 'no; the images have an up'}. A turn "
            f"is noticed {noticed:.0%} of the time, where guessing gives 50%."
        )
    flip, why_flip = True, "yes; no labels could be spared to try them."
    if selection:
        flip, *survive = labels_survive([flipped, *[turned] * turns], small, selection, extractor)
        why_flip = "yes; the labels survive them." if flip else "no; they change the labels."
        if survive == [False]:
            turns, why_turns = False, "no; they change the labels."
    return Symmetries(turns, flip, {"Quarter turns": why_turns, "Flips": why_flip})


def turned(images: Tensor) -> Tensor:
    return images.rot90(1, (2, 3))


def flipped(images: Tensor) -> Tensor:
    return images.flip(3)


def turns_noticed(backbone: Backbone, images: Source, extractor: Extractor) -> float:
    """How often a linear classifier tells a turned image from an upright one. 0.5 is guessing."""
    some = Subset(images, np.sort(images.spread(TURNED)))
    features, _ = _features(backbone, some, [turned], extractor)
    count = features.shape[1]
    if count < 2:
        return 1.0
    x = features.flatten(0, 1).numpy()
    x = (x - x.mean(axis=0)) / (x.std(axis=0) + 1e-6)
    is_turned, image = np.divmod(np.arange(2 * count), count)
    folds = GroupKFold(min(5, count))
    right = cross_val_score(RidgeClassifier(_RIDGE), x, is_turned, groups=image, cv=folds)
    return float(right.mean())


def labels_survive(
    changes: Sequence[Change], backbone: Backbone, labelled: Labelled, extractor: Extractor
) -> list[bool]:
    """False for a change after which clearly fewer images get their label from their neighbours."""
    features, readable = _features(backbone, labelled.source, changes, extractor)
    labelled = labelled.part(readable)
    groups, ks = torch.from_numpy(labelled.groups), [min(len(labelled), weighted_knn.DEFAULT_KS[0])]

    def evidence(queries: Tensor) -> significance.Evidence:
        bank, apart, world = features[0], (groups, groups), extractor.world
        votes = weighted_knn.classify(
            bank, labelled.labels, queries, ks, labelled.task, world, apart
        )
        return labelled.evidence(votes[0])

    upright, *changed = map(evidence, features)
    return [significance.judge([significance.pair(each, upright)]) != ["worse"] for each in changed]


def _features(
    backbone: Backbone, source: Source, changes: Sequence[Change], extractor: Extractor
) -> tuple[Tensor, np.ndarray]:
    """[1 + changes, N, D], as they are and then changed, and which N could be read."""

    def of_each(images: Tensor) -> Tensor:
        views = [images, *(change(images) for change in changes)]
        return torch.stack([backbone.pooled(view) for view in views], dim=1)

    found = extractor.outputs(backbone, source, of_each)
    return found.values.unflatten(1, (1 + len(changes), -1)).transpose(0, 1), found.samples
