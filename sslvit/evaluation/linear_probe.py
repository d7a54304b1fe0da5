"""A linear probe on features that are extracted once, tuned on held-out parts of train."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.data.sources.source import Source
from sslvit.evaluation import metrics
from sslvit.evaluation.features import Extracted, Extractor, counts
from sslvit.evaluation.labels import Labelled
from sslvit.evaluation.logistic import Problem
from sslvit.runtime.console import Progress

STRENGTHS = [10 ** (power / 2) for power in range(-8, 5)]  # scikit-learn's C, strongest first
_UNTUNED = 0.1  # when no class has two images
_FOLDS = 5
_ENOUGH_HELD_OUT = 5000  # further folds are used until this many samples have been held out
_PATIENCE = 3  # ever weaker regularisation stops after this many settings without a gain
_SMALL = 5e7  # numbers. Up to here a fit runs on the host in fp64, the same for any threads.


@dataclass(frozen=True)
class Choice:
    head: str
    standardize: bool
    c: float
    held_out_top1: float | None


def score(
    backbone: Backbone,
    train: Labelled,
    val: Labelled,
    extractor: Extractor,
    seed: int = 0,
    other_poolings: bool = True,
) -> dict[str, Any]:
    heads = heads_of(backbone, other_poolings)
    known, unseen = (extract(backbone, heads, each.source, extractor) for each in (train, val))
    train, val, device = (
        train.part(known.samples),
        val.part(unseen.samples),
        extractor.world.device,
    )
    answers, choice = classify(known.values, train, unseen.values, heads, device, seed)
    chosen = {"head": choice.head, "standardized": choice.standardize, "c": choice.c}
    return (
        metrics.accuracies(answers, val)
        | chosen
        | {"held_out_top1": choice.held_out_top1}
        | counts(known, unseen)
    )


def heads_of(backbone: Backbone, other_poolings: bool) -> dict[str, int]:
    """How many of the leading columns of `extract` each head sees."""
    heads = {str(backbone.spec.pool): backbone.dim}
    if other_poolings and backbone.spec.pool == "cls":
        heads["cls+mean"] = 2 * backbone.dim
    return heads


def extract(
    backbone: Backbone, heads: dict[str, int], source: Source, extractor: Extractor
) -> Extracted:
    def both(images: Tensor) -> Tensor:
        found = backbone(images)
        return torch.cat([found.pooled, found.patches.float().mean(dim=1)], dim=1)

    return extractor.outputs(backbone, source, both if len(heads) > 1 else backbone.pooled)


def classify(
    bank: Tensor,
    train: Labelled,
    queries: Tensor,
    heads: dict[str, int],
    device: torch.device,
    seed: int,
) -> tuple[Tensor, Choice]:
    bank = bank.double() if bank.numel() <= _SMALL else bank.to(device)
    labels, classes = train.labels.to(bank.device), len(train.classes)
    choice = _choose(bank, labels, classes, heads, _held_out(train, seed))
    width = heads[choice.head]
    linear = Problem(bank[:, :width], labels, classes, choice.standardize).fit(choice.c)
    answers = [metrics.ranked(linear.logits(part[:, :width])) for part in queries.split(4096)]
    return torch.cat(answers).cpu(), choice


def _held_out(train: Labelled, seed: int) -> list[Tensor]:
    """Masks that each hold out a fifth of every class, but never a class's only image."""
    labels = train.labels
    fold = (torch.from_numpy(train.turns(seed)) + labels) % _FOLDS
    masks = [(fold == i) & (labels.bincount()[labels] > 1) for i in range(_FOLDS)]
    masks = [mask for mask in masks if mask.any()]
    before = itertools.accumulate((int(mask.sum()) for mask in masks), initial=0)
    return [mask for mask, held in zip(masks, before, strict=False) if held < _ENOUGH_HELD_OUT]


def _choose(
    bank: Tensor, labels: Tensor, classes: int, heads: dict[str, int], folds: list[Tensor]
) -> Choice:
    if not folds:
        return Choice(next(iter(heads)), True, _UNTUNED, None)
    held_out, tried = sum(int(fold.sum()) for fold in folds), []
    with Progress("Fitting", 2 * len(heads)) as progress:
        for head, standardize in itertools.product(heads, (True, False)):
            x, path = bank[:, : heads[head]], []
            problems = [Problem(x[~fold], labels[~fold], classes, standardize) for fold in folds]
            truth = torch.cat([labels[fold] for fold in folds])
            for c in STRENGTHS:
                fits = zip(problems, folds, strict=True)
                logits = torch.cat([problem.fit(c).logits(x[fold]) for problem, fold in fits])
                right = int((logits.argmax(dim=1) == truth).sum())
                merit = right, -F.cross_entropy(logits, truth).item()
                path.append(merit)
                tried.append((merit, Choice(head, standardize, c, 100 * right / held_out)))
                if all(_stalled(measure) for measure in zip(*path, strict=True)):
                    break
            del problems  # they hold copies of the features
            progress.advance(1)
    return max(tried, key=lambda each: each[0])[1]


def _stalled(values: tuple[float, ...]) -> bool:
    return len(values) - 1 - values.index(max(values)) >= _PATIENCE
