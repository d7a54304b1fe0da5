"""Removes from a predicted mask the regions that are far smaller than any labelled one."""

from collections.abc import Iterable, Iterator

import numpy as np

from sslvit.data.targets import Mask
from sslvit.tasks.segmentation import regions_of


def without_specks(strips: Iterable[Mask], least: int) -> Iterator[Mask]:
    """Give the first class to every connected piece of the others that has under `least` pixels.

    Such a piece spans fewer rows than that, so as many above and below a strip decide it exactly.
    """
    if least < 2:
        yield from strips
        return
    kept, done = None, 0  # the latest rows, and how many of those have been yielded
    for strip in strips:
        kept = strip if kept is None else np.concatenate([kept, strip])
        if (ready := len(kept) - least) > done:
            yield _cleaned(kept, least)[done:ready]
            kept, done = kept[max(ready - least, 0) :], min(ready, least)
    if kept is not None:
        yield _cleaned(kept, least)[done:]


def _cleaned(mask: Mask, least: int) -> Mask:
    regions = regions_of(mask)
    return mask * (np.bincount(regions.ravel()) >= least)[regions]
