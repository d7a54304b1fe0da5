"""Logistic regression with scikit-learn's objective, on any device and in chunks.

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


class Linear(NamedTuple):
    weight: Tensor  # [D, C], or [F, D, C]
    bias: Tensor  # [1, C], or [F, 1, C]

    def logits(self, features: Tensor) -> Tensor:
        return (features.to(self.weight) @ self.weight).add_(self.bias)

    def of_fit(self, number: int) -> "Linear":
        return Linear(self.weight[number], self.bias[number])


def rows_at_once(task: Task) -> int:
    return _LOGITS_AT_ONCE // max(len(task.outputs), 1024)


class Problem:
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
        """Solutions [F, R + 1, C] along the axes, each for the samples that `used` [F, N] marks."""
        used = used.to(self.x)
        count = used.sum(dim=1)[:, None, None]
        # L-BFGS works on whitened axes, where it needs tens of iterations rather than thousands.
        penalty = F.pad(torch.ones_like(self.spectrum), (0, 1))[:, None] / (c * count)
        stretch = (_CURVATURE * F.pad(self.spectrum, (0, 1), value=1)[:, None] + penalty).rsqrt()
        zeros = stretch.new_zeros(*stretch.shape[:2], len(self.task.outputs))
        whitened, weights = (zeros if start is None else start) / stretch, used / count[:, 0]

        def objective() -> Tensor:
            solution = whitened * stretch
            loss, gradient = self._loss(solution, weights)
            pull = penalty * solution
            whitened.grad = gradient.add_(pull).mul_(stretch)
            return loss + pull.mul_(solution).sum() / 2

        torch.optim.LBFGS(
            [whitened],
            max_iter=_MOST_ITERATIONS,
            history_size=10,
            tolerance_change=tolerance * len(used),
            line_search_fn="strong_wolfe",
        ).step(objective)
        return whitened * stretch

    def on_features(self, solution: Tensor) -> Linear:
        weight = self.axes @ solution[:, :-1]
        return Linear(weight, solution[:, -1:] - self.mean[None] @ weight)

    def held_out(self, solution: Tensor, folds: Tensor) -> Tensor:
        """Logits of the samples in each fold in turn, by the fit that left them out."""
        head = self._head(solution)
        return torch.cat([head.of_fit(i).logits(self.x[folds == i]) for i in range(len(solution))])

    def _head(self, solution: Tensor) -> Linear:
        if self.projected:
            return Linear(solution[:, :-1], solution[:, -1:])
        return self.on_features(solution)

    def _loss(self, solution: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        head, loss = self._head(solution), solution.new_zeros(())
        by_weight, by_bias = torch.zeros_like(head.weight), torch.zeros_like(head.bias)
        for start in range(0, len(self.x), step := max(1, self.rows // len(solution))):
            rows = slice(start, start + step)
            x, share = self.x[rows], weights[:, rows]
            losses, error = self.task.loss_and_gradient(head.logits(x), self.labels[rows])
            loss += losses.mul_(share).sum()
            by_weight += x.T @ error.mul_(share[..., None])
            by_bias += error.sum(dim=1, keepdim=True)
        if not self.projected:
            by_weight = self.axes.T @ (by_weight - self.mean[:, None] * by_bias)
        return loss, torch.cat([by_weight, by_bias], dim=1)


def _principal_axes(
    chunks: tuple[Tensor, ...], mean: Tensor, standardize: bool
) -> tuple[Tensor, Tensor]:
    """The variances [R] along them, and the map [D, R] from centred features onto them."""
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
