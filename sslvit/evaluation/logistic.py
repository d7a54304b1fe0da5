"""Logistic or ridge regression with scikit-learn's objective, on any device and in chunks.

N samples, D features, R principal axes, C outputs, F fits side by side.
"""

import copy
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.evaluation import lbfgs
from sslvit.tasks.base import Task

_LOGITS_AT_ONCE = 1 << 24
MOST_COPIED = 5e7  # feature values. Up to here a fit runs on the host, on a copy.
_CURVATURE = 0.05  # about that of the cross-entropy near a good fit


class LinearHead(NamedTuple):
    weight: Tensor  # [D, C], or [D, F·C]
    bias: Tensor  # [C], or [F·C]

    def logits(self, features: Tensor) -> Tensor:
        return torch.addmm(self.bias, features.to(self.weight), self.weight)


def rows_at_once(task: Task) -> int:
    return _LOGITS_AT_ONCE // max(len(task.outputs), 1024)


class LogisticProblem:
    """Minimises the task's summed loss plus |W|² / 2c, where W acts on scaled features.

    A solution [F, C, R + 1] has the weights along the principal axes, and then the bias.
    """

    def __init__(self, features: Tensor, labels: Tensor, task: Task, standardize: bool) -> None:
        self.task, self.mean, self.rows = task, features.mean(dim=0), rows_at_once(task)
        self.spectrum, self.axes = _principal_axes(
            features.split(self.rows), self.mean, standardize
        )
        # Coordinates along the axes are quicker to work with, but are a second copy.
        self.x, self.labels = features, labels
        self.projected = features.numel() <= MOST_COPIED
        if self.projected:
            self.x = F.pad((features - self.mean) @ self.axes, (0, 1), value=1)

    def in_fp32(self) -> Self:
        """Return the problem in fp32. One that is too large to copy is in that already."""
        if not self.projected:
            return self
        rough = copy.copy(self)
        rough.x, rough.spectrum = self.x.float(), self.spectrum.float()
        return rough

    def fit(self, c: float, used: Tensor, start: Tensor | None, tolerance: float) -> Tensor:
        """Return F solutions, each for its sample weights `used` [N, F]."""
        count = used.sum(dim=0).to(self.x)
        shares = (used.to(self.x) / count).T.contiguous().T  # in the memory order of the logits
        penalty = F.pad(torch.ones_like(self.spectrum), (0, 1)) / (c * count[:, None, None])
        # L-BFGS works on whitened axes, where it needs tens of iterations rather than thousands.
        stretch = (_CURVATURE * F.pad(self.spectrum, (0, 1), value=1) + penalty).rsqrt()
        shape = len(count), len(self.task.outputs), stretch.shape[2]

        def objective(whitened: Tensor) -> tuple[Tensor, Tensor]:
            solution = whitened.view(shape) * stretch
            loss, gradient = self._loss(solution, shares)
            pull = penalty * solution
            gradient = gradient.add_(pull).mul_(stretch).flatten(1)
            return (loss + pull.mul_(solution).sum(dim=(1, 2)) / 2)[:, None], gradient

        first = stretch.new_zeros(shape) if start is None else start.to(stretch) / stretch
        return lbfgs.minimise(objective, first.flatten(1), tolerance).view(shape) * stretch

    def on_features(self, solution: Tensor) -> LinearHead:
        weight = self.axes @ solution[..., :-1].flatten(0, 1).T
        return LinearHead(weight, solution[..., -1].flatten() - self.mean @ weight)

    def held_out(self, solution: Tensor, folds: Tensor) -> Tensor:
        """Return the logits of each fold's samples in turn, by the fit that left them out."""
        heads = enumerate(map(self._head, solution.split(1)))
        return torch.cat([head.logits(self.x[folds == fold]) for fold, head in heads])

    def _head(self, solution: Tensor) -> LinearHead:
        if self.projected:
            return LinearHead(solution.flatten(0, 1).T, solution.new_zeros(1))
        return self.on_features(solution)

    def _loss(self, solution: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        (weight, bias), fits = self._head(solution), len(solution)
        loss, by_weight = solution.new_zeros(fits), weight.new_zeros(weight.T.shape)
        by_bias = weight.new_zeros(len(by_weight), 1)
        chunks = (each.split(max(1, self.rows // fits)) for each in (self.x, self.labels, shares))
        for x, labels, share in zip(*chunks, strict=True):
            # The samples lie side by side in memory, so sums over a few outputs are vectorised.
            logits = torch.addmm(bias[:, None], weight.T, x.T).T.unflatten(1, (fits, -1))
            losses, error = self.task.loss_and_gradient(logits, labels)
            error = error.mul_(share[..., None]).flatten(1)
            loss += losses.mul_(share).sum(dim=0)
            by_weight.addmm_(error.T, x)
            if not self.projected:
                by_bias += error.sum(dim=0)[:, None]
        if not self.projected:
            by_weight = torch.cat([(by_weight - by_bias * self.mean) @ self.axes, by_bias], dim=1)
        return loss, by_weight.view_as(solution)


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
