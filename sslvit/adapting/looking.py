"""What the images themselves say: how large they are, and whether they may be turned or flipped."""

import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import torch
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GroupKFold, cross_val_score
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.data.images.reading import UnreadableImage, open_image
from sslvit.data.sources.source import Source
from sslvit.data.sources.subset import Subset
from sslvit.evaluation import weighted_knn
from sslvit.evaluation.features import Extractor
from sslvit.evaluation.labels import Labelled
from sslvit.tasks import significance

_LOOKED_AT = 96  # images
_MEASURED = 16
_RIDGE = 100.0

Change = Callable[[Tensor], Tensor]  # of [B, C, H, W]


def turned(images: Tensor) -> Tensor:
    return images.rot90(1, (2, 3))


def flipped(images: Tensor) -> Tensor:
    return images.flip(3)


def usual_side(images: Source) -> float:
    """In pixels, of a square with the median image's area."""
    sides = []
    for data, _ in images.iterate(images.spread(_MEASURED)):
        with suppress(UnreadableImage):
            sides.append(math.sqrt(math.prod(open_image(data)[0].size)))
    return statistics.median(sides or [math.inf])


def turns_noticed(backbone: Backbone, images: Source, extractor: Extractor) -> float:
    """How often a linear classifier tells a turned image from an upright one. 0.5 is guessing."""
    some = Subset(images, np.sort(images.spread(_LOOKED_AT)))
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
