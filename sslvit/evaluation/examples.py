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
from sslvit.evaluation import embedding
from sslvit.evaluation.features import Extractor
from sslvit.evaluation.labels import Labelled
from sslvit.evaluation.row_file import RowFile
from sslvit.tasks import masks

MOST_VALUES = 1 << 26  # of patch features in memory. Past that, each image gives a random part.
_VALUES_AT_ONCE = 1 << 23

# From features [M, D] and their images' numbers [M] to K answers for each, [K, M, ...].
Answering = Callable[[Tensor, Tensor], Tensor]


class Rows(NamedTuple):
    features: Tensor  # [M, D]
    labels: Tensor  # [M], or for patches [M, classes]
    images: Tensor  # [M], the image that each is from


@dataclass(frozen=True)
class Examples:
    """One row for each image."""

    labelled: Labelled
    features: Any  # [N, D]
    unreadable: list[str] = field(default_factory=list)

    @property
    def rows_per_image(self) -> int:
        return 1

    def part(self, samples: Ints) -> Self:
        if len(samples) == len(self.labelled):
            return self
        return replace(self, labelled=self.labelled.part(samples), features=self.features[samples])

    def rows(self, most_values: int = MOST_VALUES) -> Rows:
        return Rows(self.features, self.labelled.labels, torch.arange(len(self.labelled)))

    def answers(self, of_rows: Answering) -> Tensor:  # [K, N, ...]
        return of_rows(self.features, torch.arange(len(self.labelled)))


@dataclass(frozen=True, kw_only=True)
class PatchExamples(Examples):
    """One row for each patch. They stay on disk until they are needed."""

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
            labels = masks.shares(mask, self.grid, len(labelled.task.classes))
            order = np.random.default_rng(labelled.draws[image]).permutation(len(labels))
            kept = order[labels.numpy()[order].any(axis=1)][: math.ceil(share * len(labels))]
            patches = self.patches(np.array([image]))[0]
            found.append((patches[kept], labels[kept], torch.full([len(kept)], image)))
        return Rows(*map(torch.cat, zip(*found, strict=True)))

    def maps(self, of_rows: Answering, samples: Ints) -> Tensor:  # [n, K, h, w, classes]
        images = torch.from_numpy(samples).repeat_interleave(self.rows_per_image)
        scores = of_rows(self.patches(samples).flatten(0, 1), images)
        return scores.unflatten(1, (len(samples), *self.grid)).transpose(0, 1)

    def answers(self, of_rows: Answering) -> Tensor:
        found = []
        for samples in self.chunks():
            pairs = zip(
                self.maps(of_rows, samples), self.labelled.masks(samples.tolist()), strict=True
            )
            found += [
                torch.stack([masks.counts(of_k, mask) for of_k in maps]) for maps, mask in pairs
            ]
        return torch.stack(found, dim=1)


def examples_of(
    backbone: Backbone, labelled: Labelled, extractor: Extractor, with_mean: bool = False
) -> Examples:
    if labelled.task.dense:
        return patches_of(backbone, labelled, extractor)
    found = embedding.features(backbone, labelled.source, extractor, with_mean)
    return Examples(labelled.part(found.samples), found.values, found.unreadable)


def patches_of(backbone: Backbone, labelled: Labelled, extractor: Extractor) -> PatchExamples:
    found = embedding.patches(backbone, labelled.source, extractor, whole=labelled.task.dense)
    return PatchExamples(
        labelled.part(found.samples),
        features=found.values,
        unreadable=found.unreadable,
        grid=backbone.grid,
        pooled_width=backbone.dim,
    )
