"""Applies a model with a head: to score it on labelled images, and to predict for any."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sslvit import tasks
from sslvit.backbones.base import Backbone
from sslvit.data.images.decoder import size_of
from sslvit.data.sources.source import Source
from sslvit.evaluation import pictures
from sslvit.evaluation.labels import Labelled
from sslvit.features import embedding
from sslvit.features.extraction import Extractor
from sslvit.report.scores import ScoreSection
from sslvit.tasks.score import Score
from sslvit.tasks.segmentation import count_pixels, mask_of

Logits = Callable[[Tensor], Tensor]  # from normalised images to logits

_LOGITS_AT_ONCE = 1 << 26
# The key; the class, tags or mask and its confidence, or the measurements; then any probabilities.
Prediction = tuple[Any, ...]


def score(backbone: Backbone, head: Logits, val: Labelled, extractor: Extractor) -> Score:
    """Score a classifier, with the temperature that suits `val`. That changes no top-1 or mAP."""
    parts, task = math.ceil(len(val) * len(val.task.outputs) / _LOGITS_AT_ONCE), val.task
    outputs, samples, unreadable, temperature = [], [], [], 0.0
    for part in (np.arange(first, len(val), parts) for first in range(parts)):
        found = extractor.outputs(backbone, val.subset(part).source, head)
        samples.append(part[found.samples])
        temperature = temperature or task.temperature(found.values, val.labels[samples[-1]])
        outputs.append(task.predict(found.values / temperature))
        unreadable += found.unreadable
    read = np.concatenate(samples)
    val, predictions = val.subset(np.sort(read)), torch.cat(outputs)[read.argsort()]
    score = replace(val.score(predictions), temperature=temperature, unreadable={"val": unreadable})
    return val.diagnosed(score, predictions)


@dataclass
class Predictor:
    """A model's predictions for a dataset. All ranks must `run` it, and any may then read them."""

    backbone: Backbone
    source: Source
    extractor: Extractor
    probabilities: bool = False
    labelled: Labelled | None = None  # those images of `source` that have a label

    def __post_init__(self) -> None:
        spec = self.backbone.spec
        self.task = self.labelled.task if self.labelled else tasks.by_name(spec.task)(spec.classes)
        blank = torch.ones(1, len(self.task.outputs))
        # A row holds what `decode` needs, then any probabilities, then what `measure` needs.
        self._decoded = self.task.most_likely(blank).shape[1]
        self._measured = self._decoded + len(self.task.outputs) * self.probabilities

    def run(self) -> None:
        backbone, source = self.backbone, self.source
        self._found: Any
        if self.task.dense:
            self._pass = self.extractor.build_pass(backbone, source, backbone.logits, whole=True)
            self._found = embedding.on_disk(self._pass, source, self.extractor)
        else:
            self._found = self.extractor.outputs(backbone, source, self._compute)
        self._row_of = np.full(len(source), -1)
        self._row_of[self._found.samples] = np.arange(len(self._found.samples))

    def rows(self) -> Iterator[Prediction]:
        """Yield every image's prediction. An unreadable image keeps its row, with an empty one."""
        if self.task.dense:
            yield from self._masks()
            return
        names, values = titles(self.task.outputs), self._found.values.numpy()
        for key, number in zip(self.source.unique_keys(), self._row_of.tolist(), strict=True):
            row = values[number, : self._measured].tolist() if number >= 0 else []
            decoded = self.task.decode(row[: self._decoded] or None)
            each = [dict(zip(names, row[self._decoded :], strict=False))] * self.probabilities
            yield key, *decoded, *each

    def report(self, with_pictures: bool) -> ScoreSection | None:
        """Score the model as it is, on the labelled images that could be read."""
        rows = self._row_of[self.source.targets().known] if self.labelled else np.empty(0)
        if not (self.labelled and (rows >= 0).any()):
            return None
        val, rows = self.labelled.subset(np.flatnonzero(rows >= 0)), rows[rows >= 0]
        if self.task.dense:
            pairs = zip(rows, val.masks(range(len(val))), strict=True)
            predictions = torch.stack(
                [count_pixels(self._logits(row), mask) for row, mask in pairs]
            )
        else:
            predictions = self._found.values[rows, self._measured :]
        score = replace(val.score(predictions), unreadable={"val": self._found.unreadable})
        score = val.diagnosed(score, predictions)
        if not with_pictures:
            return ScoreSection(score)
        if not self.task.dense:
            return ScoreSection(score, pictures.of_mistakes(score, val.source, self.backbone))
        worst = [
            m.sample for m in self.task.mistakes(predictions, val.labels, pictures.MASKS_SHOWN)
        ]
        truths = dict(zip(worst, val.masks(worst), strict=True))
        masks = {i: mask_of(self._logits(rows[i]), truth.shape) for i, truth in truths.items()}
        drawn = pictures.of_masks(val, masks, self.backbone, str(score)) if masks else None
        return ScoreSection(score, masks=pictures.as_uri(drawn, "png") if drawn else None)

    def _compute(self, images: Tensor) -> Tensor:
        logits = self.backbone.logits(images)
        activations = self.task.activation(logits)
        parts = [self.task.most_likely(activations), *[activations] * self.probabilities]
        return torch.cat([*parts, self.task.predict(logits)] if self.labelled else parts, dim=1)

    def _logits(self, row: int) -> Tensor:  # [h, w, classes]
        return self._found.values[np.array([row])].read().view(*self.backbone.grid, -1)

    def _masks(self) -> Iterator[Prediction]:
        """Yield masks [H, W] of the model's class numbers, each at its image's own size."""
        for sample, key in enumerate(self.source.unique_keys()):
            if self._row_of[sample] < 0:
                yield key, None, 0.0
                continue
            logits = self._logits(self._row_of[sample])
            size = size_of(self._pass.decoder(self.source.read(sample)))[::-1]
            yield key, mask_of(logits, size), float(logits.softmax(dim=2).amax(dim=2).mean())


def titles(classes: list[str]) -> list[str]:
    """Return the probabilities' titles. A repeated class, as ImageNet's crane, gets its number."""
    first = {name: i for i, name in reversed(list(enumerate(classes)))}
    return [name if first[name] == i else f"{name} ({i})" for i, name in enumerate(classes)]
