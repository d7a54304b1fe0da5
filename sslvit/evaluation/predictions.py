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
from sslvit.data.sources.source import Source
from sslvit.evaluation import pictures, predicted_masks
from sslvit.evaluation.labels import Labelled
from sslvit.features.extraction import Extractor
from sslvit.report.scores import ScoreSection
from sslvit.tasks.score import Score

Logits = Callable[[Tensor], Tensor]  # from normalised images to logits

_LOGITS_AT_ONCE = 1 << 26
# The key; the class, tags or mask and its confidence, or the measurements; then any probabilities.
Prediction = tuple[Any, ...]


def score(backbone: Backbone, head: Logits, val: Labelled, extractor: Extractor) -> Score:
    """Score a classifier, with the temperature that suits `val`. That changes no top-1 or mAP."""
    if val.task.dense:
        return predicted_masks.compare(backbone, val, extractor).score()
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
    """A head's predictions for a dataset. All ranks must `run` it, and any may then read them."""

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
        self._found = self.extractor.outputs(self.backbone, self.source, self._compute)
        self._row_of = np.full(len(self.source), -1)
        self._row_of[self._found.samples] = np.arange(len(self._found.samples))

    def rows(self) -> Iterator[Prediction]:
        """Yield every image's prediction. An unreadable image keeps its row, with an empty one."""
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
        predictions = self._found.values[rows.tolist(), self._measured :]
        score = replace(val.score(predictions), unreadable={"val": self._found.unreadable})
        score = val.diagnosed(score, predictions)
        if not with_pictures:
            return ScoreSection(score)
        return ScoreSection(score, pictures.of_mistakes(score, val.source, self.backbone))

    def _compute(self, images: Tensor) -> Tensor:
        logits = self.backbone.logits(images)
        activations = self.task.activation(logits)
        parts = [self.task.most_likely(activations), *[activations] * self.probabilities]
        return torch.cat([*parts, self.task.predict(logits)] if self.labelled else parts, dim=1)


class MaskPredictor(Predictor):
    """The same for masks, which are at each image's own size."""

    def run(self) -> None:
        self.masks = predicted_masks.PredictedMasks(self.backbone, self.source, self.extractor)

    def rows(self) -> Iterator[Prediction]:
        for sample, key in enumerate(self.source.unique_keys()):
            mask = self.masks.get(sample)
            yield (key, mask.whole(), mask.confidence) if mask else (key, None, 0.0)

    def report(self, with_pictures: bool) -> ScoreSection | None:
        if not self.labelled:
            return None
        found = self.masks.against(self.labelled, np.flatnonzero(self.source.targets().known))
        return found and (found.section() if with_pictures else ScoreSection(found.score()))


def titles(classes: list[str]) -> list[str]:
    """Return the probabilities' titles. A repeated class, as ImageNet's crane, gets its number."""
    first = {name: i for i, name in reversed(list(enumerate(classes)))}
    return [name if first[name] == i else f"{name} ({i})" for i, name in enumerate(classes)]
