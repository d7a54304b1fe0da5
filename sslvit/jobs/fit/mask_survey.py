"""Measures the masks of `sslvit fit`: how thin, large and rare their regions are, and where."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage

from sslvit.data.targets import Mask
from sslvit.evaluation.labels import Labelled
from sslvit.tasks.segmentation import has_background, pixels_by_class, regions_of

_MASKS, _MOST_PIXELS = 200, 100_000_000  # that are measured, once every class has been
_SPECK, _THIN = 8, 10  # pixels, under which a region has no width; and the percentile that is thin
_SMALL = 5  # the percentile of the areas
_SPARSE = 0.95  # of the pixels are background
_ONE_SIDED, _LEAST_SEEN = 0.9, 5  # of the masks that show a class; and how many must show it


class _InOneMask(NamedTuple):
    """How a class lies in one mask."""

    area: int
    areas: np.ndarray  # of its regions
    widths: np.ndarray  # of those that are no specks
    extent: int  # of the longest
    centre: float  # from -1 on the left to 1 on the right


@dataclass(frozen=True)
class MaskSurvey:
    """Lengths are in the images' own pixels, and leave out any background."""

    shape: tuple[int, int]  # of the median image
    thinnest: float  # the width of the thin regions of the thinnest class
    extent: float  # how far the regions of the largest class reach
    is_sparse: bool  # whether small things lie on a wide background, as defects do
    is_sided: bool  # whether two classes mirror each other, as the left and the right lung do
    smallest: float = 1  # the area of the small regions of the smallest class

    @classmethod
    def of(cls, train: Labelled) -> Self:
        """Measure some masks, taking the strata that `by_rarest_class` has set in turn."""
        names, shapes, found = train.task.outputs, [], dict[int, list[_InOneMask]]()
        strata = len(np.unique(train.strata))
        for mask in train.masks(in_turns(train)[: max(_MASKS, strata)].tolist()):
            shapes.append(mask.shape)
            for label in np.flatnonzero(pixels_by_class([mask], len(names))).tolist():
                found.setdefault(label, []).append(_measure(mask, label))
            if len(shapes) >= strata and sum(map(math.prod, shapes)) > _MOST_PIXELS:
                break
        areas = {label: sum(each.area for each in its) for label, its in found.items()}
        first = areas.get(0, 0) / sum(areas.values())
        has_things = has_background(names, first) and len(found) > 1
        things = [its for label, its in found.items() if label or not has_things]
        widths = [np.concatenate([each.widths for each in its]) for its in things]
        sizes = [np.concatenate([each.areas for each in its]) for its in things]
        height, width = np.median(shapes, axis=0).round().astype(int).tolist()
        return cls(
            (height, width),
            thinnest=min(float(np.percentile(its, _THIN)) if len(its) else 1.0 for its in widths),
            extent=max(float(np.median([each.extent for each in its])) for its in things),
            is_sparse=has_things and first >= _SPARSE,
            is_sided=_mirror_each_other(things),
            smallest=min(float(np.percentile(its, _SMALL)) for its in sizes),
        )


def _measure(mask: Mask, label: int) -> _InOneMask:
    pixels = mask == label
    regions = regions_of(pixels)
    areas = np.bincount(regions[pixels])
    outlines = np.zeros_like(areas)
    for numbers in (regions, regions.T):
        edges = numbers[1:] != numbers[:-1]
        outlines += np.bincount(numbers[1:][edges] + numbers[:-1][edges], minlength=len(areas))
    widths = (2 * areas / outlines.clip(1))[areas >= _SPECK]
    extent = max(span.stop - span.start for box in ndimage.find_objects(regions) for span in box)
    centre = np.average(np.linspace(-1, 1, mask.shape[1]), weights=pixels.sum(axis=0))
    return _InOneMask(int(areas.sum()), areas[1:], widths, extent, float(centre))


def _mirror_each_other(classes: list[list[_InOneMask]]) -> bool:
    """Return whether of two classes of like area, one keeps to the left and one to the right."""
    left, right = (
        [
            sum(each.area for each in its)
            for its in classes
            if len(its) >= _LEAST_SEEN
            and np.mean([side * each.centre > 0.1 for each in its]) >= _ONE_SIDED
        ]
        for side in (-1, 1)
    )
    return any(0.5 < a / b < 2 for a in left for b in right)


def by_rarest_class(labelled: Labelled) -> Labelled:
    """Make each image's stratum its class that the fewest have, where it was its commonest."""
    present = pixels_by_class(labelled.masks(range(len(labelled))), len(labelled.task.outputs)) > 0
    rarest = np.where(present, present.sum(axis=0), len(labelled) + 1).argmin(axis=1)
    return replace(labelled, targets=replace(labelled.targets, values=rarest))


def in_turns(labelled: Labelled) -> np.ndarray:
    """Return the samples in an order that takes one of each stratum in turn."""
    return np.lexsort([labelled.shuffle_keys, labelled.ranks_in_strata()])
