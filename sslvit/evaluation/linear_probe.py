"""A linear head on frozen features, tuned and calibrated on held-out parts of train."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import with_head
from sslvit.errors import require
from sslvit.evaluation import splits
from sslvit.evaluation.examples import MOST_VALUES, Examples
from sslvit.evaluation.logistic import Linear, Problem, rows_at_once
from sslvit.runtime.console import Progress
from sslvit.tasks import calibration
from sslvit.tasks.base import Task
from sslvit.tasks.classification import Classification

MAX_CLASSES = 25_000  # the fit holds some dozens of copies of the weights
STRENGTHS = [10 ** (power / 2) for power in range(-8, 5)]  # scikit-learn's C, strongest first
_UNTUNED = 0.1  # when no class has two images
_PATIENCE = 3  # ever weaker regularisation stops after this many settings without a gain
_SMALL = 5e7  # numbers. Up to here a fit runs on the host in fp64, the same for any threads.
_QUICK = 1e6  # numbers, whose fit needs no progress bar
_ROUGH, _FINE = 3e-5, 1e-7  # changes of the loss at which a fit stops: to tune, and to keep

Heads = dict[str, slice]  # the columns of the features that each one sees


class Trial(NamedTuple):
    """One setting, on the held-out rows."""

    right: float  # weighted as the task counts them
    log_likelihood: float  # which breaks ties, and alone decides for tags and masks
    c: float
    logits: Tensor

    def merit(self) -> tuple[float, float]:
        return self.right, self.log_likelihood


class LinearProbe(NamedTuple):
    task: Task
    linear: Linear
    columns: slice
    facts: dict[str, Any]  # what was chosen

    def of_rows(self, features: Tensor, images: Tensor) -> Tensor:
        parts = features[:, self.columns].split(rows_at_once(self.task))
        answers = [self.task.answers(self.linear.logits(x)).cpu().float() for x in parts]
        return torch.cat(answers)[None]

    def answers(self, val: Examples) -> Tensor:
        return val.answers(self.of_rows)

    def weight_and_bias(self) -> tuple[Tensor, Tensor]:  # [O, D] and [O]
        return self.linear.weight.T.cpu().float(), self.linear.bias.cpu().float()

    def on(self, backbone: Backbone, **changes: Any) -> Backbone:
        weight, bias = self.weight_and_bias()
        changes["pool"] = "mean" if self.columns.start else backbone.spec.pool
        return with_head(backbone, weight, bias, **changes)


def check_classes(task: Task) -> None:
    require(
        len(task.outputs) <= MAX_CLASSES,
        f"There are {len(task.outputs):,} classes, and a linear probe takes at most "
        f"{MAX_CLASSES:,}. Check that the labels are classes and not ids, or use sslvit knn.",
    )


def heads_of(backbone: Backbone, train: Examples, to_save: bool = False) -> Heads:
    """A model has one pooling, so a head that is to be saved cannot read two."""
    if train.labelled.task.dense:
        return {"patches": slice(None)}
    heads = {str(backbone.spec.pool): slice(backbone.dim)}
    if train.features.shape[1] == backbone.dim:
        return heads
    if not to_save:
        return heads | {"cls+mean": slice(None)}
    return heads | ({"mean": slice(backbone.dim, None)} if "mean" in backbone.pools else {})


def fit(
    train: Examples, heads: Heads, device: torch.device, most_values: int = MOST_VALUES
) -> LinearProbe:
    bank, labels, images = train.rows(most_values)
    task, quiet = train.labelled.task, bank.numel() < _QUICK
    bank = bank.double() if bank.numel() <= _SMALL else bank.to(device)
    by_image = splits.for_tuning(train.labelled, len(bank) / len(train.labelled))
    labels, folds = labels.to(bank.device), torch.from_numpy(by_image)[images].to(bank.device)
    truth = labels[folds.argsort(stable=True)[int((folds == splits.NEVER).sum()) :]]

    best, settings = None, list(itertools.product(heads, (True, False)))
    with Progress("Fitting", len(settings), quiet=quiet) as progress:
        for head, standardize in settings if len(truth) else settings[:1]:
            problem = Problem(bank[:, heads[head]], labels, task, standardize)
            trial = max(_path(problem, folds, truth), key=Trial.merit)
            if best is None or trial.merit() > best[0].merit():
                best = trial, problem, head, standardize
            progress.advance(1)
    assert best
    trial, problem, head, standardize = best

    solution = problem.fit(trial.c, task.weights(labels.cpu())[:, None].to(bank), None, _FINE)
    facts = {"head": head, "standardized": standardize, "c": trial.c}
    if isinstance(task, Classification):
        hits = task.hits(trial.logits, truth) if len(truth) else None
        facts["held_out_top1"] = None if hits is None else 100 * int(hits.sum()) / len(hits)
    if len(truth):
        solution /= calibration.temperature(task, trial.logits, truth)
    return LinearProbe(task, problem.on_features(solution), heads[head], facts)


def _path(problem: Problem, folds: Tensor, truth: Tensor) -> Iterator[Trial]:
    """For each of `STRENGTHS`, until nothing improves any more. All folds are fitted at once."""
    if not len(truth):
        yield Trial(0, 0, _UNTUNED, truth)
        return
    task, solution, merits = problem.task, None, []
    labels, known = problem.labels.cpu(), folds.cpu()[:, None] != torch.arange(int(folds.max()) + 1)
    used = torch.zeros(known.shape, dtype=torch.float64)
    for column, rows in zip(used.T, known.T, strict=True):
        column[rows] = task.weights(labels[rows])
    used, weights = used.to(problem.x), task.weights(truth.cpu())
    for c in STRENGTHS:
        solution = problem.fit(c, used, solution, _ROUGH)
        logits = problem.held_out(solution, folds)
        hits = task.hits(logits, truth)
        losses = task.loss_and_gradient(logits[:, None], truth)[0][:, 0].cpu().double()
        right = 0.0 if hits is None else round(float(weights[hits.cpu()].sum()), 6)
        merits.append((right, -float(weights @ losses)))
        yield Trial(*merits[-1], c, logits)
        if all(_stalled(measure) for measure in zip(*merits, strict=True)):
            return


def _stalled(values: tuple[float, ...]) -> bool:
    return len(values) - 1 - values.index(max(values)) >= _PATIENCE
