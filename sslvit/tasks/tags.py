"""Any number of tags for each image, each under a sigmoid. A label numbers a set of tags."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import average_precision_score, roc_auc_score
from torch import Tensor

from sslvit.data.sources.source import Source
from sslvit.data.sources.tag_sets import tags_in, tags_of
from sslvit.errors import require, some_of
from sslvit.runtime.console import warn
from sslvit.tasks import calibration, intervals
from sslvit.tasks.base import Task
from sslvit.tasks.significance import Evidence

SEPARATOR = "|"  # in a prediction


class Tags(Task):
    name, metric, title = "tags", "map", "mAP"
    figures = ("map", "auroc")

    def __init__(self, outputs: Sequence[str], sets: Sequence[str] = ()) -> None:
        super().__init__(outputs)
        self.classes = list(sets)
        column = {tag: i for i, tag in enumerate(outputs)}
        table = torch.zeros(len(sets), len(outputs), dtype=torch.bool)
        for row, name in zip(table, sets, strict=True):
            row[[column[tag] for tag in tags_of(name) or () if tag in column]] = True
        self._tables = {table.device: table}

    @classmethod
    def claims(cls, source: Source) -> bool:
        return bool(source.classes) and all(tags_of(name) is not None for name in source.classes)

    @classmethod
    def of(cls, train: Source, val: Source | None = None) -> Self:
        known = tags_in(train.classes)
        require(known, f"No image in {train.name} has a tag.")
        if val:
            asked = tags_in(val.classes)
            require(
                known & asked,
                f"{val.name} has none of the tags of {train.name}. Tags are matched by name, and "
                f"those there are {some_of(sorted(known), 10)}.",
            )
            if unknown := sorted(asked - known):
                warn(f"Tags that {train.name} lacks are not scored: {some_of(unknown)}.")
        sets = dict.fromkeys([*train.classes, *(val.classes if val else ())])
        return cls(sorted(known), list(sets))

    def strata(self, labels: Tensor) -> np.ndarray:
        """Each image's rarest tag, counted from 1; or 0."""
        tags = self.targets(labels)
        rarity = F.pad(tags / tags.sum(dim=0).clamp_min(1), (1, 0))
        return rarity.argmax(dim=1).numpy()

    def targets(self, labels: Tensor) -> Tensor:
        if labels.device not in self._tables:  # copied once: a copy makes the host wait
            self._tables[labels.device] = self._tables[torch.device("cpu")].to(labels.device)
        return self._tables[labels.device][labels].float()

    def smoothed(self, targets: Tensor, doubt: float) -> Tensor:
        """Few tags are present, so those that are absent share the doubt."""
        return targets * (1 - doubt) + doubt / max(targets.shape[1], 2)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / len(logits)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def loss_and_gradient(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        targets = self.targets(labels).to(logits)[:, None]
        return (F.softplus(logits) - targets * logits).sum(dim=2), logits.sigmoid() - targets

    def measure(self, answers: Tensor, labels: Tensor, groups: np.ndarray) -> dict[str, Any]:
        """Over the tags that some image has."""
        per_class: dict[str, dict[str, Any]] = {}
        columns = zip(self.outputs, self.targets(labels).T.numpy(), answers.T.numpy(), strict=True)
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
        replicates = np.array(self.evidence(answers, labels, groups).replicates)
        interval = intervals.jackknife(mean, replicates)
        if np.isclose(mean, 100):  # where the jackknife sees no spread, however few the images
            interval = intervals.wilson(1, len(np.unique(groups)))
        return {
            "map": mean,
            "map_interval": interval,
            "auroc": fmean(areas) if areas else None,
            "chance": self.chance(answers, labels),
            "per_class": per_class,
        }

    def evidence(self, answers: Tensor, labels: Tensor, groups: np.ndarray) -> Evidence:
        kept = np.vstack([np.ones(len(groups), bool), intervals.blocks(groups)])
        columns = zip(self.targets(labels).T.numpy(), answers.T.numpy(), strict=True)
        by_tag = [_precisions(truth, scores, kept) for truth, scores in columns if truth.any()]
        score, *replicates = (100 * np.mean(by_tag or [np.zeros(len(kept))], axis=0)).tolist()
        return Evidence(score, replicates=replicates)

    def chance(self, answers: Tensor, labels: Tensor) -> float:
        shares = self.targets(labels).mean(dim=0)
        return 100 * float(shares[shares > 0].mean())

    def of_a_head(self, answers: Tensor, labels: Tensor) -> dict[str, Any]:
        pairs = answers.sigmoid(), self.targets(labels)
        return {"ece": calibration.error(*(each.flatten().numpy() for each in pairs))}

    def most_likely(self, probabilities: Tensor) -> Tensor:
        return probabilities

    def prediction(self, row: list[float]) -> tuple[str, float]:
        """The tags that are likelier than not, likeliest first, and the highest probability."""
        named = sorted((i for i, p in enumerate(row) if p >= 0.5), key=lambda i: -row[i])
        return SEPARATOR.join(self.outputs[i] for i in named), max(row)


def _precisions(truth: np.ndarray, scores: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """scikit-learn's average precision, for each row of `kept` [K, N]. The first keeps all."""
    order = np.argsort(-scores)
    ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))  # of each run of ties
    found = (kept * truth)[:, order].cumsum(axis=1, dtype=float)[:, ends]
    precision = found / kept[:, order].cumsum(axis=1)[:, ends].clip(min=1)
    means = (np.diff(found, prepend=0) * precision).sum(axis=1) / found[:, -1].clip(min=1)
    return np.where(found[:, -1] > 0, means, means[0])
