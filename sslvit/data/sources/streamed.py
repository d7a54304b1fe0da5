"""Remote tars without an index, as a stream: each is counted when training first comes to it.

The tars are numbered in a shuffled order, and the samples through them. So a sample's number
needs only the counts of the tars before it. The machines of a run each count their own share,
and tell the others through a folder that all of them see.
"""

import math
import os
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sslvit.data.images.raster import ValueRange
from sslvit.data.images.survey import Survey
from sslvit.data.sources import cache, indexing, remote
from sslvit.data.sources.index import Shard
from sslvit.data.sources.prefetch import Prefetcher
from sslvit.data.sources.record_cache import Keys
from sslvit.data.sources.shards import Shards, Tables, runs_by_shard
from sslvit.data.sources.source import UNLABELLED, Samples, Source, digest_of
from sslvit.errors import require, some_of
from sslvit.runtime import hardware, seeds, storage

OPENING = 2  # tars that every process reads before training starts
PATIENCE = 120.0  # seconds without a count from the other machines, before one is made here
_POLL = 0.05  # seconds


class StreamedTars(Source):
    """`shard_sizes` holds the tars that have been counted so far. Labels are not read."""

    is_fetched = True
    ledger: Path  # the shared folder, which the run sets before it reads

    def __init__(self, name: str, tars: list[str], seed: int) -> None:
        places = sorted(range(len(tars)), key=lambda place: seeds.derive(seed, "tars", place))
        self.name = name
        self.classes = []
        self.tars = [tars[place] for place in places]
        self._as_given = tars
        self._opened = time.time()
        for tar in (tars[0], tars[-1]):  # a wrong range usually shows at one of its ends
            indexing.describe(tar)
        self.opening = self.first(OPENING)
        self.shard_sizes = list(self.opening.shard_sizes)
        self.stated: dict[str, int] = {}  # see `counts.stated`
        self._shards: dict[int, Shard] = {}  # those that this process has met
        self._tables = Tables()
        self._prefetcher = Prefetcher()

    def first(self, tars: int) -> Shards:
        return Shards(self.name, indexing.index_tars(self.name, self.tars[:tars], self._opened))

    def whole(self) -> Shards:
        """With their labels, in the order that they were given. It reads every tar."""
        return Shards(self.name, indexing.index_tars(self.name, self._as_given, self._opened))

    def __len__(self) -> int:
        return self.estimate(OPENING)

    def estimate(self, counted: int) -> int:
        """The samples in all, going by that many tars' true counts and any stated ones."""
        known = self.shard_sizes[:counted]
        rest = [self.stated.get(str(number)) for number in range(len(known), len(self.tars))]
        mean = statistics.fmean(known + [count for count in rest if count is not None])
        return sum(known) + round(sum(max(mean if n is None else n, 1) for n in rest))

    def count(self, tars: range) -> None:
        """Waits until those and all before them are counted, and does this machine's share."""
        share = self._share(tars)
        turn = os.getpid() % len(share)  # so that a machine's workers start on different tars
        for number in (*share[turn:], *share[:turn]):
            if not self._is_counted(number):
                self._count_soon([other for other in share if other != number])
                self._shard(number)

        waiting_since, counted = time.monotonic(), len(self.shard_sizes)
        while not self.has_counted(tars.stop):
            if len(self.shard_sizes) > counted:
                waiting_since, counted = time.monotonic(), len(self.shard_sizes)
            elif time.monotonic() - waiting_since > PATIENCE:
                self._count_soon(range(counted + 1, tars.stop))
                self._shard(counted)
                self.has_counted(counted + 1)
                counted = len(self.shard_sizes)  # and the next one is not waited for again
            else:
                time.sleep(_POLL)

    def count_ahead(self, tars: range, fraction: float) -> None:
        """Starts on that fraction of this machine's share."""
        share = self._share(tars)
        self._count_soon(share[: int(fraction * len(share))])

    def has_counted(self, tars: int) -> bool:
        """Whether the first so many are, by anyone. It does not wait."""
        while (number := len(self.shard_sizes)) < tars and self._entry(number).exists():
            self.shard_sizes.append(storage.read_json(self._entry(number))["samples"])
        return len(self.shard_sizes) >= tars

    def iterate(self, samples: Sequence[int]) -> Iterator[tuple[bytes, int]]:
        for number, inside in runs_by_shard(self._starts(), samples):
            for data, _ in self._tables.read(self._shard(number), inside):
                yield data, UNLABELLED

    def expect(self, samples: Sequence[int]) -> None:
        for number in {number for number, _ in runs_by_shard(self._starts(), samples)}:
            if number not in self._shards or not self._shards[number].file.keep():
                self._prefetcher.start(number, partial(self._fetch, number))

    def at_hand(self) -> Source:
        return self.opening

    def survey(self, value_range: ValueRange | None = None) -> Survey:
        return self.opening.survey(value_range)

    def stand_in(self, sample: int) -> int:
        """The one before it, since the next may not have been counted."""
        return (sample or len(self.opening)) - 1

    def shards_at_once(self) -> int | None:
        size = max(shard.plain_size for shard in self.opening.shards)
        return None if size * len(self.tars) <= cache.limit() else cache.limit() // size

    def fingerprint(self) -> str:
        return digest_of([len(self.tars), [shard.digest for shard in self.opening.shards]])

    def identity(self) -> str:
        """Cover the opening tars. Each other one is compared with the ledger when it is read."""
        return digest_of([len(self.tars), self.opening.identity()])

    def sample_ids(self, samples: Samples | None = None) -> Keys:
        return self._holding(samples).sample_ids(samples)

    def digest(self, samples: Samples | None = None) -> str:
        return self._holding(samples).digest(samples)

    def _holding(self, samples: Samples | None) -> Shards:
        """Index the tars up to the last of those samples."""
        if samples is None:
            return self.first(len(self.tars))
        last = self.numbers(samples).max(initial=0)
        return self.first(int(np.searchsorted(self._starts(), last, side="right")))

    def key(self, sample: int) -> str:
        ((number, (inside,)),) = runs_by_shard(self._starts(), [sample])
        return self._shard(number).keys()[inside]

    def keys(self) -> list[str]:
        return self.first(len(self.tars)).keys()

    def labels(self) -> NDArray[np.int64]:
        return np.full(len(self.keys()), UNLABELLED)

    def _starts(self) -> NDArray[np.int64]:
        return np.cumsum([0, *self.shard_sizes])

    def _share(self, tars: range) -> range:
        """Those that lie in this machine's stretch of the lanes, if all are of one size."""
        node, nodes = hardware.node()
        start = len(tars) * node // nodes
        stop = math.ceil(len(tars) * (node + 1) / nodes)
        return tars[start:stop]

    def _entry(self, number: int) -> Path:
        return self.ledger / f"{number:06d}.json"

    def _is_counted(self, number: int) -> bool:
        return number < len(self.shard_sizes) or self._entry(number).exists()

    def _count_soon(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            if not self._is_counted(number):
                self._prefetcher.start(number, partial(self._shard, number))

    def _fetch(self, number: int) -> None:
        self._shard(number).file.fetch()

    def _shard(self, number: int) -> Shard:
        if number not in self._shards:
            self._shards[number] = self._indexed(number)
        return self._shards[number]

    def _indexed(self, number: int) -> Shard:
        """Fetched and scanned if need be, and entered in the ledger. Threads may call it."""
        shard, findings = indexing.indexed(indexing.describe(self.tars[number]), self._opened)
        entry = {"samples": shard.samples, "digest": shard.digest}
        path = self._entry(number)
        if not path.exists():
            storage.write_json(path, entry)
            unsaid = findings.remarks if number >= OPENING else {}
            for remark, members in unsaid.items():
                print(f"Warning: {shard.name} has {remark}: {some_of(members)}.", file=sys.stderr)
        require(
            storage.read_json(path) == entry,
            f"{remote.redact(shard.tar)} holds other data than when this run first read it. "
            "Restore it, or choose another output_dir.",
        )
        return shard
