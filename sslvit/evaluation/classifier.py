"""What a model with a head says about images."""

from collections.abc import Callable

import torch
from torch import Tensor

from sslvit import tasks
from sslvit.backbones.base import Backbone
from sslvit.data.sources.source import Source
from sslvit.evaluation.features import Extractor
from sslvit.evaluation.labels import Labelled
from sslvit.evaluation.predictions_csv import Prediction
from sslvit.tasks.base import Score


def score(
    backbone: Backbone, logits_of: Callable[[Tensor], Tensor], val: Labelled, extractor: Extractor
) -> Score:
    def answers_of(images: Tensor) -> Tensor:
        logits = logits_of(images)
        finite = logits.isfinite().all(dim=1, keepdim=True)
        return val.task.answers(logits).float().where(finite, torch.nan)  # for the extractor to see

    found = extractor.outputs(backbone, val.source, answers_of)
    readable = val.part(found.samples)
    mistakes = val.task.mistakes(found.values, readable.labels)
    return readable.score(found.values) | mistakes | {"unreadable": {"val": found.unreadable}}


def predict(backbone: Backbone, source: Source, extractor: Extractor) -> list[Prediction]:
    task = tasks.named(backbone.spec.task)(backbone.spec.classes)
    found = extractor.outputs(backbone, source, lambda x: task.most_likely(backbone.logits(x)))
    keys = source.unique_keys()
    rows = [(key, "", 0.0) for key in keys]  # an unreadable image keeps its row, with no class
    for sample, row in zip(found.samples, found.values.tolist(), strict=True):
        rows[sample] = keys[sample], *task.prediction(row)
    return rows
