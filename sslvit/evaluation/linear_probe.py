"""A linear probe on features that are extracted once, tuned on held-out parts of train."""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.data.sources.source import Source
from sslvit.errors import require
from sslvit.evaluation.features import Extracted, Extractor, counts
from sslvit.evaluation.labels import Labelled
from sslvit.evaluation.logistic import Problem, rows_at_once
from sslvit.runtime.console import Progress
from sslvit.tasks.base import Task

MAX_CLASSES = 25_000  # the fit holds some dozens of copies of the weights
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
    held_out_accuracy: float | None


class Merit(NamedTuple):
    right: int
    log_likelihood: float  # which breaks ties


def score(
    backbone: Backbone,
    train: Labelled,
    val: Labelled,
    extractor: Extractor,
    seed: int = 0,
    other_poolings: bool = True,
) -> dict[str, Any]:
    check_classes(train.task)
    heads = heads_of(backbone, other_poolings)
    known, unseen = (extract(backbone, heads, part.source, extractor) for part in (train, val))
    train, val = train.part(known.samples), val.part(unseen.samples)
    device = extractor.world.device
    answers, choice = classify(known.values, train, unseen.values, heads, device, seed)
    chosen = {
        "head": choice.head,
        "standardized": choice.standardize,
        "c": choice.c,
        "held_out_top1": choice.held_out_accuracy,
    }
    return val.score(answers) | chosen | counts(known, unseen)


def check_classes(task: Task) -> None:
    require(
        len(task.outputs) <= MAX_CLASSES,
        f"There are {len(task.outputs):,} classes, and a linear probe takes at most "
        f"{MAX_CLASSES:,}. Check that the labels are classes and not ids, or use sslvit knn.",
    )


def heads_of(backbone: Backbone, other_poolings: bool) -> dict[str, int]:
    """How many of the leading columns of `extract` each head sees."""
    heads = {str(backbone.spec.pool): backbone.dim}
    if other_poolings and backbone.spec.pool == "cls" and backbone.spec.architecture:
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
    labels, task = train.labels.to(bank.device), train.task
    choice = _choose(bank, labels, task, heads, _held_out(train, seed))
    width = heads[choice.head]
    linear = Problem(bank[:, :width], labels, task, choice.standardize).fit(choice.c)
    parts = queries[:, :width].split(rows_at_once(task))
    return torch.cat([task.answers(linear.logits(part)) for part in parts]).cpu(), choice


def _held_out(train: Labelled, seed: int) -> list[Tensor]:
    """Masks that each hold out a fifth of every class, but never a class's only image."""
    labels = train.labels
    fold = (torch.from_numpy(train.ranks_in_class(seed)) + labels) % _FOLDS
    masks = [(fold == i) & (labels.bincount()[labels] > 1) for i in range(_FOLDS)]
    masks = [mask for mask in masks if mask.any()]
    before = itertools.accumulate((int(mask.sum()) for mask in masks), initial=0)
    return [mask for mask, held in zip(masks, before, strict=False) if held < _ENOUGH_HELD_OUT]


def _choose(
    bank: Tensor, labels: Tensor, task: Task, heads: dict[str, int], folds: list[Tensor]
) -> Choice:
    if not folds:
        return Choice(next(iter(heads)), True, _UNTUNED, None)
    held_out = sum(int(fold.sum()) for fold in folds)
    merits: dict[Choice, Merit] = {}
    with Progress("Fitting", 2 * len(heads)) as progress:
        for head, standardize in itertools.product(heads, (True, False)):
            path = _path(bank[:, : heads[head]], labels, task, standardize, folds)
            for c, merit in zip(STRENGTHS, path, strict=False):
                merits[Choice(head, standardize, c, 100 * merit.right / held_out)] = merit
            progress.advance(1)
    return max(merits, key=merits.__getitem__)


def _path(
    x: Tensor, labels: Tensor, task: Task, standardize: bool, folds: list[Tensor]
) -> list[Merit]:
    """On the held-out images, for each of `STRENGTHS` until nothing improves any more."""
    problems = [Problem(x[~fold], labels[~fold], task, standardize) for fold in folds]
    path, rows = list[Merit](), rows_at_once(task)
    for c in STRENGTHS:
        right, loss = 0, 0.0
        for problem, fold in zip(problems, folds, strict=True):
            linear = problem.fit(c)
            for features, truth in zip(x[fold].split(rows), labels[fold].split(rows), strict=True):
                logits = linear.logits(features)
                right += int(task.hits(task.answers(logits), truth).sum())
                loss += task.loss_and_gradient(logits, truth)[0].item()
        path.append(Merit(right, -loss))
        if all(_stalled(measure) for measure in zip(*path, strict=True)):
            break
    return path


def _stalled(values: tuple[float, ...]) -> bool:
    return len(values) - 1 - values.index(max(values)) >= _PATIENCE
