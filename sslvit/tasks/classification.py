"""One class for each image. Figures are in percent, with 95% intervals for sampling error."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import Tensor

from sslvit.tasks import calibration, intervals
from sslvit.tasks.base import Score, Task
from sslvit.tasks.significance import Evidence

TOP_K = 5
NO_ANSWER = -1
MOST_FOR_AUROC = 256  # classes. Of more, the probabilities would fill the memory.


class Classification(Task):
    name, metric, title = "classification", "top1", "top-1"
    figures = ("top1", "top5", "balanced", "auroc")

    def targets(self, labels: Tensor) -> Tensor:
        one_hot = torch.zeros(len(labels), len(self.classes), device=labels.device)
        return one_hot.scatter_(1, labels[:, None], 1)

    def loss_and_gradient(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Without one-hot targets, which are slow for many classes."""
        log_p, truth = (
            logits.log_softmax(dim=2),
            labels[:, None, None].expand(-1, logits.shape[1], 1),
        )
        own = log_p.gather(2, truth)
        return -own[..., 0], log_p.exp_().scatter_(2, truth, own.expm1())

    def hits(self, logits: Tensor, labels: Tensor) -> Tensor:
        return logits.argmax(dim=1) == labels

    def answers(self, logits: Tensor) -> Tensor:
        return self._answers(logits, logits.softmax(dim=1))

    def vote(self, weights: Tensor, labels: Tensor) -> Tensor:
        votes = weights.new_zeros(len(weights), len(self.classes)).scatter_add_(1, labels, weights)
        # A class that no neighbour named is no answer, even if it would fill a place.
        return self._answers(votes.masked_fill(votes == 0, -torch.inf), votes)

    def _answers(self, scores: Tensor, probabilities: Tensor) -> Tensor:
        """The best TOP_K classes, the confidence, then any probabilities. Ties go to the first."""
        best = scores.sort(dim=1, descending=True, stable=True)
        ranked = best.indices.masked_fill(best.values == -torch.inf, NO_ANSWER)[:, :TOP_K]
        ranked = F.pad(ranked, (0, TOP_K - ranked.shape[1]), value=NO_ANSWER)
        kept = probabilities if len(self.classes) <= MOST_FOR_AUROC else probabilities[:, :0]
        return torch.cat([ranked, probabilities.amax(dim=1, keepdim=True), kept], dim=1).float()

    def measure(self, answers: Tensor, labels: Tensor, groups: np.ndarray) -> dict[str, Any]:
        hits, truth = (answers[:, :TOP_K] == labels[:, None]).numpy(), labels.numpy()
        order, (present, counts) = truth.argsort(), np.unique(truth, return_counts=True)
        members = np.split(order, counts.cumsum()[:-1])
        return {
            **_accuracy("top1", hits[:, 0], groups),
            **_accuracy("top5", hits.sum(axis=1) > 0, groups),
            **_balanced(hits[:, 0], members, groups),
            "auroc": _auroc(answers[:, TOP_K + 1 :].numpy(), truth, present),
            "per_class": {
                self.classes[label]: _accuracy("top1", hits[own, 0], groups[own])
                | {"samples": len(own)}
                for label, own in zip(present, members, strict=True)
            },
        }

    def evidence(self, answers: Tensor, labels: Tensor, groups: np.ndarray) -> Evidence:
        wrong = (answers[:, 0] != labels).numpy()
        errors = np.bincount(np.unique(groups, return_inverse=True)[1], wrong)
        return Evidence(100 * float(1 - wrong.mean()), errors=errors.astype(int).tolist())

    def chance(self, answers: Tensor, labels: Tensor) -> float:
        return 100 * int(labels.bincount().max()) / len(labels)

    def of_a_head(self, answers: Tensor, labels: Tensor) -> dict[str, Any]:
        """`confusion` has, by true class, how often each class was the answer."""
        pairs = torch.stack([labels, answers[:, 0].long()], dim=1)
        ece = calibration.error(answers[:, TOP_K].numpy(), (pairs[:, 1] == labels).numpy())
        pairs, counts = pairs.unique(dim=0, return_counts=True)
        confusion: dict[str, dict[str, int]] = {}
        for (true, answer), count in zip(pairs.tolist(), counts.tolist(), strict=True):
            confusion.setdefault(self.classes[true], {})[self.classes[answer]] = count
        return {"ece": ece, "confusion": confusion}

    @classmethod
    def beats_chance(cls, score: Score) -> bool:
        return score["balanced_interval"][0] > 100 / len(score["per_class"])

    @classmethod
    def headline(cls, score: Score) -> str:
        return f"The classifier gets {score['score']:.1f}% of the val images right."


def _accuracy(name: str, hits: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
    interval = intervals.wilson(hits.mean(), intervals.effective_count(hits, groups))
    return {name: 100 * int(hits.sum()) / len(hits), f"{name}_interval": interval}


def _balanced(hits: np.ndarray, members: list[np.ndarray], groups: np.ndarray) -> dict[str, Any]:
    recalls = np.array([hits[own].mean() for own in members])
    counts = np.array([intervals.effective_count(hits[own], groups[own]) for own in members])
    # Agresti and Coull's added trials, shared among the classes, keep it wide at 0% and 100%.
    added = intervals.Z**2 / len(counts)
    rates = (recalls * counts + added / 2) / (counts + added)
    margin = intervals.Z * np.sqrt((rates * (1 - rates) / (counts + added)).sum()) / len(counts)
    if len(np.unique(groups)) < len(groups):  # a hard patient is hard in every class
        residuals = np.zeros(len(hits))
        for own, recall in zip(members, recalls, strict=True):
            residuals[own] = (hits[own] - recall) / len(own) / len(members)
        margin = max(margin, intervals.grouped_margin(residuals, groups))
    interval = intervals.around(100 * rates.mean(), 100 * margin)
    return {"balanced": 100 * float(recalls.mean()), "balanced_interval": interval}


def _auroc(probabilities: np.ndarray, truth: np.ndarray, present: np.ndarray) -> float | None:
    """The mean over the classes of each against the rest."""
    if len(present) < 2 or not probabilities.size:
        return None
    return 100 * float(roc_auc_score(truth[:, None] == present, probabilities[:, present]))
