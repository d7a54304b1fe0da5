"""Labelled images with their features, as the rows that a vote or a linear head learns from."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import Size
from sslvit.data.loading.order import Ints
from sslvit.data.targets import Mask
from sslvit.evaluation.labels import Labelled
from sslvit.features import embedding
from sslvit.features.extraction import Extractor
from sslvit.features.row_file import RowFile
from sslvit.tasks import segmentation

MOST_VALUES = 1 << 26  # of patch features in memory. Past that, each image gives a random part.
_VALUES_AT_ONCE = 1 << 23

# From features [M, D] and their images' numbers [M] to K predictions for each, [K, M, ...].
RowPredictor = Callable[[Tensor, Tensor], Tensor]


class Rows(NamedTuple):
    features: Tensor  # [M, D]
    labels: Tensor  # [M, ...]; for patches, each class's share
    images: Tensor  # [M], the image that each is from


@dataclass(frozen=True)
class Examples:
    """Labelled images with one row of features each."""

    labelled: Labelled
    features: Any  # [N, D]
    unreadable: list[str] = field(default_factory=list)

    @property
    def rows_per_image(self) -> int:
        return 1

    def subset(self, samples: Ints) -> Self:
        if len(samples) == len(self.labelled):
            return self
        return replace(
            self, labelled=self.labelled.subset(samples), features=self.features[samples]
        )

    def rows(self, most_values: int = MOST_VALUES) -> Rows:
        return Rows(self.features, self.labelled.labels, torch.arange(len(self.labelled)))

    def predict(self, predict_rows: RowPredictor) -> Tensor:  # [K, N, ...]
        return predict_rows(self.features, torch.arange(len(self.labelled)))


@dataclass(frozen=True, kw_only=True)
class PatchExamples(Examples):
    """Labelled images with a row for each patch, which stay on disk until they are needed."""

    features: RowFile  # see `embedding.patches`
    grid: Size
    pooled_width: int

    @property
    def rows_per_image(self) -> int:
        return math.prod(self.grid)

    def patches(self, samples: Ints) -> Tensor:  # [n, h·w, D]
        rows = self.features[samples].read()[:, self.pooled_width :]
        return rows.unflatten(1, (self.rows_per_image, -1))

    def chunks(self) -> list[Ints]:
        count = math.ceil(len(self.features) * self.features.width / _VALUES_AT_ONCE)
        return np.array_split(np.arange(len(self.features)), min(count, len(self.features)))

    def rows(self, most_values: int = MOST_VALUES) -> Rows:
        labelled, found = self.labelled, []
        share = most_values / (len(labelled) * (self.features.width - self.pooled_width))
        for image, mask in enumerate(labelled.masks(range(len(labelled)))):
            labels = segmentation.patch_labels(mask, self.grid, len(labelled.task.outputs))
            order = np.random.default_rng(labelled.shuffle_keys[image]).permutation(len(labels))
            kept = order[labels.numpy()[order].any(axis=1)][: math.ceil(share * len(labels))]
            patches = self.patches(np.array([image]))[0]
            found.append((patches[kept], labels[kept], torch.full([len(kept)], image)))
        return Rows(*map(torch.cat, zip(*found, strict=True)))

    def maps(self, predict_rows: RowPredictor, samples: Ints) -> Tensor:  # [n, K, h, w, classes]
        images = torch.from_numpy(samples).repeat_interleave(self.rows_per_image)
        scores = predict_rows(self.patches(samples).flatten(0, 1), images)
        return scores.unflatten(1, (len(samples), *self.grid)).transpose(0, 1)

    def predict(self, predict_rows: RowPredictor) -> Tensor:
        found = []
        for samples in self.chunks():
            pairs = zip(
                self.maps(predict_rows, samples), self.labelled.masks(samples.tolist()), strict=True
            )
            found += [torch.stack([_compared(of_k, mask) for of_k in maps]) for maps, mask in pairs]
        return torch.stack(found, dim=1)


def _compared(scores: Tensor, mask: Mask) -> Tensor:
    predicted = segmentation.mask_of(scores, mask.shape)
    return segmentation.compare_masks(predicted, mask, classes=scores.shape[2])


def examples_of(
    backbone: Backbone, labelled: Labelled, extractor: Extractor, with_mean: bool = False
) -> Examples:
    """Embed the readable images, or for masks their patches. `with_mean` adds the mean patch."""
    if labelled.task.dense:
        return patches_of(backbone, labelled, extractor)
    found = embedding.features(backbone, labelled.source, extractor, with_mean)
    return Examples(labelled.subset(found.samples), found.values, found.unreadable)


def patches_of(backbone: Backbone, labelled: Labelled, extractor: Extractor) -> PatchExamples:
    found = embedding.patches(backbone, labelled.source, extractor, whole=labelled.task.dense)
    return PatchExamples(
        labelled.subset(found.samples),
        features=found.values,
        unreadable=found.unreadable,
        grid=backbone.grid,
        pooled_width=backbone.dim,
    )
