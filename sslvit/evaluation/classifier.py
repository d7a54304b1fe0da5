"""What a model with a head says about images."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.data.sources.source import Source
from sslvit.evaluation import metrics
from sslvit.evaluation.features import Extractor
from sslvit.evaluation.labels import Labelled
from sslvit.evaluation.predictions_csv import Prediction


def score(
    backbone: Backbone, logits: Callable[[Tensor], Tensor], val: Labelled, extractor: Extractor
) -> dict[str, Any]:
    def answers(images: Tensor) -> Tensor:
        found = logits(images)
        return metrics.ranked(found) + 0 * found[:, :1].float()  # so that a NaN is noticed

    found = extractor.outputs(backbone, val.source, answers)
    ranked, val = found.values.long(), val.part(found.samples)
    result = metrics.accuracies(ranked, val) | {"confusion": metrics.confusion(ranked, val)}
    return result | {"unreadable": {"val": found.unreadable}}


def predict(backbone: Backbone, source: Source, extractor: Extractor) -> list[Prediction]:
    def best(images: Tensor) -> Tensor:
        confidence, label = backbone.logits(images).softmax(dim=1).max(dim=1)
        return torch.stack([label.float(), confidence], dim=1)

    found, keys = extractor.outputs(backbone, source, best), source.keys()
    rows = [(key, "", 0.0) for key in keys]  # an unreadable image keeps its row, with no class
    for sample, (label, sure) in zip(found.samples, found.values.tolist(), strict=True):
        rows[sample] = keys[sample], backbone.spec.classes[int(label)], sure
    return rows
