"""What training and scoring ask of a task.

A dataset gives each image a label: a number among its `classes`. A task turns that into targets
for a head with O outputs, and owns the loss and the metric. N images.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.data.sources.source import Source

Score = dict[str, Any]  # `metric` names the main figure, and `score` holds it, in percent


class Task(ABC):
    name: ClassVar[str]  # stored with a model's head
    metric: ClassVar[str]  # the key of the main figure; higher is better
    title: ClassVar[str]  # that figure's name in messages
    figures: ClassVar[tuple[str, ...]]  # the keys that logs and tables keep of a score

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = list(classes)
        self.outputs = list(classes)  # their names

    @classmethod
    def claims(cls, source: Source) -> bool:
        """Whether the dataset is one of this task's. One that none claims is for classification."""
        return False

    def to_outputs(self, weights: Tensor) -> Tensor:
        """[N, classes] to [N, O], for one-hot labels, their mixtures and neighbours' votes."""
        return weights

    def targets(self, labels: Tensor) -> Tensor:  # [N] to [N, O]
        one_hot = torch.zeros(len(labels), len(self.classes), device=labels.device)
        return self.to_outputs(one_hot.scatter_(1, labels[:, None], 1))

    @abstractmethod
    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The mean over the images of the negative log-likelihood."""

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor:  # [N, O]
        pass

    def loss_and_gradient(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss and its gradient by the logits, for fitting a linear probe."""
        targets = self.targets(labels).to(logits)
        return self.loss(logits, targets) * len(labels), self.probabilities(logits) - targets

    def answers(self, logits: Tensor) -> Tensor:
        """As much of [N, O] as `measure` and `hits` need."""
        return logits

    def answers_of_votes(self, votes: Tensor) -> Tensor:  # [N, classes]
        return self.answers(self.to_outputs(F.normalize(votes, p=1)))

    @abstractmethod
    def hits(self, answers: Tensor, labels: Tensor) -> Tensor:
        """[N], true where an image counts as right. Paired tests compare these."""

    @abstractmethod
    def measure(self, answers: Tensor, labels: Tensor) -> dict[str, Any]:
        """The `figures`, and the 95% interval of the main one as `METRIC_interval`."""

    def score(self, answers: Tensor, labels: Tensor) -> Score:
        figures = self.measure(answers, labels)
        return {
            "metric": self.metric,
            "score": figures[self.metric],
            "samples": len(labels),
        } | figures

    def chance(self, labels: Tensor) -> float:
        """The score of answering by how common each class is, without seeing the image."""
        votes = labels.bincount(minlength=len(self.classes)).double()
        return self.score(self.answers_of_votes(votes.expand(len(labels), -1)), labels)["score"]

    def mistakes(self, answers: Tensor, labels: Tensor) -> dict[str, Any]:
        """More for a trained head's score, which the report shows."""
        return {}

    def most_likely(self, logits: Tensor) -> Tensor:
        """As much of [N, O] as `prediction` needs."""
        confidence, output = self.probabilities(logits).max(dim=1)
        return torch.stack([output.float(), confidence], dim=1)

    def prediction(self, row: list[float]) -> tuple[str, float]:
        """One image's answer in words, and its confidence."""
        return self.outputs[int(row[0])], row[1]

    @classmethod
    def beats_chance(cls, score: Score) -> bool:
        """Whether guessing surely does worse. False if that is not known."""
        return False

    @classmethod
    def headline(cls, score: Score) -> str:
        return f"The classifier's {cls.title} on the val images is {score['score']:.1f}%."

    @classmethod
    def summary(cls, score: Score) -> str:
        low, high = score[f"{cls.metric}_interval"]
        return f"  {cls.title} {score['score']:.2f}% (95% interval {low:.1f} to {high:.1f})"
