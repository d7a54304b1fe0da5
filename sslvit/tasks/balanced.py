"""One class for each image, where classes are so imbalanced that top-1 would hide the rare ones."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sslvit.data.targets import Targets
from sslvit.runtime import hardware
from sslvit.tasks.classification import AUROC, BALANCED, TOP1, TOP5, Classification
from sslvit.tasks.significance import GroupErrors, group_sums

# Classes are imbalanced if the largest has so many times the smallest's images, and so many more.
_RATIO, _EXCESS = 3, 10


class Balanced(Classification):
    """Heads are fitted, chosen and compared so that each class counts as much as any other."""

    metrics = BALANCED, TOP1, TOP5, AUROC

    def __init__(self, outputs: Sequence[str], counts: Sequence[int] = ()) -> None:
        """`counts` has the number of training images of each class."""
        super().__init__(outputs)
        sizes = torch.tensor(counts or [1] * len(outputs)).clamp_min(1)
        self._priors = {sizes.device: sizes / sizes.sum()}

    @classmethod
    def of(cls, train: Targets, val: Targets | None = None) -> Self:
        return cls(super().of(train, val).outputs, train.counts().tolist())

    def weights(self, labels: Tensor) -> Tensor:
        counts = labels.bincount()
        return len(labels) / (counts.count_nonzero() * counts[labels].double())

    def training_loss(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """Adjust the logits (Menon et al., 2021), which in small batches is steadier than weights.

        Labels are smoothed towards the classes' shares: an even share would favour the rare ones.
        """
        if logits.device not in self._priors:
            on_host = self._priors[torch.device("cpu")]
            self._priors[logits.device] = hardware.to_device(on_host, logits.device)
        prior = self._priors[logits.device]
        return self.loss(logits + prior.log(), (1 - smoothing) * targets + smoothing * prior)

    def group_errors(self, predictions: Tensor, labels: Tensor, groups: np.ndarray) -> GroupErrors:
        wrong = ((predictions[:, 0] != labels) * self.weights(labels)).numpy()
        errors = group_sums(wrong, groups)
        return GroupErrors(100 * float(1 - wrong.mean()), errors=errors.tolist())

    def chance(self, predictions: Tensor, labels: Tensor) -> float:
        return 100 / len(labels.unique())


def is_imbalanced(targets: Targets) -> bool:
    """Return whether some classes of a dataset are much rarer than others."""
    counts = targets.counts()
    least, most = counts[counts > 0].min(initial=len(targets)), counts.max()
    return bool(most >= _RATIO * least and most >= least + _EXCESS)
