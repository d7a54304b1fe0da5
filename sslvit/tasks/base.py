"""What training and scoring ask of a task. N images, O outputs of a head, F fits side by side.

`labels` are the values of the `Targets` that `Task.encode` gives, and `groups` [N] number the
patients, slides or scenes. `predictions` are whatever `predict` and `vote` give `measure`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.data.targets import Targets
from sslvit.errors import InputError, require, some_of
from sslvit.runtime import hardware
from sslvit.runtime.storage import Json
from sslvit.tasks.score import Metric, Score
from sslvit.tasks.significance import GroupErrors

_BINS = 15  # of the expected calibration error
_ACCURACIES = 95, 99  # in percent, at which coverage is reported


class Head(NamedTuple):
    """The fields of a `BackboneSpec` that give a model its head."""

    classes: tuple[str, ...] = ()  # the names of its outputs
    task: str = "classification"


class Mistake(NamedTuple):
    sample: int
    truth: str
    predicted: str


class Task(ABC):
    """What labels mean: the head that predicts them, its loss, and the metrics.

    A new task gives `name`, `metrics` and `claims`; `loss` and `loss_and_gradient` to learn;
    `measure`, `group_errors` and `chance` to be scored; and `decode` to predict. To be scored, a
    head's outputs pass `predict` and `measure`. For users, they pass `activation`, `most_likely`
    and `decode`.
    """

    name: ClassVar[str]  # stored with a model's head
    metrics: ClassVar[
        tuple[Metric, ...]
    ]  # the first decides, and no other task's first has its name
    dense: ClassVar[bool] = False  # whether the head predicts for every patch
    target_scale: Tensor | None = None  # [2, O]: mean and deviation, if `targets` standardises

    def __init__(self, outputs: Sequence[str]) -> None:
        self.outputs = list(outputs)

    @property
    def metric(self) -> Metric:
        return self.metrics[0]

    @property
    def head(self) -> Head:
        return Head(tuple(self.outputs), self.name)

    @classmethod
    def claims(cls, targets: Targets) -> bool:
        """Return whether such labels are this task's. The first file to claim them gets them."""
        return False

    @classmethod
    def of(cls, train: Targets, val: Targets | None = None) -> Self:
        """Make the task for a dataset, or refuse its labels. By default each name is an output."""
        return cls(train.names)

    def encode(self, targets: Targets) -> Targets:
        """Return a dataset's labels as the other methods take them."""
        return targets.reindex(self.outputs)

    def blank_label(self) -> Tensor:
        """Return any one image's label, for a trial step."""
        return torch.zeros(len(self.outputs))

    def targets(self, labels: Tensor) -> Tensor:
        """Return what the head should give for those labels: [N, O]."""
        return labels.float()

    def mix(self, shares: Tensor, targets: Tensor) -> Tensor:
        """Return the targets of images that are blended from N others, in `shares` [M, N]."""
        return shares @ targets

    def scale_for(self, values: Tensor) -> Tensor:
        """Return `target_scale` on the device and in the type of `values`."""
        scale = torch.tensor([[0.0], [1.0]]) if self.target_scale is None else self.target_scale
        return hardware.to_device(scale.to(values.dtype), values.device)

    def unscale(self, outputs: Tensor) -> Tensor:
        """Turn outputs [N, O] that were fitted to `targets` into the labels' own units."""
        if self.target_scale is None:
            return outputs
        mean, std = self.scale_for(outputs)
        return outputs * std + mean

    def unscale_head(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Fold `unscale` into a linear head of [O, D] and [O]."""
        return weight * self.scale_for(weight)[1, :, None], self.unscale(bias)

    def strata(self, labels: Tensor) -> np.ndarray:
        """Return one class for each image, which subsets and splits keep in proportion."""
        return np.zeros(len(labels), np.int64)

    def weights(self, labels: Tensor) -> Tensor:
        """Return how much each of these labels counts in a fit or a vote: [N], with a mean of 1."""
        return torch.ones(len(labels), dtype=torch.float64)

    @abstractmethod
    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the mean loss of a head's outputs [N, O]."""

    def training_loss(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """Return what a head minimises when it learns from batches, with any label smoothing."""
        return self.loss(logits, targets)

    @abstractmethod
    def loss_and_gradient(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return each loss [N, F] of F linear probes' `logits` [N, F, O], and their gradient."""

    def temperature(self, logits: Tensor, labels: Tensor) -> float:
        """Return the divisor that calibrates a head, from its outputs on held-out images."""
        return 1.0

    def hits(self, logits: Tensor, labels: Tensor) -> Tensor | None:
        """Return which outputs [N] are right, or None if there is more than right and wrong."""
        return None

    def predict(self, logits: Tensor) -> Tensor:
        """Return as much of a head's outputs [N, O] as `measure` needs."""
        return logits

    def vote(self, weights: Tensor, labels: Tensor) -> Tensor:
        """Return the predictions of k neighbours, whose weights [N, k] sum to 1."""
        targets = self.targets(labels.flatten(0, 1)).unflatten(0, weights.shape)
        return torch.einsum("nk,nko->no", weights, targets.to(weights)).float()

    @abstractmethod
    def measure(self, predictions: Tensor, labels: Tensor, groups: np.ndarray) -> Score:
        """Return the figures of all `metrics`, the 95% interval of the first, and `chance`."""

    @abstractmethod
    def group_errors(self, predictions: Tensor, labels: Tensor, groups: np.ndarray) -> GroupErrors:
        """Return the score with what a paired test needs to know of each group."""

    @abstractmethod
    def chance(self, predictions: Tensor, labels: Tensor) -> float:
        """Return the score of the best guess that never sees the image."""

    def with_diagnostics(self, score: Score, predictions: Tensor, labels: Tensor) -> Score:
        """Add what only a trained head has to its score, such as its calibration error."""
        return score

    def mistakes(self, predictions: Tensor, labels: Tensor, count: int) -> list[Mistake]:
        """Return up to `count` of a head's worst mistakes, worst first."""
        return []

    def activation(self, logits: Tensor) -> Tensor:
        """Turn a head's outputs [N, O] into what users get, such as probabilities."""
        return logits

    def most_likely(self, activations: Tensor) -> Tensor:
        """Return as much of [N, O] as `decode` needs."""
        return activations

    @property
    def columns(self) -> list[str]:
        """The titles of what `decode` gives."""
        return ["class", "confidence"]

    @abstractmethod
    def decode(self, row: list[float] | None) -> tuple[str | float | None, ...]:
        """Return a prediction from an image's `most_likely`, or from None if it is unreadable."""

    @classmethod
    def beats_chance(cls, score: Score) -> bool:
        """Return whether guessing surely does worse."""
        if score.chance is None:
            return False
        return min(map(score.metric.merit, score.interval)) > score.metric.merit(score.chance)


class CategoricalTask(Task):
    """A task whose head gives calibrated probabilities, by default under a softmax."""

    @classmethod
    def of(cls, train: Targets, val: Targets | None = None) -> Self:
        require(
            len(train.names) > 1,
            f"{train.origin} has the one class {train.names[0]}, and this needs two or more. "
            "Name the folder whose subfolders are the classes.",
        )
        if val and (unknown := sorted(set(val.names) - set(train.names))):
            raise InputError(
                f"{val.origin} has classes that {train.origin} lacks: {some_of(unknown)}. Classes "
                f"are matched by name, and those there are {some_of(train.names, 10)}.",
            )
        return cls(train.names)

    def strata(self, labels: Tensor) -> np.ndarray:
        return (labels if labels.ndim == 1 else labels.argmax(dim=1)).numpy()

    def smooth(self, targets: Tensor, smoothing: float) -> Tensor:
        total = targets.sum(dim=1, keepdim=True)
        return targets * (1 - smoothing) + smoothing / targets.shape[1] * total

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets)

    def training_loss(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        return self.loss(logits, self.smooth(targets, smoothing))

    def temperature(self, logits: Tensor, labels: Tensor) -> float:
        """Fit Guo et al.'s temperature. As in Platt's scaling, N labels prove (N + 1) / (N + 2)."""
        logits, targets = logits.float(), self.smooth(self.targets(labels), 1 / (len(labels) + 2))
        found = scipy.optimize.minimize_scalar(
            lambda power: self.loss(logits / math.exp(power), targets).item(),
            bounds=(-12, 6),
            options={"xatol": 0.01},
        )
        return math.exp(found.x)

    def activation(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=-1)

    def most_likely(self, activations: Tensor) -> Tensor:
        confidence, output = activations.max(dim=1)
        return torch.stack([output.float(), confidence], dim=1)

    def decode(self, row: list[float] | None) -> tuple[str, float]:
        return (self.outputs[int(row[0])], row[1]) if row else ("", 0.0)


def calibration_error(confidences: np.ndarray, hits: np.ndarray) -> float:
    """Return the expected calibration error, over bins of equal width."""
    bins = np.clip(np.ceil(confidences * _BINS) - 1, 0, _BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidences - hits)).sum() / len(hits))


def coverage(confidences: np.ndarray, hits: np.ndarray) -> list[Json]:
    """Return for each accuracy the largest share of surest answers that reaches it, in percent.

    One more mistake is counted than was seen, as in conformal risk control (Angelopoulos et al.,
    2024), so that a few right answers promise nothing: 99% takes at least 99 of them.
    """
    order = np.argsort(-confidences, kind="stable")
    ranked, answered = confidences[order], np.arange(1, len(hits) + 1)
    mistakes = np.cumsum(~hits[order])
    can_stop = np.append(ranked[:-1] > ranked[1:], True)  # no threshold parts equal confidences
    found = []
    for accuracy in _ACCURACIES:
        is_accurate = 100 * (mistakes + 1) <= (100 - accuracy) * (answered + 1)
        count = int(answered[is_accurate & can_stop].max(initial=0))
        least = float(ranked[count - 1]) if count else None
        found.append({"accuracy": accuracy, "share": 100 * count / len(hits), "confidence": least})
    return found
