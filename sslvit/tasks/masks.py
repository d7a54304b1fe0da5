"""A class for each pixel. C classes, on a grid of h x w patches or on H x W pixels.

A head learns from patches, each labelled with its pixels' shares of the classes. An image's answer
is counted against its mask, at the mask's own size.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.backbones.spec import Size
from sslvit.data.sources.source import IGNORED, Source
from sslvit.tasks import intervals
from sslvit.tasks.base import Task
from sslvit.tasks.significance import Evidence

_VALUES_AT_ONCE = 1 << 24


class Masks(Task):
    name, metric, title = "masks", "miou", "mIoU"
    figures = ("miou", "pixel_accuracy")
    dense = True

    @classmethod
    def claims(cls, source: Source) -> bool:
        return source.has_masks

    def targets(self, labels: Tensor) -> Tensor:
        return labels

    def loss_and_gradient(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        log_p, shares = logits.log_softmax(dim=2), labels.to(logits)[:, None]
        return -(log_p * shares).sum(dim=2), log_p.exp_() * shares.sum(dim=2, keepdim=True) - shares

    def measure(self, answers: Tensor, labels: Tensor, groups: np.ndarray) -> dict[str, Any]:
        """Pixels are pooled over the images. A class counts if it is in a mask or an answer."""
        both, answered, true = _totals(answers, np.ones((1, len(answers))))[:, 0]
        score, _, replicates = self.evidence(answers, labels, groups)
        return {
            "miou": score,
            "miou_interval": intervals.jackknife(score, np.array(replicates)),
            "pixel_accuracy": 100 * both.sum() / true.sum(),
            "chance": self.chance(answers, labels),
            "per_class": {
                name: {"miou": 100 * both[i] / union, "pixels": int(true[i])}
                for i, name in enumerate(self.classes)
                if (union := answered[i] + true[i] - both[i])
            },
        }

    def evidence(self, answers: Tensor, labels: Tensor, groups: np.ndarray) -> Evidence:
        kept = np.vstack([np.ones(len(groups)), intervals.blocks(groups)])
        both, answered, true = _totals(answers, kept)
        union = answered + true - both
        ious = both / union.clip(min=1)
        ious = np.where(union > 0, ious, ious[0])[:, union[0] > 0]
        score, *replicates = (100 * ious.mean(axis=1)).tolist()
        return Evidence(score, replicates=replicates)

    def chance(self, answers: Tensor, labels: Tensor) -> float:
        true = _totals(answers, np.ones((1, len(answers))))[2, 0]
        return 100 * true.max() / true.sum() / np.count_nonzero(true)


def _totals(answers: Tensor, kept: np.ndarray) -> np.ndarray:  # [N, 3C] and [K, N] to [3, K, C]
    return (kept @ answers.double().numpy()).reshape(len(kept), 3, -1).swapaxes(0, 1)


def shares(mask: np.ndarray, grid: Size, classes: int) -> Tensor:
    """[h·w, C]. A row sums to the share of its patch that is not ignored."""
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
    """[H, W]: the best class of each pixel, once `scores` [h, w, C] are enlarged bilinearly."""
    best, mask = torch.full(size, -torch.inf), torch.zeros(size, dtype=torch.long)
    step = max(1, _VALUES_AT_ONCE // math.prod(size))
    for first in range(0, scores.shape[2], step):
        maps = scores[None, ..., first : first + step].float().permute(0, 3, 1, 2)
        values, classes = F.interpolate(maps, size, mode="bilinear")[0].max(dim=0)
        best, mask = best.maximum(values), (classes + first).where(values > best, mask)
    return mask.byte().numpy()


def counts(scores: Tensor, mask: np.ndarray) -> Tensor:
    """An image's answer [3C]: each class's pixels in both, in the answer, and in the mask."""
    known, classes = mask != IGNORED, scores.shape[2]
    answered, true = mask_of(scores, mask.shape)[known], mask[known]
    parts = true[answered == true], answered, true
    return torch.from_numpy(np.concatenate([np.bincount(p, minlength=classes) for p in parts]))
