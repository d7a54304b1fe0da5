"""Remote tars without an index, as a stream: each is counted when training first comes to it.

The tars are numbered in a shuffled order, and the samples through them. So a sample's number
needs only the counts of the tars before it. The machines of a run each count their own share,
and tell the others through a folder that all of them see.
"""

import math
import os
import re
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from braceexpand import braceexpand
from numpy.typing import NDArray

from sslvit.data.images.raster import ValueRange
from sslvit.data.images.survey import Survey
from sslvit.data.sources import cache, indexing, parallel, remote
from sslvit.data.sources.index import Shard
from sslvit.data.sources.record_cache import Keys
from sslvit.data.sources.shards import Shards, Tables, runs_by_shard
from sslvit.data.sources.source import Samples, Source, digest_of
from sslvit.data.targets import UNLABELLED
from sslvit.errors import RunError, require, some_of
from sslvit.runtime import hardware, seeds, storage
from sslvit.runtime.storage import Json

OPENING = 2  # tars that every process reads before training starts
PATIENCE = 120.0  # seconds without a count from the other machines, before one is made here
_POLL = 0.05  # seconds
_MAX_STATS_FILES = 256  # of img2dataset's, which has one for each tar


class StreamedTars(Source):
    """A stream of tars, without labels. `shard_sizes` holds those counted so far."""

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
        self.stated: dict[str, int] = {}  # see `stated_counts`
        self._shards: dict[int, Shard] = {}  # those that this process has indexed
        self._tables = Tables()
        self._prefetcher = parallel.Prefetcher()

    def first(self, tars: int) -> Shards:
        """Index the first `tars` tars of the shuffled order."""
        return Shards(self.name, indexing.index_tars(self.name, self.tars[:tars], self._opened))

    def whole(self) -> Shards:
        """Read and index every tar, with its labels, in the order that they were given."""
        return Shards(self.name, indexing.index_tars(self.name, self._as_given, self._opened))

    def __len__(self) -> int:
        return self.estimate(OPENING)

    def estimate(self, counted: int) -> int:
        """Estimate the total of samples from the first `counted` tars and any stated counts."""
        known = self.shard_sizes[:counted]
        rest = [self.stated.get(str(number)) for number in range(len(known), len(self.tars))]
        mean = statistics.fmean(known + [count for count in rest if count is not None])
        return sum(known) + round(sum(max(mean if n is None else n, 1) for n in rest))

    def count(self, tars: range) -> None:
        """Count this machine's share of `tars`, and wait for the rest and for all before them."""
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
        """Start counting that `fraction` of this machine's share in the background."""
        share = self._share(tars)
        self._count_soon(share[: int(fraction * len(share))])

    def has_counted(self, tars: int) -> bool:
        """Return whether any machine has counted each of the first `tars` tars, without waiting."""
        while (number := len(self.shard_sizes)) < tars and self._ledger_path(number).exists():
            self.shard_sizes.append(storage.read_json(self._ledger_path(number))["samples"])
        return len(self.shard_sizes) >= tars

    def iterate(self, samples: Sequence[int]) -> Iterator[bytes]:
        for number, inside in runs_by_shard(self._starts(), samples):
            yield from self._tables.read(self._shard(number), inside)

    def prefetch(self, samples: Sequence[int]) -> None:
        for number in {number for number, _ in runs_by_shard(self._starts(), samples)}:
            if number not in self._shards or not self._shards[number].file.keep():
                self._prefetcher.start(number, partial(self._fetch, number))

    def preview(self) -> Source:
        return self.opening

    def survey(self, value_range: ValueRange | None = None) -> Survey:
        return self.opening.survey(value_range)

    def replacement_for(self, sample: int) -> int:
        """Return the sample before it, since the next may not have been counted."""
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
        return self._covering(samples).sample_ids(samples)

    def digest(self, samples: Samples | None = None) -> str:
        return self._covering(samples).digest(samples)

    def _covering(self, samples: Samples | None) -> Shards:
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

    def labels(self, samples: Samples | None = None) -> NDArray[np.int64]:
        return np.full(len(self.keys() if samples is None else samples), UNLABELLED)

    def _starts(self) -> NDArray[np.int64]:
        return np.cumsum([0, *self.shard_sizes])

    def _share(self, tars: range) -> range:
        """Return the tars in this machine's stretch of the lanes, if all are of one size."""
        node, nodes = hardware.node()
        start = len(tars) * node // nodes
        stop = math.ceil(len(tars) * (node + 1) / nodes)
        return tars[start:stop]

    def _ledger_path(self, number: int) -> Path:
        return self.ledger / f"{number:06d}.json"

    def _is_counted(self, number: int) -> bool:
        return number < len(self.shard_sizes) or self._ledger_path(number).exists()

    def _count_soon(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            if not self._is_counted(number):
                self._prefetcher.start(number, partial(self._shard, number))

    def _fetch(self, number: int) -> None:
        self._shard(number).file.fetch()

    def _shard(self, number: int) -> Shard:
        """Fetch and scan a tar if need be, and enter it in the ledger. Threads may call it."""
        if number in self._shards:
            return self._shards[number]
        shard, findings = indexing.index_tar(indexing.describe(self.tars[number]), self._opened)
        entry = {"samples": shard.samples, "digest": shard.digest}
        path = self._ledger_path(number)
        if not path.exists():
            storage.write_json(path, entry)
            unreported = findings.remarks if number >= OPENING else {}
            for remark, members in unreported.items():
                print(f"Warning: {shard.name} has {remark}: {some_of(members)}.", file=sys.stderr)
        require(
            storage.read_json(path) == entry,
            f"{remote.redact(shard.tar)} holds other data than when this run first read it. "
            "Restore it, or choose another output_dir.",
        )
        self._shards[number] = shard
        return shard


def stated_counts(tars: list[str]) -> dict[str, int]:
    """Return the numbers of samples that files beside the tars state, by each tar's place as text.

    They only help to estimate the length of a run, so any that are missing or wrong do no harm.
    """
    folder = remote.folder_of(tars[0])
    by_name = _timm_counts(_read_json(remote.join(folder, "_info.json")))
    by_name = by_name or _read_json(remote.join(folder, "sizes.json"))  # OpenCLIP's
    if by_name:
        counts = [by_name.get(remote.name_of(tar)) for tar in tars]
    elif _img2dataset_count(tars[0]) is not None:
        counts = parallel.in_threads(_img2dataset_count, tars[:_MAX_STATS_FILES], threads=32)
    else:
        counts = []
    return {str(n): count for n, count in enumerate(counts) if type(count) is int and count >= 0}


def _timm_counts(info: Json) -> Json:
    counts: Json = {}
    with suppress(AttributeError, KeyError, TypeError, ValueError):  # another tool's file
        for split in info["splits"].values():
            names = split["filenames"]
            names = braceexpand(names) if isinstance(names, str) else names
            counts.update(zip(names, split["shard_lengths"], strict=True))
    return counts


def _img2dataset_count(tar: str) -> object:
    name = re.sub(r"\.tar$", "", remote.name_of(tar))
    return _read_json(remote.join(remote.folder_of(tar), f"{name}_stats.json")).get("successes")


def _read_json(url: str) -> Json:
    try:
        content = remote.read_json(url)
    except RunError:
        return {}
    return content if isinstance(content, dict) else {}
