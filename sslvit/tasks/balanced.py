"""One class for each image, where classes are so lopsided that top-1 would hide the rare ones."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sslvit.data.sources.source import UNLABELLED, Source
from sslvit.runtime import hardware
from sslvit.tasks.base import Score
from sslvit.tasks.classification import Classification
from sslvit.tasks.significance import Evidence

# Classes are lopsided if the largest has so many times the smallest's images, and so many more.
_RATIO, _EXCESS = 3, 10


class Balanced(Classification):
    """Heads are fitted, chosen and compared so that each class counts as much as any other."""

    metric, title = "balanced", "balanced accuracy"
    figures = ("balanced", "top1", "top5", "auroc")

    def __init__(self, outputs: Sequence[str], counts: Sequence[int] = ()) -> None:
        """`counts` has the number of training images of each class."""
        super().__init__(outputs)
        sizes = torch.tensor(counts or [1] * len(outputs)).clamp_min(1)
        self._priors = {sizes.device: sizes / sizes.sum()}

    @classmethod
    def of(cls, train: Source, val: Source | None = None) -> Self:
        return cls(super().of(train, val).outputs, _counts(train).tolist())

    def weights(self, labels: Tensor) -> Tensor:
        counts = labels.bincount()
        return len(labels) / (counts.count_nonzero() * counts[labels].double())

    def training_loss(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """Logit adjustment (Menon et al., 2021), which in small batches is steadier than weights.

        Labels are smoothed towards the classes' shares: an even share would favour the rare ones.
        """
        if logits.device not in self._priors:
            on_host = self._priors[torch.device("cpu")]
            self._priors[logits.device] = hardware.to_device(on_host, logits.device)
        prior = self._priors[logits.device]
        return self.loss(logits + prior.log(), (1 - smoothing) * targets + smoothing * prior)

    def evidence(self, answers: Tensor, labels: Tensor, groups: np.ndarray) -> Evidence:
        wrong = ((answers[:, 0] != labels) * self.weights(labels)).numpy()
        errors = np.bincount(np.unique(groups, return_inverse=True)[1], wrong)
        return Evidence(100 * float(1 - wrong.mean()), errors=errors.tolist())

    def chance(self, answers: Tensor, labels: Tensor) -> float:
        return 100 / len(labels.unique())

    @classmethod
    def headline(cls, score: Score) -> str:
        return f"The classifier's {cls.title} on the val images is {score['score']:.1f}%."


def is_lopsided(source: Source) -> bool:
    """Tell whether some classes of a dataset are much rarer than others."""
    counts = _counts(source)
    least, most = counts[counts > 0].min(initial=len(source)), counts.max()
    return bool(most >= _RATIO * least and most >= least + _EXCESS)


def _counts(source: Source) -> np.ndarray:
    labels = source.labels()
    return np.bincount(labels[labels != UNLABELLED], minlength=len(source.classes))
