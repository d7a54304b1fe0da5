"""Multi-label classification: any number of tags for each image, each under a sigmoid."""

from dataclasses import replace
from statistics import fmean
from typing import Self

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from sslvit.data.targets import Targets
from sslvit.errors import require, some_of
from sslvit.runtime.console import warn
from sslvit.runtime.storage import Json
from sslvit.tasks import significance
from sslvit.tasks.base import CategoricalTask, Mistake, calibration_error, coverage
from sslvit.tasks.classification import AUROC
from sslvit.tasks.score import Metric, Score
from sslvit.tasks.significance import GroupErrors

SEPARATOR = "|"  # in a prediction


class Tags(CategoricalTask):
    name, metrics = "tags", (Metric("map", "mAP"), AUROC)

    @classmethod
    def claims(cls, targets: Targets) -> bool:
        return targets.kind == "tags"

    @classmethod
    def of(cls, train: Targets, val: Targets | None = None) -> Self:
        require(train.names, f"No image in {train.origin} has a tag.")
        if val:
            require(
                set(train.names) & set(val.names),
                f"{val.origin} has none of the tags of {train.origin}. Tags are matched by name, "
                f"and those there are {some_of(train.names, 10)}.",
            )
            if unknown := sorted(set(val.names) - set(train.names)):
                warn(f"Tags that {train.origin} lacks are not scored: {some_of(unknown)}.")
        return cls(train.names)

    def strata(self, labels: Tensor) -> np.ndarray:
        """Return each image's rarest tag, counted from 1, or 0 if it has none."""
        tags = self.targets(labels)
        rarity = F.pad(tags / tags.sum(dim=0).clamp_min(1), (1, 0))
        return rarity.argmax(dim=1).numpy()

    def smooth(self, targets: Tensor, smoothing: float) -> Tensor:
        # Few tags are present, so those that are absent share the smoothing.
        return targets * (1 - smoothing) + smoothing / max(targets.shape[1], 2)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / len(logits)

    def activation(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def loss_and_gradient(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        targets = self.targets(labels).to(logits)[:, None]
        return (F.softplus(logits) - targets * logits).sum(dim=2), logits.sigmoid() - targets

    def measure(self, predictions: Tensor, labels: Tensor, groups: np.ndarray) -> Score:
        """Average over the tags that some image has."""
        from sklearn.metrics import average_precision_score, roc_auc_score

        per_class: dict[str, Json] = {}
        columns = zip(
            self.outputs, self.targets(labels).T.numpy(), predictions.T.numpy(), strict=True
        )
        for tag, truth, scores in columns:
            if truth.any():
                per_class[tag] = {
                    "map": 100 * float(average_precision_score(truth, scores)),
                    "auroc": None if truth.all() else 100 * float(roc_auc_score(truth, scores)),
                    "samples": int(truth.sum()),
                }
        require(per_class, "None of the images that are scored has a tag.")
        areas = [of["auroc"] for of in per_class.values() if of["auroc"] is not None]
        mean = fmean(of["map"] for of in per_class.values())
        replicates = np.array(self.group_errors(predictions, labels, groups).replicates)
        interval = significance.jackknife(mean, replicates)
        if np.isclose(mean, 100):  # where the jackknife sees no spread, however few the images
            interval = significance.wilson(1, len(np.unique(groups)))
        figures = {"map": mean, "auroc": fmean(areas) if areas else None}
        chance = self.chance(predictions, labels)
        return Score(self.metrics, figures, {"map": interval}, per_class, chance)

    def group_errors(self, predictions: Tensor, labels: Tensor, groups: np.ndarray) -> GroupErrors:
        kept = significance.blocks(groups)
        columns = zip(self.targets(labels).T.numpy(), predictions.T.numpy(), strict=True)
        by_tag = [_precisions(truth, scores, kept) for truth, scores in columns if truth.any()]
        score, *replicates = (100 * np.mean(by_tag or [np.zeros(len(kept))], axis=0)).tolist()
        return GroupErrors(score, replicates=replicates)

    def chance(self, predictions: Tensor, labels: Tensor) -> float:
        shares = self.targets(labels).mean(dim=0)
        return 100 * float(shares[shares > 0].mean())

    def with_diagnostics(self, score: Score, predictions: Tensor, labels: Tensor) -> Score:
        """Count an image as right if all of its tags are, and as sure as its least sure tag."""
        probabilities, truth = predictions.sigmoid().numpy(), self.targets(labels).numpy()
        ece = calibration_error(probabilities.flatten(), truth.flatten())
        confidences = np.maximum(probabilities, 1 - probabilities).min(axis=1)
        hits = ((probabilities >= 0.5) == truth).all(axis=1)
        return replace(score, ece=ece, coverage=coverage(confidences, hits))

    def mistakes(self, predictions: Tensor, labels: Tensor, count: int) -> list[Mistake]:
        probabilities, truth = predictions.sigmoid(), self.targets(labels)
        errors = (probabilities - truth).abs()
        badness = errors.where(errors > 0.5, 0).sum(dim=1)
        return [
            Mistake(
                i, *(self.decode(of[i].tolist())[0] or "no tag" for of in (truth, probabilities))
            )
            for i in badness.argsort(descending=True, stable=True)[:count].tolist()
            if badness[i]
        ]

    def most_likely(self, activations: Tensor) -> Tensor:
        return activations

    def decode(self, row: list[float] | None) -> tuple[str, float]:
        """Name the tags that are likelier than not, likeliest first, with the top probability."""
        row = row or [0.0]
        named = sorted((i for i, p in enumerate(row) if p >= 0.5), key=lambda i: -row[i])
        return SEPARATOR.join(self.outputs[i] for i in named), max(row)


def _precisions(truth: np.ndarray, scores: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Return the average precision of the images in each row of `kept` [K, N]. Row 0 keeps all."""
    order = np.argsort(-scores)
    ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))  # of each run of ties
    found = (kept * truth)[:, order].cumsum(axis=1, dtype=float)[:, ends]
    precision = found / kept[:, order].cumsum(axis=1)[:, ends].clip(min=1)
    means = (np.diff(found, prepend=0) * precision).sum(axis=1) / found[:, -1].clip(min=1)
    return np.where(found[:, -1] > 0, means, means[0])
