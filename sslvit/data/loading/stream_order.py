"""The order of streamed tars, whose counts are not known when the first epoch begins.

That epoch takes the tars a window at a time, and mixes each window's samples in lanes. The first
window is small, so that training starts soon, and they double up to one tar per lane. After the
last one every count is known, and later epochs have the usual `Order`.

Checkpoints store a position in this order, so its results must never change.
"""

import bisect
import itertools
import math
from collections.abc import Iterator

import numpy as np

from sslvit.data.loading.order import Ints, Order
from sslvit.data.sources.streamed import OPENING, StreamedTars
from sslvit.runtime import seeds

FIRST_WINDOW = 8  # tars


def windows(tars: int, lanes: int) -> list[range]:
    """Cut the tars' numbers into the windows of the first epoch."""
    ranges = []
    start, size = 0, min(FIRST_WINDOW, lanes)
    while left := tars - start:
        taken = left if left <= size else min(size, math.ceil(left / 2))  # no tiny one at the end
        ranges.append(range(start, start + taken))
        start += taken
        size = min(2 * size, lanes)
    return ranges


class WindowOrder:
    """An order with the methods of `Order`, which waits for the counts that a position needs."""

    def __init__(self, source: StreamedTars, seed: int, lanes: int) -> None:
        self.source = source
        self.seed = seed
        self.lanes = lanes
        self.windows = windows(len(source.tars), lanes)
        self._starts = [0]  # the first position of each window that is counted, and of the next
        self._orders: dict[int, Order] = {}
        self._estimates: dict[int, int] = {}

    def batch(self, step: int, size: int) -> Ints:
        positions = np.arange(step * size, (step + 1) * size, dtype=np.int64)
        along = np.empty(size)  # as a fraction, so that a node keeps its stretch of each window
        for here, order, start in self._parts(positions):
            along[here] = order.on_line(positions[here] - start) / order.samples
        return positions[np.argsort(along, kind="stable")]

    def samples_at(self, positions: Ints) -> Ints:
        samples = np.empty_like(positions)
        for here, order, start in self._parts(positions):
            samples[here] = start + order.samples_at(positions[here] - start)
        return samples

    def epoch_size(self, seen: int) -> int:
        """Estimate it from the windows of the first `seen` positions. In the last it is exact."""
        counted = OPENING
        if seen:
            counted = self.windows[min(self._window_at(seen - 1), len(self.windows) - 1)].stop
        if counted not in self._estimates:
            self._estimates[counted] = self.source.estimate(counted)
        return self._estimates[counted]

    def look_ahead(self, position: int, end: int) -> int | None:
        """Count the next window at twice the pace of reading, and return a position to prefetch."""
        number = self._window_at(position)
        if number + 1 < len(self.windows):
            start, stop = self._starts[number : number + 2]
            upcoming = self.windows[number + 1]
            if stop >= end:
                return None
            self.source.count_ahead(upcoming, 2 * (position - start) / (stop - start))
            if not self.source.has_counted(upcoming.stop):
                return None
        if number >= len(self.windows) - 1:
            return self._order(len(self.windows)).look_ahead(position, end)
        return stop  # by uneven counts, this machine may also need a tar that another one counted

    def _window_at(self, position: int) -> int:
        """Return the number of a position's window, or `len(windows)` in later epochs."""
        while position >= self._starts[-1] and len(self._starts) <= len(self.windows):
            tars = self.windows[len(self._starts) - 1]
            self.source.count(tars)
            self._starts.append(sum(itertools.islice(self.source.shard_sizes, tars.stop)))
        return bisect.bisect_right(self._starts, position) - 1

    def _parts(self, positions: Ints) -> Iterator[tuple[np.ndarray, Order, int]]:
        """Yield for each window among the positions a mask of them, its order and its start."""
        self._window_at(int(positions.max(initial=0)))
        numbers = np.searchsorted(self._starts, positions, side="right") - 1
        for number in np.unique(numbers).tolist():
            start = self._starts[number] if number < len(self.windows) else 0
            yield numbers == number, self._order(number), start

    def _order(self, number: int) -> Order:
        if number not in self._orders:
            sizes = self.source.shard_sizes
            if number < len(self.windows):
                # The tars stay in line, so that a machine reads those that it counted.
                tars = self.windows[number]
                seed = seeds.derive(self.seed, "window", number)
                order = Order(sizes[tars.start : tars.stop], seed, self.lanes, shuffle_shards=False)
            else:
                order = Order(sizes, self.seed, self.lanes)
            self._orders[number] = order
        return self._orders[number]
