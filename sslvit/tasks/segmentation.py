"""Semantic segmentation: a class for each pixel. C classes, on h x w patches or H x W pixels.

A probe learns from patches, each labelled with its pixels' shares of the classes. An image's
prediction is counted against its mask, at the mask's own size: see `compare_masks`.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.backbones.spec import Size
from sslvit.data.targets import IGNORED, Mask, Targets
from sslvit.runtime.storage import Json
from sslvit.tasks import significance
from sslvit.tasks.base import CategoricalTask, Mistake
from sslvit.tasks.score import Metric, Score
from sslvit.tasks.significance import GroupErrors

_VALUES_AT_ONCE = 1 << 24
_COUNTS = 6  # for each class, from `compare_masks`
_FOUND_FROM, _FALSE_BELOW = 0.25, 0.1  # the share of a region that the other mask agrees with
BACKGROUNDS = "0", "background", "#000000"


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
        images = len(predictions)
        both, predicted, true, *counts = _totals(predictions, np.ones((1, images)))[:, 0]
        regions = np.stack(counts, axis=1)  # [C, 3]
        errors = self.group_errors(predictions, labels, groups)
        per_class = {
            name: {"miou": 100 * both[i] / (size - both[i]), "dice": 200 * both[i] / size}
            | {"pixels": int(true[i]), **_region_figures(regions[i], images)}
            for i, name in enumerate(self.outputs)
            if (size := predicted[i] + true[i])
        }
        foreground = regions[1:] if has_background(self.outputs, true[0] / true.sum()) else regions
        return Score(
            self.metrics,
            {"miou": errors.score, "pixel_accuracy": 100 * both.sum() / true.sum()},
            {"miou": significance.jackknife(errors.score, np.array(errors.replicates))},
            per_class,
            self.chance(predictions, labels),
            regions=_region_figures(foreground.sum(axis=0), images),
        )

    def group_errors(self, predictions: Tensor, labels: Tensor, groups: np.ndarray) -> GroupErrors:
        kept = significance.blocks(groups)
        both, predicted, true = _totals(predictions, kept)[:3]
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
        both, predicted, true = predictions.double().unflatten(1, (_COUNTS, -1)).unbind(1)[:3]
        ious = (both / (predicted + true - both)).nanmean(dim=1).nan_to_num(1)
        worst = ious.argsort(stable=True)[:count].tolist()
        return [Mistake(i, "its mask", f"mIoU {100 * ious[i]:.1f}%") for i in worst if ious[i] < 1]


def _totals(predictions: Tensor, kept: np.ndarray) -> np.ndarray:  # [N, 6C] and [K, N] to [6, K, C]
    return (kept @ predictions.double().numpy()).reshape(len(kept), _COUNTS, -1).swapaxes(0, 1)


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


def compare_masks(predicted: Mask, true: Mask, classes: int) -> Tensor:
    """Return six counts for each class, [6C], in which ignored pixels have no part.

    They are its pixels in both masks, in the predicted one and in the true one; then its true
    regions, those of them that were found, and the predicted ones that are false.
    """
    known, counts = true != IGNORED, np.zeros((_COUNTS, classes), np.int64)
    counts[1:3] = pixels_by_class([predicted[known], true], classes)
    for label in np.flatnonzero(counts[1] + counts[2]):
        ours, theirs = predicted == label, true == label
        found = _agreement(theirs, ours, known) >= _FOUND_FROM
        false = _agreement(ours, theirs, known) < _FALSE_BELOW
        counts[0, label] = np.count_nonzero(ours & theirs)
        counts[3:, label] = len(found), found.sum(), false.sum()
    return torch.from_numpy(counts.ravel())


def regions_of(pixels: np.ndarray) -> np.ndarray:
    """Number the connected regions of [H, W] from 1. Pixels that meet at a corner are connected."""
    return scipy.ndimage.label(pixels, np.ones((3, 3)))[0]


def _agreement(pixels: np.ndarray, other: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return for each region of `pixels` the share of its known ones that `other` has too."""
    regions = regions_of(pixels)
    sizes, agreed = np.zeros((2, regions.max() + 1))
    step = max(1, _VALUES_AT_ONCE // pixels.shape[1] // 4)  # `bincount` widens what it is given
    for rows in (slice(top, top + step) for top in range(0, len(pixels), step)):
        counted = pixels[rows] & known[rows]
        sizes += np.bincount(regions[rows][counted], minlength=len(sizes))
        agreed += np.bincount(regions[rows][counted & other[rows]], minlength=len(sizes))
    return agreed[sizes > 0] / sizes[sizes > 0]


def pixels_by_class(masks: Iterable[Mask], classes: int) -> np.ndarray:  # [N, C]
    counts = (torch.from_numpy(mask.flatten()).bincount(minlength=classes) for mask in masks)
    return torch.stack([each[:classes] for each in counts]).numpy()


def has_background(classes: Sequence[str], share_of_first: float) -> bool:
    """Return whether the first class is a background. Class 0 may also be a street's sky."""
    return classes[0] == "background" or (classes[0] in BACKGROUNDS and share_of_first > 0.5)


def _region_figures(counts: np.ndarray, images: int) -> Json:
    regions, found, false = counts.tolist()
    share = 100 * found / regions if regions else None
    return {"regions": int(regions), "found": share, "false_per_image": false / images}
