"""Decides from pretrained features whether augmentations may rotate or flip a job's images."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GroupKFold, cross_val_score
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.data.sources.source import Source, Subset
from sslvit.evaluation import weighted_knn
from sslvit.evaluation.labels import Labelled
from sslvit.features.extraction import Extractor
from sslvit.jobs.planning import ROT90_IMAGES
from sslvit.jobs.pretrained import Pretrained
from sslvit.tasks.significance import GroupErrors, judge, paired_test

_UPRIGHT = 0.7  # if more turns than this are noticed, the images have an up
_RIDGE = 100.0

Augmentation = Callable[[Tensor], Tensor]  # of [B, C, H, W]


class Symmetries(NamedTuple):
    turns: bool
    flip: bool
    reasons: dict[str, str]


def find(
    pretrained: Pretrained, images: Source, selection: Labelled | None, extractor: Extractor
) -> Symmetries:
    """Allow quarter turns if the images have no up, and flips, unless either changes labels."""
    small = pretrained.at(pretrained.scaled(0.375, aspect=1) or pretrained.own.image_size)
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
        flip, *survive = _labels_survive([_flip, *[_rot90] * turns], small, selection, extractor)
        why_flip = "yes; the labels survive them." if flip else "no; they change the labels."
        if survive == [False]:
            turns, why_turns = False, "no; they change the labels."
    return Symmetries(turns, flip, {"Quarter turns": why_turns, "Flips": why_flip})


def _rot90(images: Tensor) -> Tensor:
    return images.rot90(1, (2, 3))


def _flip(images: Tensor) -> Tensor:
    return images.flip(3)


def turns_noticed(backbone: Backbone, images: Source, extractor: Extractor) -> float:
    """Return how often a linear classifier tells a turned image from an upright one."""
    subset = Subset(images, np.sort(images.spread(ROT90_IMAGES)))
    features, _ = _features(backbone, subset, [_rot90], extractor)
    count = features.shape[1]
    if count < 2:
        return 1.0
    x = features.flatten(0, 1).numpy()
    x = (x - x.mean(axis=0)) / (x.std(axis=0) + 1e-6)
    is_turned, image = np.divmod(np.arange(2 * count), count)
    folds = GroupKFold(min(5, count))
    right = cross_val_score(RidgeClassifier(_RIDGE), x, is_turned, groups=image, cv=folds)
    return float(right.mean())


def _labels_survive(
    changes: Sequence[Augmentation], backbone: Backbone, labelled: Labelled, extractor: Extractor
) -> list[bool]:
    """Return for each of `changes` whether k-NN is not clearly worse on the augmented images."""
    features, readable = _features(backbone, labelled.source, changes, extractor)
    labelled = labelled.subset(readable)
    groups, ks = torch.from_numpy(labelled.groups), [min(len(labelled), weighted_knn.DEFAULT_KS[0])]

    def errors(queries: Tensor) -> GroupErrors:
        bank, apart, world = features[0], (groups, groups), extractor.world
        votes = weighted_knn.vote(bank, labelled.labels, queries, ks, labelled.task, world, apart)
        return labelled.group_errors(votes[0])

    original, *augmented = map(errors, features)
    return [judge([paired_test(each, original)]) != ["worse"] for each in augmented]


def _features(
    backbone: Backbone, source: Source, augmentations: Sequence[Augmentation], extractor: Extractor
) -> tuple[Tensor, np.ndarray]:
    """Return features [1 + augmentations, N, D], the originals' first, and the N samples read."""

    def embed_views(images: Tensor) -> Tensor:
        views = [images, *(augment(images) for augment in augmentations)]
        return torch.stack([backbone.pooled(view) for view in views], dim=1)

    outputs = extractor.outputs(backbone, source, embed_views)
    features = outputs.values.unflatten(1, (1 + len(augmentations), -1))
    return features.transpose(0, 1), outputs.samples
