"""Logistic or ridge regression with scikit-learn's objective, on any device and in chunks.

N samples, D features, R principal axes, C outputs, F fits side by side.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.tasks.base import Task

_LOGITS_AT_ONCE = 1 << 24
_MOST_ITERATIONS = 150
_CURVATURE = 0.05  # about that of the cross-entropy near a good fit


class LinearHead(NamedTuple):
    weight: Tensor  # [D, C], or [D, F·C]
    bias: Tensor  # [C], or [F·C]

    def logits(self, features: Tensor) -> Tensor:
        return torch.addmm(self.bias, features.to(self.weight), self.weight)


def rows_at_once(task: Task) -> int:
    return _LOGITS_AT_ONCE // max(len(task.outputs), 1024)


class LogisticProblem:
    """Minimises the task's summed loss plus |W|² / 2c, where W acts on scaled features."""

    def __init__(self, features: Tensor, labels: Tensor, task: Task, standardize: bool) -> None:
        self.task, self.mean, self.rows = task, features.mean(dim=0), rows_at_once(task)
        self.spectrum, self.axes = _principal_axes(
            features.split(self.rows), self.mean, standardize
        )
        # With fewer samples than features, the samples' own coordinates are the cheaper ones.
        self.projected = len(features) <= features.shape[1]
        self.x = (features - self.mean) @ self.axes if self.projected else features
        self.labels = labels

    def fit(self, c: float, used: Tensor, start: Tensor | None, tolerance: float) -> Tensor:
        """Return F solutions [R + 1, F, C] along the axes, each for its sample weights `used`."""
        count = used.sum(dim=0).to(self.x)
        penalty = F.pad(torch.ones_like(self.spectrum), (0, 1))[:, None, None] / (
            c * count[:, None]
        )
        # L-BFGS works on whitened axes, where it needs tens of iterations rather than thousands.
        spectrum = F.pad(self.spectrum, (0, 1), value=1)[:, None, None]
        stretch = (_CURVATURE * spectrum + penalty).rsqrt().repeat(1, 1, len(self.task.outputs))
        whitened, shares = (
            torch.zeros_like(stretch) if start is None else start / stretch,
            used.to(self.x) / count,
        )

        def objective() -> Tensor:
            solution = whitened * stretch
            loss, gradient = self._loss(solution, shares)
            pull = penalty * solution
            whitened.grad = gradient.add_(pull).mul_(stretch)
            return loss + pull.mul_(solution).sum() / 2

        torch.optim.LBFGS(
            [whitened],
            max_iter=_MOST_ITERATIONS,
            history_size=5,
            tolerance_change=tolerance * len(count),
            line_search_fn="strong_wolfe",
        ).step(objective)
        return whitened * stretch

    def on_features(self, solution: Tensor) -> LinearHead:
        weight = self.axes @ solution[:-1].flatten(1)
        return LinearHead(weight, solution[-1].flatten() - self.mean @ weight)

    def held_out(self, solution: Tensor, folds: Tensor) -> Tensor:
        """Return the logits of each fold's samples in turn, by the fit that left them out."""
        heads = enumerate(map(self._head, solution.unbind(1)))
        return torch.cat([head.logits(self.x[folds == fold]) for fold, head in heads])

    def _head(self, solution: Tensor) -> LinearHead:
        if self.projected:
            return LinearHead(solution[:-1].flatten(1), solution[-1].flatten())
        return self.on_features(solution)

    def _loss(self, solution: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        head, loss, fits = self._head(solution), solution.new_zeros(()), solution.shape[1]
        by_weight, by_bias = torch.zeros_like(head.weight), torch.zeros_like(head.bias)
        chunks = (each.split(max(1, self.rows // fits)) for each in (self.x, self.labels, shares))
        for x, labels, share in zip(*chunks, strict=True):
            logits = head.logits(x).unflatten(1, (fits, -1))
            losses, error = self.task.loss_and_gradient(logits, labels)
            error = error.mul_(share[..., None]).flatten(1)
            loss += losses.mul_(share).sum()
            by_weight.addmm_(x.T, error)
            by_bias += error.sum(dim=0)
        if not self.projected:
            by_weight = self.axes.T @ (by_weight - self.mean.outer(by_bias))
        return loss, torch.cat([by_weight, by_bias[None]]).view_as(solution)


def _principal_axes(
    chunks: tuple[Tensor, ...], mean: Tensor, standardize: bool
) -> tuple[Tensor, Tensor]:
    """Return the variances [R] along the principal axes, and the map [D, R] onto those."""
    count = sum(map(len, chunks))
    variance = sum((x - mean).square().sum(dim=0).cpu().double() for x in chunks) / count
    assert isinstance(variance, Tensor)
    scale = (variance if standardize else variance.mean().expand_as(variance)).sqrt()
    scale = scale.where(scale > 1e-6 * scale.max(), 1.0)  # a constant feature says nothing
    if count <= len(mean):
        x = (torch.cat(chunks) - mean).cpu().double() / scale
        spectrum, mixtures = torch.linalg.eigh(x @ x.T / count)
        kept = spectrum > 1e-10 * spectrum.max()
        spectrum, axes = spectrum[kept], F.normalize(x.T @ mixtures[:, kept], dim=0)
    else:
        covariance = sum((x.T @ x).cpu().double() for x in (x - mean for x in chunks)) / count
        spectrum, axes = torch.linalg.eigh(covariance / scale.outer(scale))
    return spectrum.clamp_min(0).to(mean), (axes / scale[:, None]).to(mean)
