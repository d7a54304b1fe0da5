"""What training and scoring ask of a task.

A dataset gives each image a label: a number among its `classes`. A task turns that into targets
for a head with O outputs, and owns the loss and the metric. N images, each in one of `groups` [N].
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.data.sources.source import Source
from sslvit.errors import InputError, require, some_of
from sslvit.tasks.significance import Evidence

Score = dict[str, Any]  # `metric` names the main figure, and `score` holds it, in percent


class Task(ABC):
    """By default an image has one of the outputs, under a softmax."""

    name: ClassVar[str]  # stored with a model's head
    metric: ClassVar[str]  # the key of the main figure; higher is better
    title: ClassVar[str]  # that figure's name in messages
    figures: ClassVar[tuple[str, ...]]  # the keys that logs and tables keep of a score
    dense: ClassVar[bool] = False  # whether every patch gets an answer

    def __init__(self, outputs: Sequence[str]) -> None:
        self.outputs = list(outputs)
        self.classes = list(outputs)  # what the labels number

    @classmethod
    def claims(cls, source: Source) -> bool:
        """Whether the dataset is one of this task's. One that none claims is for classification."""
        return False

    @classmethod
    def of(cls, train: Source, val: Source | None = None) -> Self:
        """Train's labels keep their numbers."""
        require(
            len(train.classes) > 1,
            f"{train.name} has the one class {train.classes[0]}, and this needs two or more. "
            "Name the folder whose subfolders are the classes.",
        )
        if val and (unknown := sorted(set(val.classes) - set(train.classes))):
            raise InputError(
                f"{val.name} has classes that {train.name} lacks: {some_of(unknown)}. Classes are "
                f"matched by name, and those there are {some_of(train.classes, 10)}.",
            )
        return cls(train.classes)

    def strata(self, labels: Tensor) -> np.ndarray:
        """One class for each image, which subsets and splits keep in proportion."""
        return labels.numpy()

    @abstractmethod
    def targets(self, labels: Tensor) -> Tensor:  # [N] to [N, O]
        pass

    def smoothed(self, targets: Tensor, doubt: float) -> Tensor:
        return targets * (1 - doubt) + doubt / targets.shape[1] * targets.sum(dim=1, keepdim=True)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The mean over the images of the negative log-likelihood."""
        return F.cross_entropy(logits, targets)

    def training_loss(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """Return what a head minimises when it learns from batches, with that label smoothing."""
        return self.loss(logits, self.smoothed(targets, smoothing))

    def weights(self, labels: Tensor) -> Tensor:
        """Return how much each of these labels counts in a fit or a vote: [N], with a mean of 1."""
        return torch.ones(len(labels), dtype=torch.float64)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=-1)

    @abstractmethod
    def loss_and_gradient(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """For fitting F linear probes: of [N, F, O], each loss [N, F] and its gradient."""

    def hits(self, logits: Tensor, labels: Tensor) -> Tensor | None:
        """[N], true where the answer is right, if an answer is either right or wrong."""
        return None

    def answers(self, logits: Tensor) -> Tensor:
        """As much of [N, O] as `measure` needs."""
        return logits

    def vote(self, weights: Tensor, labels: Tensor) -> Tensor:
        """The answers of k neighbours, with [N, k] weights that sum to 1."""
        targets = self.targets(labels.flatten(0, 1)).unflatten(0, weights.shape)
        return torch.einsum("nk,nko->no", weights, targets.to(weights)).float()

    @abstractmethod
    def measure(self, answers: Tensor, labels: Tensor, groups: np.ndarray) -> dict[str, Any]:
        """The `figures`, and the 95% interval of the main one as `METRIC_interval`."""

    @abstractmethod
    def evidence(self, answers: Tensor, labels: Tensor, groups: np.ndarray) -> Evidence:
        pass

    @abstractmethod
    def chance(self, answers: Tensor, labels: Tensor) -> float:
        """The score of answering by how common each class is, without seeing the image."""

    def of_a_head(self, answers: Tensor, labels: Tensor) -> dict[str, Any]:
        """More for the score of a trained head, such as its calibration error."""
        return {}

    def most_likely(self, probabilities: Tensor) -> Tensor:
        """As much of [N, O] as `prediction` needs."""
        confidence, output = probabilities.max(dim=1)
        return torch.stack([output.float(), confidence], dim=1)

    def prediction(self, row: list[float]) -> tuple[str, float]:
        """One image's answer in words, and its confidence."""
        return self.outputs[int(row[0])], row[1]

    @classmethod
    def beats_chance(cls, score: Score) -> bool:
        """Whether guessing surely does worse."""
        return score[f"{cls.metric}_interval"][0] > score["chance"]

    @classmethod
    def headline(cls, score: Score) -> str:
        return f"The classifier's {cls.title} on the val images is {score['score']:.1f}%."

    @classmethod
    def summary(cls, score: Score) -> str:
        low, high = score[f"{cls.metric}_interval"]
        others = "".join(
            f"   {_TITLES.get(key, key)} {score[key]:.2f}%"
            for key in cls.figures[1:]
            if score.get(key) is not None
        )
        by_class = {
            name: figures.get(cls.metric, figures.get("top1"))
            for name, figures in score["per_class"].items()
        }
        weakest = min(by_class, key=by_class.__getitem__)
        return (
            f"  {cls.title} {score['score']:.2f}% (95% interval {low:.1f} to {high:.1f}){others}\n"
            f"  weakest class: {weakest}, {by_class[weakest]:.1f}%"
        )


_TITLES = {"top1": "top-1", "top5": "top-5", "auroc": "AUROC", "pixel_accuracy": "pixel accuracy"}
