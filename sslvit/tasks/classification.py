"""One class for each image. Accuracies are in percent, with 95% intervals for sampling error."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import binomtest
from torch import Tensor

from sslvit.tasks.base import Score, Task

TOP_K = 5
NO_ANSWER = -1
_Z = 1.959964


class Classification(Task):
    name, metric, title = "classification", "top1", "top-1"
    figures = ("top1", "top5", "balanced")

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=1)

    def loss_and_gradient(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Without one-hot targets, which are slow for many classes."""
        log_p = logits.log_softmax(dim=1)
        loss, gradient = F.nll_loss(log_p, labels, reduction="sum"), log_p.exp_()
        gradient[torch.arange(len(labels), device=labels.device), labels] -= 1
        return loss, gradient

    def answers(self, logits: Tensor) -> Tensor:
        """The best classes, [N, TOP_K]. A tie goes to the lower number."""
        best = logits.sort(dim=1, descending=True, stable=True)
        ranked = best.indices.masked_fill(best.values == -torch.inf, NO_ANSWER)[:, :TOP_K]
        return F.pad(ranked, (0, TOP_K - ranked.shape[1]), value=NO_ANSWER)

    def answers_of_votes(self, votes: Tensor) -> Tensor:
        # A class that no neighbour named is no answer, even if it would fill a place.
        return self.answers(votes.masked_fill(votes == 0, -torch.inf))

    def hits(self, answers: Tensor, labels: Tensor) -> Tensor:
        return answers[:, 0] == labels

    def measure(self, answers: Tensor, labels: Tensor) -> dict[str, Any]:
        hits, truth = (answers == labels[:, None]).numpy(), labels.numpy()
        present, counts = np.unique(truth, return_counts=True)
        right = np.bincount(truth, weights=hits[:, 0])[present]
        return {
            **_accuracy("top1", hits[:, 0].sum(), len(truth)),
            **_accuracy("top5", hits.sum(), len(truth)),
            "balanced": 100 * float((right / counts).mean()),
            "balanced_interval": _balanced_interval(right, counts),
            "per_class": {
                self.classes[label]: {**_accuracy("top1", its_right, count), "samples": int(count)}
                for label, its_right, count in zip(present, right, counts, strict=True)
            },
        }

    def mistakes(self, answers: Tensor, labels: Tensor) -> dict[str, Any]:
        """The confusion matrix: by true class, how often each class was the answer."""
        pairs = torch.stack([labels, answers[:, 0].long()], dim=1)
        pairs, counts = pairs.unique(dim=0, return_counts=True)
        confusion: dict[str, dict[str, int]] = {}
        for (true, answer), count in zip(pairs.tolist(), counts.tolist(), strict=True):
            confusion.setdefault(self.classes[true], {})[self.classes[answer]] = count
        return {"confusion": confusion}

    @classmethod
    def beats_chance(cls, score: Score) -> bool:
        return score["balanced_interval"][0] > 100 / len(score["per_class"])

    @classmethod
    def headline(cls, score: Score) -> str:
        return f"The classifier gets {score['score']:.1f}% of the val images right."

    @classmethod
    def summary(cls, score: Score) -> str:
        by_class = {name: figures["top1"] for name, figures in score["per_class"].items()}
        weakest = min(by_class, key=by_class.__getitem__)
        return (
            f"{super().summary(score)}   top-5 {score['top5']:.2f}%   "
            f"balanced {score['balanced']:.2f}%\n"
            f"  weakest class: {weakest}, {by_class[weakest]:.1f}%"
        )


def _accuracy(name: str, right: int, total: int) -> dict[str, Any]:
    interval = binomtest(int(right), int(total)).proportion_ci(method="wilson")
    return {
        name: 100 * int(right) / int(total),
        f"{name}_interval": [100 * float(bound) for bound in interval],
    }


def _balanced_interval(right: np.ndarray, counts: np.ndarray) -> list[float]:
    # Agresti and Coull's added trials, shared among the classes, keep it wide at 0% and 100%.
    added = _Z**2 / len(counts)
    rates = (right + added / 2) / (counts + added)
    margin = _Z * np.sqrt((rates * (1 - rates) / (counts + added)).sum()) / len(counts)
    return np.clip([100 * (rates.mean() - margin), 100 * (rates.mean() + margin)], 0, 100).tolist()
