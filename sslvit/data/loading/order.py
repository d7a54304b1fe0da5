"""Which sample comes at which position: a pure function of the seed and the shard sizes.

Each epoch lays the shards end to end in a new order, each shuffled inside, and cuts that line
into equal lanes. Consecutive positions take turns among the lanes, and each lane moves along
its part of the line. So a batch mixes one shard per lane, only those are in use at a time, and
ranks that keep to neighbouring lanes need only their share of the shards.

Checkpoints store a position in this order, so its results must never change. That is why it
uses its own hash: NumPy's generators do not promise the same numbers in later versions.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sslvit.data.sources.source import Source
from sslvit.runtime import seeds
from sslvit.runtime.console import say, warn

Ints = NDArray[np.int64]
Words = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio
_FEISTEL_ROUNDS = 8
LANES = 128


class Order:
    def __init__(
        self, shard_sizes: Sequence[int], seed: int, lanes: int, shuffle_shards: bool = True
    ) -> None:
        self.sizes = np.asarray(shard_sizes, dtype=np.int64)
        self.samples = int(self.sizes.sum())
        self.seed = seed
        self.shuffle_shards = shuffle_shards
        self.lanes = min(lanes, self.samples)
        self._first = np.cumsum(self.sizes) - self.sizes

        # Golden-ratio turns spread any run of positions evenly over the line, even a short one.
        turns = np.arange(self.lanes)
        along_line = np.argsort(turns.astype(np.uint64) * _GOLDEN)
        lengths = (self.samples - along_line + self.lanes - 1) // self.lanes
        self._lane_start = np.empty(self.lanes, dtype=np.int64)  # by turn
        self._lane_start[along_line] = np.cumsum(lengths) - lengths

    def batch(self, step: int, size: int) -> Ints:
        """Return a step's positions, arranged so that any slice of them stays within few lanes."""
        positions = np.arange(step * size, (step + 1) * size, dtype=np.int64)
        return positions[np.argsort(self.on_line(positions), kind="stable")]

    def samples_at(self, positions: Ints) -> Ints:
        """Return each position's sample, numbered through the shards as they are stored."""
        epochs = positions // self.samples
        places = self.on_line(positions)
        samples = np.empty_like(positions)
        for epoch in np.unique(epochs):
            here = epochs == epoch
            samples[here] = self._samples_on_line(int(epoch), places[here])
        return samples

    def epoch_size(self, seen: int) -> int:
        return self.samples

    def look_ahead(self, position: int, end: int) -> int | None:
        """Return the position to prefetch, half a shard on in each lane, if it is before `end`."""
        later = position + self.lanes * int(self.sizes.mean()) // 2
        return later if later < end else None

    def on_line(self, positions: Ints) -> Ints:
        """Return each position's place on its epoch's line of shards."""
        depth, turn = np.divmod(positions % self.samples, self.lanes)
        return self._lane_start[turn] + depth

    def _samples_on_line(self, epoch: int, places: Ints) -> Ints:
        epoch_key = np.uint64(seeds.derive(self.seed, "order", epoch))
        keys = _mix(epoch_key + np.arange(len(self.sizes), dtype=np.uint64) * _GOLDEN)
        line = np.argsort(keys) if self.shuffle_shards else np.arange(len(keys))
        ends = np.cumsum(self.sizes[line])
        slot = np.searchsorted(ends, places, side="right")
        shard = line[slot]
        inside = places - ends[slot] + self.sizes[shard]
        return self._first[shard] + _permute(inside, self.sizes[shard], keys[shard])


def choose_lanes(source: Source, asked: int | None, batch_size: int, nodes: int) -> int:
    """Choose the number of lanes. Each needs room in its node's cache for two shards."""
    at_once = source.shards_at_once()
    if at_once is None:
        return asked or LANES
    most = max(1, at_once // 2)  # a lane holds the shard that it reads, and the next
    if asked is None and most * nodes < LANES:
        # If the lanes divide the batch, no lane is ever shared between two nodes.
        fitting = (n * nodes for n in range(most, 0, -1) if batch_size % (n * nodes) == 0)
        asked = next(fitting, most * nodes)
        say(f"The cache holds {at_once} shards, so {asked} are read side by side (data.lanes).")
    elif (asked or LANES) > max(1, at_once) * nodes:
        warn(
            f"{asked} lanes need more than the {at_once} shards that the cache holds, so shards "
            "will be fetched again and again. Raise SSLVIT_CACHE_GB."
        )
    return asked or LANES


def _mix(x: Words) -> Words:
    """Apply SplitMix64's finaliser, a bijection in which each input bit moves each output bit."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _permute(index: Ints, size: Ints, key: Words) -> Ints:
    """Return where a keyed permutation of range(size) sends each index, with no table in memory.

    A Feistel network permutes the smallest square that holds the range. Applying it again to
    whatever lands outside (cycle walking) makes that a permutation of the range itself.
    """
    side = np.ceil(np.sqrt(size)).astype(np.uint64)
    index = index.copy()
    todo = np.arange(len(index))
    while len(todo):
        n, round_key = side[todo], key[todo]
        left, right = np.divmod(index[todo].astype(np.uint64), n)
        for _ in range(_FEISTEL_ROUNDS):
            round_key = _mix(round_key + _GOLDEN)
            left, right = right, (left + _mix(round_key ^ right) % n) % n
        index[todo] = left * n + right
        todo = todo[index[todo] >= size[todo]]
    return index
