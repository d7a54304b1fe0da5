"""A linear head on frozen features, tuned and calibrated on held-out parts of train."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import with_head
from sslvit.errors import require
from sslvit.evaluation import splits
from sslvit.evaluation.examples import MOST_VALUES, Examples
from sslvit.evaluation.logistic import MOST_COPIED, LinearHead, LogisticProblem, rows_at_once
from sslvit.runtime.console import Progress
from sslvit.runtime.storage import Json
from sslvit.tasks.base import Task
from sslvit.tasks.classification import TOP1

MAX_CLASSES = 25_000  # the fit holds some dozens of copies of the weights
STRENGTHS = [10 ** (power / 2) for power in range(-8, 5)]  # scikit-learn's C, strongest first
_UNTUNED = 0.1  # when no class has two images
_PATIENCE = 3  # ever weaker regularisation stops after this many settings without a gain
_COSTLY = 1e9  # products in a pass. Up to here the fit that is kept is in fp64, on the host.
_HELD_OUT, _FEWER_HELD_OUT = 5000, 2000  # rows that tuning scores, and if passes are costly
_QUICK = 1e6  # numbers, whose fit needs no progress bar
_ROUGH, _FINE = 3e-5, 1e-7  # changes of the loss at which a fit stops: to tune, and to keep

Poolings = dict[str, slice]  # the columns of the features that a head may read, by name


class Trial(NamedTuple):
    """How one setting does on the held-out rows."""

    accuracy: float  # weighted as the task counts them
    log_likelihood: float  # which breaks ties, and alone decides for other tasks
    c: float
    logits: Tensor
    solution: Tensor | None = None  # the mean of the folds'

    def merit(self) -> tuple[float, float]:
        return self.accuracy, self.log_likelihood


class LinearProbe(NamedTuple):
    task: Task
    linear: LinearHead
    pooling: str
    columns: slice
    standardized: bool
    c: float
    held_out_top1: float | None

    def __str__(self) -> str:
        return f"{self.pooling}, C={self.c:.2g}"

    def settings(self) -> Json:
        chosen = {"head": self.pooling, "standardized": self.standardized, "c": self.c}
        return chosen | ({"held_out_top1": self.held_out_top1} if TOP1 in self.task.metrics else {})

    def predict_rows(self, features: Tensor, images: Tensor) -> Tensor:
        parts = features[:, self.columns].split(rows_at_once(self.task))
        predictions = [self.task.predict(self.linear.logits(x)).cpu().float() for x in parts]
        return torch.cat(predictions)[None]

    def predict(self, val: Examples) -> Tensor:
        return val.predict(self.predict_rows)

    def weight_and_bias(self) -> tuple[Tensor, Tensor]:  # [O, D] and [O]
        return self.linear.weight.T.cpu().float(), self.linear.bias.cpu().float()

    def attach_to(self, backbone: Backbone) -> Backbone:
        """Return a model of that backbone with this head."""
        pool = "mean" if self.columns.start else backbone.spec.pool
        return with_head(backbone, *self.weight_and_bias(), pool=pool, **self.task.head._asdict())


def check_classes(task: Task) -> None:
    require(
        len(task.outputs) <= MAX_CLASSES,
        f"There are {len(task.outputs):,} classes, and a linear probe takes at most "
        f"{MAX_CLASSES:,}. Check that the labels are classes and not ids, or use sslvit knn.",
    )


def poolings_of(backbone: Backbone, train: Examples, to_save: bool = False) -> Poolings:
    """Return what a head may read. A model has one pooling, so a head to save cannot read two."""
    if train.labelled.task.dense:
        return {"patches": slice(None)}
    poolings = {str(backbone.spec.pool): slice(backbone.dim)}
    if train.features.shape[1] == backbone.dim:
        return poolings
    if not to_save:
        return poolings | {"cls+mean": slice(None)}
    return poolings | ({"mean": slice(backbone.dim, None)} if "mean" in backbone.pools else {})


def fit(
    train: Examples, poolings: Poolings, device: torch.device, most_values: int = MOST_VALUES
) -> LinearProbe:
    """Choose the pooling, scaling and C by cross-validation, then fit to all and calibrate."""
    features, labels, images = train.rows(most_values)
    task, quiet = train.labelled.task, features.numel() < _QUICK
    features = features.double() if features.numel() <= MOST_COPIED else features.to(device)
    costly = features.numel() * len(task.outputs) > _COSTLY
    enough = _FEWER_HELD_OUT if costly else _HELD_OUT
    by_image = splits.for_tuning(train.labelled, enough, len(features) / len(train.labelled))
    labels, folds = (
        labels.to(features.device),
        torch.from_numpy(by_image)[images].to(features.device),
    )
    # The labels of the rows that are held out, in the order of their folds.
    truth = labels[folds.argsort(stable=True)[int((folds == splits.NEVER).sum()) :]]

    best, settings = None, list(itertools.product(poolings, (True, False)))
    with Progress("Fitting", len(settings), quiet=quiet) as progress:
        for pooling, standardize in settings if len(truth) else settings[:1]:
            problem = LogisticProblem(features[:, poolings[pooling]], labels, task, standardize)
            trial = max(_regularisation_path(problem, folds, truth), key=Trial.merit)
            if best is None or trial.merit() > best[0].merit():
                best = trial, problem, pooling, standardize
            progress.advance(1)
    assert best
    trial, problem, pooling, standardize = best

    used = task.weights(labels.cpu())[:, None].to(features)
    solver = problem.in_fp32() if costly else problem
    solution = solver.fit(trial.c, used, trial.solution, _FINE).to(features)
    top1 = None
    if len(truth):
        solution /= task.temperature(trial.logits, truth)
        if (hits := task.hits(trial.logits, truth)) is not None:
            top1 = 100 * int(hits.sum()) / len(hits)
    weight, bias = problem.on_features(solution)
    weight, bias = task.unscale_head(weight.T, bias)
    linear = LinearHead(weight.T, bias)
    return LinearProbe(task, linear, pooling, poolings[pooling], standardize, trial.c, top1)


def _regularisation_path(problem: LogisticProblem, folds: Tensor, truth: Tensor) -> Iterator[Trial]:
    """Yield a trial for each of `STRENGTHS` until none improves. All folds are fitted at once."""
    if not len(truth):
        yield Trial(0, 0, _UNTUNED, truth)
        return
    problem, task, merits = problem.in_fp32(), problem.task, []
    last = start = None
    labels, known = problem.labels.cpu(), folds.cpu()[:, None] != torch.arange(int(folds.max()) + 1)
    used = torch.zeros(known.shape, dtype=torch.float64)
    for column, rows in zip(used.T, known.T, strict=True):
        column[rows] = task.weights(labels[rows])
    used, weights = used.to(problem.x), task.weights(truth.cpu())
    for c in STRENGTHS:
        solution = problem.fit(c, used, start, _ROUGH)
        # The path is nearly straight in log C, so going on along it saves two steps in three.
        last, start = solution, solution if last is None else 2 * solution - last
        logits = problem.held_out(solution, folds)
        hits = task.hits(logits, truth)
        losses = task.loss_and_gradient(logits[:, None], truth)[0][:, 0].cpu().double()
        accuracy = 0.0 if hits is None else round(float(weights[hits.cpu()].sum()), 6)
        merits.append((accuracy, -float(weights @ losses)))
        yield Trial(*merits[-1], c, logits, solution.mean(dim=0, keepdim=True))
        if all(_stalled(measure) for measure in zip(*merits, strict=True)):
            return


def _stalled(values: tuple[float, ...]) -> bool:
    return len(values) - 1 - values.index(max(values)) >= _PATIENCE
