"""Measures the masks of `sslvit fit`: how thin, large and rare their regions are, and where."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage

from sslvit.data.targets import IGNORED, Mask
from sslvit.evaluation.labels import Labelled
from sslvit.tasks.segmentation import has_background, pixels_by_class, regions_of

_MASKS, _MOST_PIXELS = 200, 100_000_000  # that are measured
_SPARSE = 0.95  # of the pixels are background
_ONE_SIDED, _LEAST_SEEN = 0.9, 5  # of the masks that show two classes; and how many must


@dataclass(frozen=True)
class MaskSurvey:
    """Lengths are in the images' own pixels, and leave out any background."""

    shape: tuple[int, int]  # of the median image
    thinnest: float  # the mean width of the regions of the thinnest class
    extent: float  # how far the regions of the largest class reach
    is_sparse: bool  # whether small things lie on a wide background, as defects do
    sided: tuple[str, str] | None  # two classes that mirror each other, as left and right lung do

    @classmethod
    def of(cls, train: Labelled) -> Self:
        names, shapes, measures = train.task.outputs, [], []
        for mask in train.masks(train.random_samples(_MASKS).tolist()):
            shapes.append(mask.shape)
            measures.append(_measure(mask, len(names)))
            if sum(map(math.prod, shapes)) > _MOST_PIXELS:
                break
        areas, outlines, extents, centres = np.stack(measures, axis=1)  # each [N, C]
        totals = areas.sum(axis=0)
        first = totals[0] / totals.sum()
        seen = np.flatnonzero(totals)
        things = seen[1:] if has_background(names, first) and len(seen) > 1 else seen
        height, width = np.median(shapes, axis=0).round().astype(int).tolist()
        sided = _mirrored(centres, totals)
        return cls(
            (height, width),
            thinnest=float((2 * totals / outlines.sum(axis=0).clip(1))[things].min()),
            extent=float(np.nanmedian(extents[:, things], axis=0).max()),
            is_sparse=bool(has_background(names, first) and first >= _SPARSE),
            sided=sided and (names[sided[0]], names[sided[1]]),
        )


def _measure(mask: Mask, classes: int) -> np.ndarray:
    """Return [4, C]: each class's area, outline, longest region, and centre from left to right."""
    found = np.full((4, classes), np.nan)
    found[0], found[1] = pixels_by_class([mask], classes)[0], 0
    for label in np.flatnonzero(found[0]):
        pixels = mask == label
        outline = sum(np.count_nonzero(np.diff(pixels, axis=axis)) for axis in (0, 1))
        boxes = ndimage.find_objects(regions_of(pixels))
        extent = max(span.stop - span.start for box in boxes for span in box)
        centre = np.average(np.linspace(-1, 1, mask.shape[1]), weights=pixels.sum(axis=0))
        found[1:, label] = outline, extent, centre
    return found


def _mirrored(centres: np.ndarray, areas: np.ndarray) -> tuple[int, int] | None:
    """Return two classes of like area, of which the first lies left and the second right."""
    seen = (~np.isnan(centres)).sum(axis=0)
    left, right = (
        np.flatnonzero((side.sum(axis=0) >= _ONE_SIDED * seen) & (seen >= _LEAST_SEEN)).tolist()
        for side in (centres < -0.1, centres > 0.1)
    )
    return next(((a, b) for a in left for b in right if 0.5 < areas[a] / areas[b] < 2), None)


def rarest_classes(train: Labelled) -> np.ndarray:
    """Return for each image [N] its class that the fewest images have."""
    present = pixels_by_class(train.masks(range(len(train))), IGNORED) > 0
    return np.where(present, present.sum(axis=0), len(train) + 1).argmin(axis=1)
