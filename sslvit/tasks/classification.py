"""One class for each image."""

from dataclasses import replace

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.tasks import significance
from sslvit.tasks.base import CategoricalTask, Mistake, calibration_error, coverage
from sslvit.tasks.score import Metric, Score
from sslvit.tasks.significance import GroupErrors

TOP1, TOP5 = Metric("top1", "top-1"), Metric("top5", "top-5")
BALANCED, AUROC = Metric("balanced", "balanced accuracy"), Metric("auroc", "AUROC")
TOP_K = 5
NO_CLASS = -1
_NEGLIGIBLE = -50  # a log probability. Much smaller ones are denormal in fp32, and slow.
MOST_FOR_AUROC = 256  # classes. Of more, the probabilities would fill the memory.


class Classification(CategoricalTask):
    """A prediction holds the best TOP_K classes, the confidence, and then any probabilities."""

    name, metrics = "classification", (TOP1, TOP5, BALANCED, AUROC)

    def blank_label(self) -> Tensor:
        return torch.tensor(0)

    def targets(self, labels: Tensor) -> Tensor:
        if labels.ndim == 2:  # pseudo-labels
            return labels.float()
        one_hot = torch.zeros(len(labels), len(self.outputs), device=labels.device)
        return one_hot.scatter_(1, labels[:, None], 1)

    def loss_and_gradient(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        # `log_softmax` would copy the logits into an order that is slow for few classes.
        shifted = logits - logits.amax(dim=2, keepdim=True)
        truth = labels[:, None, None].expand(-1, logits.shape[1], 1)  # one-hot would be slow
        own = shifted.gather(2, truth)
        total = shifted.clamp_min_(_NEGLIGIBLE).exp_().sum(dim=2, keepdim=True)
        own -= total.log()
        return -own[..., 0], shifted.div_(total).scatter_(2, truth, own.expm1())

    def hits(self, logits: Tensor, labels: Tensor) -> Tensor:
        return logits.argmax(dim=1) == labels

    def predict(self, logits: Tensor) -> Tensor:
        return self._rank(logits, logits.softmax(dim=1))

    def vote(self, weights: Tensor, labels: Tensor) -> Tensor:
        votes = weights.new_zeros(len(weights), len(self.outputs)).scatter_add_(1, labels, weights)
        # A class that no neighbour named is not predicted, even if it would fill a place.
        return self._rank(votes.masked_fill(votes == 0, -torch.inf), votes)

    def _rank(self, scores: Tensor, probabilities: Tensor) -> Tensor:
        best = scores.sort(dim=1, descending=True, stable=True)  # ties go to the first
        ranked = best.indices.masked_fill(best.values == -torch.inf, NO_CLASS)[:, :TOP_K]
        ranked = F.pad(ranked, (0, TOP_K - ranked.shape[1]), value=NO_CLASS)
        kept = probabilities if len(self.outputs) <= MOST_FOR_AUROC else probabilities[:, :0]
        return torch.cat([ranked, probabilities.amax(dim=1, keepdim=True), kept], dim=1).float()

    def measure(self, predictions: Tensor, labels: Tensor, groups: np.ndarray) -> Score:
        hits, truth = (predictions[:, :TOP_K] == labels[:, None]).numpy(), labels.numpy()
        order, (present, counts) = truth.argsort(), np.unique(truth, return_counts=True)
        members, per_class = np.split(order, counts.cumsum()[:-1]), {}
        for label, own in zip(present, members, strict=True):
            recall, interval = _accuracy(hits[own, 0], groups[own])
            figures = {"top1": recall, "top1_interval": interval, "samples": len(own)}
            per_class[self.outputs[label]] = figures
        rates = {
            "top1": _accuracy(hits[:, 0], groups),
            "top5": _accuracy(hits.sum(axis=1) > 0, groups),
            "balanced": _balanced_accuracy(hits[:, 0], members, groups),
        }
        auroc = _auroc(predictions[:, TOP_K + 1 :].numpy(), truth, present)
        return Score(
            self.metrics,
            {name: value for name, (value, _) in rates.items()} | {"auroc": auroc},
            {name: interval for name, (_, interval) in rates.items()},
            per_class,
        )

    def group_errors(self, predictions: Tensor, labels: Tensor, groups: np.ndarray) -> GroupErrors:
        wrong = (predictions[:, 0] != labels).numpy()
        errors = significance.group_sums(wrong, groups)
        return GroupErrors(100 * float(1 - wrong.mean()), errors=errors.astype(int).tolist())

    def chance(self, predictions: Tensor, labels: Tensor) -> float:
        return 100 * int(labels.bincount().max()) / len(labels)

    def with_diagnostics(self, score: Score, predictions: Tensor, labels: Tensor) -> Score:
        pairs = torch.stack([labels, predictions[:, 0].long()], dim=1)
        answers = predictions[:, TOP_K].numpy(), (pairs[:, 1] == labels).numpy()
        pairs, counts = pairs.unique(dim=0, return_counts=True)
        confusion: dict[str, dict[str, int]] = {}
        for (true, predicted), count in zip(pairs.tolist(), counts.tolist(), strict=True):
            confusion.setdefault(self.outputs[true], {})[self.outputs[predicted]] = count
        ece = calibration_error(*answers)
        return replace(score, ece=ece, coverage=coverage(*answers), confusion=confusion)

    def mistakes(self, predictions: Tensor, labels: Tensor, count: int) -> list[Mistake]:
        best, confidence = predictions[:, 0].long(), predictions[:, TOP_K]
        order = confidence.argsort(descending=True, stable=True)
        return [
            Mistake(i, self.outputs[labels[i]], f"{self.outputs[best[i]]} ({confidence[i]:.0%})")
            for i in order[(best != labels)[order]][:count].tolist()
        ]

    @classmethod
    def beats_chance(cls, score: Score) -> bool:
        return score.intervals["balanced"][0] > 100 / len(score.per_class)


def _accuracy(hits: np.ndarray, groups: np.ndarray) -> tuple[float, list[float]]:
    interval = significance.wilson(hits.mean(), significance.effective_count(hits, groups))
    return 100 * int(hits.sum()) / len(hits), interval


def _balanced_accuracy(
    hits: np.ndarray, members: list[np.ndarray], groups: np.ndarray
) -> tuple[float, list[float]]:
    recalls = np.array([hits[own].mean() for own in members])
    counts = np.array([significance.effective_count(hits[own], groups[own]) for own in members])
    # Agresti and Coull's added trials, shared among the classes, keep it wide at 0% and 100%.
    added = significance.Z**2 / len(counts)
    rates = (recalls * counts + added / 2) / (counts + added)
    margin = significance.Z * np.sqrt((rates * (1 - rates) / (counts + added)).sum()) / len(counts)
    if len(np.unique(groups)) < len(groups):  # a hard patient is hard in every class
        residuals = np.zeros(len(hits))
        for own, recall in zip(members, recalls, strict=True):
            residuals[own] = (hits[own] - recall) / len(own) / len(members)
        margin = max(margin, significance.grouped_margin(residuals, groups))
    return 100 * float(recalls.mean()), significance.around(100 * rates.mean(), 100 * margin)


def _auroc(probabilities: np.ndarray, truth: np.ndarray, present: np.ndarray) -> float | None:
    """Return the mean over the classes of the AUROC of each against the rest."""
    if len(present) < 2 or not probabilities.size:
        return None
    # This is Mann and Whitney's U. scikit-learn checks its input for longer than a probe fits.
    is_member, ranks = (
        truth[:, None] == present,
        scipy.stats.rankdata(probabilities[:, present], axis=0),
    )
    members = is_member.sum(axis=0)
    wins = ranks.sum(axis=0, where=is_member, dtype=np.float64) - members * (members + 1) / 2
    return 100 * float(np.mean(wins / (members * (len(truth) - members))))
