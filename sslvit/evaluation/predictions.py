"""What a model with a head says about each image."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sslvit import tasks
from sslvit.backbones.base import Backbone
from sslvit.data.images.decoder import size_of
from sslvit.data.loading.order import Ints
from sslvit.data.sources.source import UNLABELLED, Source
from sslvit.evaluation import embedding
from sslvit.evaluation.features import Extractor
from sslvit.runtime.console import say
from sslvit.tasks.classification import Classification
from sslvit.tasks.masks import mask_of

# The key, the class or tags or mask, and the confidence; then any probabilities, by class.
Prediction = tuple[Any, ...]


def predict(
    backbone: Backbone, source: Source, extractor: Extractor, probabilities: bool = False
) -> Iterator[Prediction]:
    """An unreadable image keeps its row, with no answer."""
    task = tasks.named(backbone.spec.task)(backbone.spec.classes)
    if task.dense:
        yield from _masks(backbone, source, extractor)
        return
    width = task.most_likely(torch.ones(1, len(task.outputs))).shape[1]

    def compute(images: Tensor) -> Tensor:
        p = task.probabilities(backbone.logits(images))
        return torch.cat([task.most_likely(p), p if probabilities else p[:, :0]], dim=1)

    found = extractor.outputs(backbone, source, compute)
    if isinstance(task, Classification) and set(source.classes) <= set(task.outputs):
        best = found.values[:, 0].long().numpy()
        _tell_accuracy(source, found.samples, np.array(task.outputs)[best])
    rows = dict(zip(found.samples.tolist(), found.values.numpy(), strict=True))
    names = titles(task.outputs)
    for sample, key in enumerate(source.unique_keys()):
        row = rows[sample].tolist() if sample in rows else []
        answer = task.prediction(row[:width]) if row else ("", 0.0)
        each = dict(zip(names, row[width:], strict=False)) if probabilities else None
        yield (key, *answer) if each is None else (key, *answer, each)


def _tell_accuracy(source: Source, samples: Ints, answers: np.ndarray) -> None:
    """So that a classifier can be scored as it is shipped, head and all."""
    labels = source.labels()[samples]
    known = (labels != UNLABELLED) & (not source.has_masks)
    if known.any():
        hits = answers[known] == np.array(source.classes)[labels[known]]
        say(f"Of the {len(hits):,} images that have a label, {hits.mean():.2%} get that answer.")


def titles(classes: list[str]) -> list[str]:
    """Of the probabilities. ImageNet has two classes called crane, so a repeat gets its number."""
    first = {name: i for i, name in reversed(list(enumerate(classes)))}
    return [name if first[name] == i else f"{name} ({i})" for i, name in enumerate(classes)]


def _masks(backbone: Backbone, source: Source, extractor: Extractor) -> Iterator[Prediction]:
    """Each [H, W], at its image's own size, numbers the model's classes."""
    work = extractor.through(backbone, source, backbone.logits, whole=True)
    found = embedding.on_disk(work, source, extractor)
    rows = {sample: row for row, sample in enumerate(found.samples.tolist())}
    for sample, key in enumerate(source.unique_keys()):
        if sample not in rows:
            yield key, None, 0.0
            continue
        logits = found.values[np.array([rows[sample]])].read().view(*backbone.grid, -1)
        size = size_of(work.decoder(source.read([sample])[0][0]))[::-1]
        yield key, mask_of(logits, size), float(logits.softmax(dim=2).amax(dim=2).mean())
