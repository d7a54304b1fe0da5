"""Semantic segmentation: a class for each pixel. C classes, on h x w patches or H x W pixels.

A head learns from patches, each labelled with its pixels' shares of the classes. An image's
prediction is counted against its mask, at the mask's own size: see `count_pixels`.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.backbones.spec import Size
from sslvit.data.targets import IGNORED, Targets
from sslvit.tasks import significance
from sslvit.tasks.base import CategoricalTask, Mistake
from sslvit.tasks.score import Metric, Score
from sslvit.tasks.significance import GroupErrors

_VALUES_AT_ONCE = 1 << 24


class Segmentation(CategoricalTask):
    name, dense = "masks", True
    metrics = Metric("miou", "mIoU"), Metric("pixel_accuracy", "pixel accuracy")

    @classmethod
    def claims(cls, targets: Targets) -> bool:
        return targets.kind == "masks"

    def loss_and_gradient(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        log_p, shares = logits.log_softmax(dim=2), labels.to(logits)[:, None]
        return -(log_p * shares).sum(dim=2), log_p.exp_() * shares.sum(dim=2, keepdim=True) - shares

    def measure(self, predictions: Tensor, labels: Tensor, groups: np.ndarray) -> Score:
        """Pool the pixels of all images. A class counts if it is in a mask or a prediction."""
        both, predicted, true = _totals(predictions, np.ones((1, len(predictions))))[:, 0]
        errors = self.group_errors(predictions, labels, groups)
        return Score(
            self.metrics,
            {"miou": errors.score, "pixel_accuracy": 100 * both.sum() / true.sum()},
            {"miou": significance.jackknife(errors.score, np.array(errors.replicates))},
            {
                name: {"miou": 100 * both[i] / union, "pixels": int(true[i])}
                for i, name in enumerate(self.outputs)
                if (union := predicted[i] + true[i] - both[i])
            },
            self.chance(predictions, labels),
        )

    def group_errors(self, predictions: Tensor, labels: Tensor, groups: np.ndarray) -> GroupErrors:
        kept = np.vstack([np.ones(len(groups)), significance.blocks(groups)])
        both, predicted, true = _totals(predictions, kept)
        union = predicted + true - both
        ious = both / union.clip(min=1)
        ious = np.where(union > 0, ious, ious[0])[:, union[0] > 0]
        score, *replicates = (100 * ious.mean(axis=1)).tolist()
        return GroupErrors(score, replicates=replicates)

    def chance(self, predictions: Tensor, labels: Tensor) -> float:
        true = _totals(predictions, np.ones((1, len(predictions))))[2, 0]
        return 100 * true.max() / true.sum() / np.count_nonzero(true)

    def mistakes(self, predictions: Tensor, labels: Tensor, count: int) -> list[Mistake]:
        """Rank by an image's own mIoU, in which a missed crack counts as much as the background."""
        both, predicted, true = predictions.double().unflatten(1, (3, -1)).unbind(1)
        ious = (both / (predicted + true - both)).nanmean(dim=1).nan_to_num(1)
        worst = ious.argsort(stable=True)[:count].tolist()
        return [Mistake(i, "its mask", f"mIoU {100 * ious[i]:.1f}%") for i in worst if ious[i] < 1]


def _totals(predictions: Tensor, kept: np.ndarray) -> np.ndarray:  # [N, 3C] and [K, N] to [3, K, C]
    return (kept @ predictions.double().numpy()).reshape(len(kept), 3, -1).swapaxes(0, 1)


def patch_labels(mask: np.ndarray, grid: Size, classes: int) -> Tensor:
    """Return each class's share of each patch: [h·w, C]. Ignored pixels are in no share."""
    for axis in (0, 1):  # so that every patch has a pixel
        mask = mask.repeat(math.ceil(grid[axis] / mask.shape[axis]), axis)
    rows, columns = (
        (2 * np.arange(n) + 1) * g // (2 * n) for n, g in zip(mask.shape, grid, strict=True)
    )
    cells = (rows[:, None] * grid[1] + columns) * (classes + 1) + np.minimum(mask, classes)
    pixels = np.bincount(cells.ravel(), minlength=math.prod(grid) * (classes + 1))
    pixels = pixels.reshape(-1, classes + 1)
    return torch.from_numpy(pixels[:, :classes] / pixels.sum(axis=1, keepdims=True)).float()


def mask_of(scores: Tensor, size: tuple[int, ...]) -> np.ndarray:
    """Return the best class of each pixel [H, W], once `scores` [h, w, C] are enlarged."""
    best, mask = torch.full(size, -torch.inf), torch.zeros(size, dtype=torch.long)
    step = max(1, _VALUES_AT_ONCE // math.prod(size))
    for first in range(0, scores.shape[2], step):
        maps = scores[None, ..., first : first + step].float().permute(0, 3, 1, 2)
        values, classes = F.interpolate(maps, size, mode="bilinear")[0].max(dim=0)
        best, mask = best.maximum(values), (classes + first).where(values > best, mask)
    return mask.byte().numpy()


def count_pixels(scores: Tensor, mask: np.ndarray) -> Tensor:
    """Return [3C]: each class's pixels in both prediction and mask, in the one, and the other."""
    known, classes = mask != IGNORED, scores.shape[2]
    predicted, true = mask_of(scores, mask.shape)[known], mask[known]
    parts = true[predicted == true], predicted, true
    return torch.from_numpy(np.concatenate([np.bincount(p, minlength=classes) for p in parts]))
