"""Regression: one or more measurements for each image, any of which may be missing (NaN).

Heads learn standardised targets by least squares. Models, predictions and metrics are in the
targets' own units, and a metric of several targets is their mean.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import scipy
import torch
from torch import Tensor

from sslvit.data.targets import Targets
from sslvit.errors import require, some_of
from sslvit.tasks import significance
from sslvit.tasks.base import Mistake, Task
from sslvit.tasks.score import Figures, Metric, Score
from sslvit.tasks.significance import GroupErrors

RMSE = Metric("rmse", "RMSE", False, (0, np.inf))
_MOST_GRADES = 20  # steps from the lowest whole number to the highest, for `qwk`
_MOST_POINTS = 500  # of each target, in the plot of predicted against true


class Regression(Task):
    name = "regression"
    metrics = (
        RMSE,
        Metric("mae", "MAE", False, (0, np.inf)),
        Metric("r2", "R²", bounds=(-np.inf, 1)),
        Metric("spearman", "Spearman", bounds=(-1, 1)),
        Metric("qwk", "QWK", bounds=(-1, 1)),
    )

    def __init__(self, outputs: Sequence[str], train: np.ndarray | None = None) -> None:
        """`train` [N, O] gives the mean and deviation by which the targets are standardised."""
        super().__init__(outputs)
        if train is not None:
            self.target_scale = torch.tensor(np.stack([np.nanmean(train, 0), np.nanstd(train, 0)]))

    @classmethod
    def claims(cls, targets: Targets) -> bool:
        return targets.kind == "numbers"

    @classmethod
    def of(cls, train: Targets, val: Targets | None = None) -> Self:
        for name, column in zip(train.names, train.values[train.known].T, strict=True):
            require(
                len(np.unique(column[~np.isnan(column)])) > 1,
                f"{name} does not vary among the images of {train.origin}, so there is nothing to "
                "learn. Name other columns with --label-column.",
            )
        return cls(train.names, train.values[train.known])

    def encode(self, targets: Targets) -> Targets:
        if len(targets.names) == len(self.outputs) == 1:  # whatever each table calls it
            return replace(targets, names=self.outputs)
        require(
            set(self.outputs) & set(targets.names),
            f"{targets.origin} has none of the columns {some_of(self.outputs)}. Targets are "
            "matched by their titles.",
        )
        return targets.reindex(self.outputs)

    def blank_label(self) -> Tensor:
        return self.unscale(torch.zeros(len(self.outputs), dtype=torch.float64)).float()

    def targets(self, labels: Tensor) -> Tensor:
        mean, std = self.scale_for(labels)
        return ((labels - mean) / std).float()

    def mix(self, shares: Tensor, targets: Tensor) -> Tensor:
        missing = shares @ targets.isnan().to(shares) > 0
        return (shares @ targets.nan_to_num()).masked_fill(missing, torch.nan)

    def strata(self, labels: Tensor) -> np.ndarray:
        """Return the fifth, or for few images the coarser share, that the first target is in."""
        values, parts = labels[:, 0].numpy(), min(5, max(len(labels) // 10, 1))
        known = np.sort(values[~np.isnan(values)])
        edges = known[len(known) * np.arange(1, parts) // parts] if len(known) else known
        return np.unique(np.searchsorted(edges, values, "right"), return_inverse=True)[1]

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        errors = (logits.float() - targets.nan_to_num()) * ~targets.isnan()
        return errors.square().sum(dim=1).mean() / 2

    def loss_and_gradient(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        errors = (logits - self.targets(labels).to(logits)[:, None]).nan_to_num_()
        return errors.square().sum(dim=2) / 2, errors

    def vote(self, weights: Tensor, labels: Tensor) -> Tensor:
        weights = weights.double()[..., None] * ~labels.isnan()  # [N, k, O]
        means = (weights * labels.nan_to_num()).sum(dim=1) / weights.sum(dim=1)
        return means.where(~means.isnan(), self.scale_for(means)[0]).float()

    def measure(self, predictions: Tensor, labels: Tensor, groups: np.ndarray) -> Score:
        per_target = {
            name: _figures(predicted, true) | {"samples": len(true)}
            for name, predicted, true, _ in self._columns(predictions, labels)
        }
        replicates = np.array(self.group_errors(predictions, labels, groups).replicates)
        figures: Figures = {}
        for metric in self.metrics:
            values = [x for each in per_target.values() if (x := each[metric.name]) is not None]
            figures[metric.name] = float(np.mean(values)) if values else None
        rmse = figures["rmse"] or 0.0
        # One group shows no spread, and JSON has no infinity.
        interval = significance.jackknife(rmse, replicates, (0, 1e300))
        chance = self.chance(predictions, labels)
        return Score(
            self.metrics, figures, {"rmse": interval}, chance=chance, per_target=per_target
        )

    def group_errors(self, predictions: Tensor, labels: Tensor, groups: np.ndarray) -> GroupErrors:
        kept = significance.blocks(groups)
        by_target = [
            _root_mean((predicted - true) ** 2, kept[:, known])
            for _, predicted, true, known in self._columns(predictions, labels)
        ]
        score, *replicates = np.mean(by_target, axis=0).tolist()
        return GroupErrors(score, replicates=replicates)

    def chance(self, predictions: Tensor, labels: Tensor) -> float:
        return float(np.mean([true.std() for _, _, true, _ in self._columns(predictions, labels)]))

    def with_diagnostics(self, score: Score, predictions: Tensor, labels: Tensor) -> Score:
        points = {
            name: np.stack([true, predicted], axis=1)[:: 1 + len(true) // _MOST_POINTS].tolist()
            for name, predicted, true, _ in self._columns(predictions, labels)
        }
        return replace(score, points=points)

    def mistakes(self, predictions: Tensor, labels: Tensor, count: int) -> list[Mistake]:
        spread = (labels - labels.nanmean(dim=0)).square().nanmean(dim=0).sqrt().clamp_min(1e-30)
        errors = ((predictions - labels).abs() / spread).nan_to_num().amax(dim=1)

        def in_words(values: Tensor) -> str:
            return ", ".join("?" if x != x else RMSE.format(x) for x in values.tolist())

        worst = errors.argsort(descending=True, stable=True)[:count].tolist()
        return [Mistake(i, in_words(labels[i]), in_words(predictions[i])) for i in worst]

    @property
    def columns(self) -> list[str]:
        return self.outputs

    def decode(self, row: list[float] | None) -> tuple[float | None, ...]:
        return tuple(row) if row else (None,) * len(self.outputs)

    def _columns(
        self, predictions: Tensor, labels: Tensor
    ) -> list[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
        """Return each target that is scored: its predictions, its truth, and which have it."""
        columns = zip(self.outputs, predictions.double().T.numpy(), labels.T.numpy(), strict=True)
        found = [(name, ours, true, ~np.isnan(true)) for name, ours, true in columns]
        found = [(name, ours[has], true[has], has) for name, ours, true, has in found if has.any()]
        require(
            found, f"None of the images that are scored has a value of {some_of(self.outputs)}."
        )
        return found


def _root_mean(squares: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Return the root of the mean over each row of `kept` [K, N], of which row 0 keeps all."""
    counts = kept.sum(axis=1)
    roots = np.sqrt(np.array([squares[row].sum() for row in kept]) / counts.clip(min=1))
    return np.where(counts > 0, roots, roots[0])


def _figures(predicted: np.ndarray, true: np.ndarray) -> Figures:
    from sklearn.metrics import cohen_kappa_score

    errors, varies = predicted - true, true.min() < true.max()
    figures: Figures = dict.fromkeys(("rmse", "mae", "r2", "spearman", "qwk"))
    figures |= {"rmse": float(np.sqrt(np.mean(errors**2))), "mae": float(np.abs(errors).mean())}
    if not varies:
        return figures
    with warnings.catch_warnings(action="ignore"):  # of predictions that are all the same
        figures["spearman"] = float(np.nan_to_num(scipy.stats.spearmanr(predicted, true).statistic))
    figures["r2"] = float(1 - np.mean(errors**2) / true.var())
    if not (true % 1).any() and np.ptp(true) <= _MOST_GRADES:
        grades = np.arange(int(true.min()), int(true.max()) + 1)
        pair = true.astype(int), predicted.round().clip(grades[0], grades[-1]).astype(int)
        figures["qwk"] = float(cohen_kappa_score(*pair, labels=grades, weights="quadratic"))
    return figures
