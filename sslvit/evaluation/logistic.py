"""Logistic regression with scikit-learn's objective, on any device and in chunks.

N samples, D features, C outputs.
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
    weight: Tensor  # [D, C]
    bias: Tensor  # [C]

    def logits(self, features: Tensor) -> Tensor:
        return torch.addmm(self.bias, features.to(self.weight), self.weight)


def rows_at_once(task: Task) -> int:
    return _LOGITS_AT_ONCE // max(len(task.outputs), 1024)


class Problem:
    """Minimises the task's summed loss plus |W|² / 2c, where W acts on scaled features."""

    def __init__(self, features: Tensor, labels: Tensor, task: Task, standardize: bool) -> None:
        rows = rows_at_once(task)
        self.chunks = list(zip(features.split(rows), labels.split(rows), strict=True))
        self.count, self.task, self.mean = len(labels), task, features.mean(dim=0)
        centred = (x - self.mean for x, _ in self.chunks)
        covariance = sum((x.T @ x).cpu().double() for x in centred) / self.count
        assert isinstance(covariance, Tensor)
        variance = covariance.diagonal()
        scale = (variance if standardize else variance.mean().expand_as(variance)).sqrt()
        scale = scale.where(scale > 1e-6 * scale.max(), 1.0)  # a constant feature says nothing
        spectrum, axes = torch.linalg.eigh(covariance / scale.outer(scale))
        self.spectrum = spectrum.clamp_min(0).to(features)
        self.axes = (axes / scale[:, None]).to(features)
        # The last solution along the principal axes, from which the next fit starts.
        self.solution = features.new_zeros(features.shape[1] + 1, len(task.outputs))

    def fit(self, c: float) -> Linear:
        # L-BFGS works on whitened axes, where it needs tens of iterations rather than thousands.
        penalty = F.pad(torch.full_like(self.spectrum, 1 / (c * self.count)), (0, 1))[:, None]
        stretch = (_CURVATURE * F.pad(self.spectrum, (0, 1), value=1)[:, None] + penalty).rsqrt()
        whitened = self.solution / stretch

        def objective() -> Tensor:
            solution = whitened * stretch
            loss, gradient = self._loss(solution)
            whitened.grad = (gradient + penalty * solution) * stretch
            return loss + (penalty * solution.square()).sum() / 2

        torch.optim.LBFGS(
            [whitened],
            max_iter=_MOST_ITERATIONS,
            history_size=10,
            tolerance_change=1e-6,
            line_search_fn="strong_wolfe",
        ).step(objective)
        self.solution = whitened * stretch
        return self._on_features(self.solution)

    def _on_features(self, solution: Tensor) -> Linear:
        weight = self.axes @ solution[:-1]
        return Linear(weight, solution[-1] - self.mean @ weight)

    def _loss(self, solution: Tensor) -> tuple[Tensor, Tensor]:
        head, loss = self._on_features(solution), solution.new_zeros(())
        by_weight, by_bias = torch.zeros_like(head.weight), torch.zeros_like(head.bias)
        for x, labels in self.chunks:
            of_chunk, error = self.task.loss_and_gradient(head.logits(x), labels)
            loss += of_chunk
            by_weight.addmm_(x.T, error)
            by_bias += error.sum(dim=0)
        along_axes = self.axes.T @ (by_weight - self.mean.outer(by_bias))
        return loss / self.count, torch.cat([along_axes, by_bias[None]]) / self.count
