"""Self-training on masks: a model's masks of the pool, joined to the labelled images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.data.loading.order import Ints
from sslvit.data.sources.source import Joined, Relabelled, Source, Subset
from sslvit.data.targets import Mask, Targets
from sslvit.evaluation.labels import Labelled
from sslvit.evaluation.predicted_masks import PackedMask, PredictedMasks
from sslvit.features.extraction import Extractor

_POOL_PER_LABEL = 2  # The labelled images are repeated, until they are a third of all.


class PseudoMasks(NamedTuple):
    samples: Tensor  # [N] of DATA, without the unreadable ones
    shapes: Tensor  # [N, 2]
    ends: Tensor  # [N], of each one's bytes
    data: Tensor  # the bytes of all `PackedMask`s

    def mask(self, number: int) -> Mask:
        start = int(self.ends[number - 1]) if number else 0
        height, width = self.shapes[number].tolist()
        data = self.data[start : int(self.ends[number])].numpy().tobytes()
        return PackedMask((height, width), 1.0, data).whole()


def predict(model: Backbone, data: Source, pool: Ints, extractor: Extractor) -> PseudoMasks:
    found = PredictedMasks(model, Subset(data, pool), extractor)
    masks = {sample: mask for i, sample in enumerate(pool.tolist()) if (mask := found.get(i))}
    return PseudoMasks(
        torch.tensor(list(masks)),
        torch.tensor([mask.shape for mask in masks.values()]),
        torch.tensor([len(mask.data) for mask in masks.values()]).cumsum(0),
        torch.frombuffer(bytearray().join(m.data for m in masks.values()), dtype=torch.uint8),
    )


def training_set(train: Labelled, data: Source, pseudo: PseudoMasks) -> Source:
    repeats = max(round(len(pseudo.samples) / len(train) / _POOL_PER_LABEL), 1)
    own = np.arange(len(train)).repeat(repeats)
    images = Joined(Subset(train.source, own), Subset(data, pseudo.samples.numpy()))
    labels, reader = np.zeros(len(images), np.int64), _Reader(train.targets.subset(own), pseudo)
    return Relabelled(images, Targets.from_labels(data.name, train.task.outputs, labels, reader))


@dataclass(frozen=True)
class _Reader:
    own: Targets
    pseudo: PseudoMasks

    def __call__(self, samples: Sequence[int]) -> Iterator[Mask]:
        assert self.own.read_masks
        for sample in samples:
            if sample < len(self.own):
                yield from self.own.read_masks([sample])
            else:
                yield self.pseudo.mask(sample - len(self.own))
