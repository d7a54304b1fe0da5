"""Random access to the samples of indexed tars, here or elsewhere."""

import io
import itertools
import os
import zlib
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray
from PIL import Image

from sslvit.data.sources import cache, parallel, remote
from sslvit.data.sources.hashes import hashes_of, remembered
from sslvit.data.sources.index import Index, Shard
from sslvit.data.sources.prefetch import Prefetcher
from sslvit.data.sources.record_cache import KEY, Keys
from sslvit.data.sources.source import IGNORED, UNLABELLED, Samples, Source, digest_of
from sslvit.data.sources.tars import Row
from sslvit.errors import InputError, require
from sslvit.runtime.console import is_main

_CURE = "Restore it, or pack the images again."
_TABLE_BYTES = 64 << 20  # per process: 2.8 million samples, or 560 shards from `pack`
_ASKED_FOR = 256  # sizes of remote shards, at the start. Every download is checked again.


class Shards(Source):
    def __init__(self, name: str, index: Index) -> None:
        self.name = name
        self.shards = index.shards
        self.classes = index.classes
        self.shard_sizes = [shard.samples for shard in self.shards]
        self.value_range = index.value_range
        self._names = index.names
        self._number = {text: number for number, text in enumerate(self.classes)}
        self.bands, self.eight_bit = index.bands, index.eight_bit
        self.has_masks = index.has_masks
        self._surveys = {index.value_range: index.survey} if index.survey else None
        self._starts = np.cumsum([0, *self.shard_sizes])
        self._cached = [shard.plain_size for shard in self.shards if cache.is_needed(shard.tar)]
        self.is_fetched = bool(self._cached)
        self._tables = Tables()
        self._prefetcher = Prefetcher()
        # An index from elsewhere may be out of date. One process asks a server, not all.
        doubted = [shard for shard in self.shards if not shard.version]
        here = [shard for shard in doubted if not remote.is_url(shard.tar)]
        there = [shard for shard in doubted if remote.is_url(shard.tar) and is_main()]
        stride = 1 + len(there) // _ASKED_FOR
        parallel.in_threads(_check_size, here + there[::-stride])

    def iterate(self, samples: Sequence[int]) -> Iterator[tuple[bytes, int]]:
        for number, inside in runs_by_shard(self._starts, samples):
            for data, label in self._tables.read(self.shards[number], inside):
                yield data, self._label(number, label)

    def masks(self, samples: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
        require(len(self.classes) <= IGNORED, f"{self.name} has over {IGNORED} classes of masks.")
        for number, inside in runs_by_shard(self._starts, samples):
            ours = np.full(256, IGNORED, np.uint8)  # tars of several packs are numbered apart
            for stored, text in self._names[number].items():
                ours[stored] = self._number[text]
            for data, _ in self._tables.read(self.shards[number], inside, "masks"):
                yield ours[np.asarray(Image.open(io.BytesIO(data), formats=["PNG"]))]

    def groups(self) -> list[str] | None:
        groups = [group for shard in self.shards for group in shard.groups()]
        return groups if any(groups) else None

    def is_renumbered(self) -> bool:
        """Whether a class has another number here than in some tar."""
        return any(self._number[text] != i for names in self._names for i, text in names.items())

    def expect(self, samples: Sequence[int]) -> None:
        for number in {number for number, _ in runs_by_shard(self._starts, samples)}:
            if not (file := self.shards[number].file).keep():
                self._prefetcher.start(number, file.fetch)

    def shards_at_once(self) -> int | None:
        fits = sum(self._cached) <= cache.limit()
        return None if fits else cache.limit() // max(self._cached)

    def fingerprint(self) -> str:
        return digest_of([self.classes, [shard.digest for shard in self.shards]])

    def sample_ids(self, samples: Samples | None = None) -> Keys:
        """Take the ids from the tables. An image whose table has none is read, once."""
        wanted, order = np.unique(self.numbers(samples), return_inverse=True)
        parts = [np.zeros(0, KEY)]
        for number, inside in runs_by_shard(self._starts, wanted):
            stored = self.shards[number].arrays().get("ids")
            parts.append(np.zeros(len(inside), KEY) if stored is None else stored[inside])
        ids = np.concatenate(parts)
        if (unknown := ids == b"").any():
            ids[unknown] = self._read_ids(wanted[unknown])
        return ids[order]

    def _read_ids(self, samples: NDArray[np.int64]) -> Keys:
        def compute(rows: NDArray[np.int64]) -> Iterator[tuple[bytes, int]]:
            return (hashes_of(data) for data, _ in self.iterate(samples[rows].tolist()))

        tables = digest_of([shard.digest for shard in self.shards])
        return remembered(tables, samples.astype(KEY), compute)["id"]  # by each one's number

    def digest(self, samples: Samples | None = None) -> str:
        """Go by the tables' sizes and CRCs, so that no tar is read.

        They suffice here, since an image is compared only with the one that stood in its place.
        """
        if samples is None:
            return digest_of([shard.digest for shard in self.shards])
        parts = []
        for number, inside in runs_by_shard(self._starts, samples):
            arrays = {name: array[inside] for name, array in self.shards[number].arrays().items()}
            labels = [self._label(number, stored) for stored in arrays["rows"]["label"].tolist()]
            tables = [arrays[name] for name in ("rows", "masks") if name in arrays]
            files = [table[["size", "crc32"]].tolist() for table in tables]
            texts = [[text.hex() for text in arrays.get(n, ())] for n in ("keys", "groups")]
            parts.append(digest_of([labels, files, texts]))
        return digest_of(parts)

    def keys(self) -> list[str]:
        return [key for shard in self.shards for key in shard.keys()]

    def unique_keys(self) -> list[str]:
        keys = self.keys()
        counts = Counter(keys)
        if len(counts) == len(keys):
            return keys
        names = [remote.name_of(shard.tar) for shard in self.shards]
        alike = len(set(names)) < len(names)
        for number, name in enumerate(names):
            for inside, sample in enumerate(range(*self._starts[number : number + 2])):
                if counts[keys[sample]] > 1:
                    tar = f"{number}/{name}" if alike else name
                    keys[sample] = f"{tar}#{inside}/{keys[sample]}"
        return keys

    def key(self, sample: int) -> str:
        ((number, (inside,)),) = runs_by_shard(self._starts, [sample])
        return self.shards[number].keys()[inside]

    def labels(self) -> NDArray[np.int64]:
        return np.concatenate([self.labels_in(number) for number in range(len(self.shards))])

    def labels_in(self, shard: int) -> NDArray[np.int64]:
        stored = self.shards[shard].rows()["label"].tolist()
        return np.array([self._label(shard, label) for label in stored], dtype=np.int64)

    def _label(self, shard: int, stored: int) -> int:
        return stored if stored == UNLABELLED else self._number[self._names[shard][stored]]


class Tables:
    """Reads images by the tables of their shards, and keeps the tables that it used last."""

    def __init__(self) -> None:
        self._rows: LRUCache[tuple[str, str], NDArray[np.void]] = LRUCache(_TABLE_BYTES, _weight)

    def read(
        self, shard: Shard, inside: NDArray[np.int64], array: str = "rows"
    ) -> Iterator[tuple[bytes, int]]:
        """Each image, or each of "masks", and its label as stored."""
        if (shard.digest, array) not in self._rows:
            self._rows[shard.digest, array] = shard.arrays()[array]
        unread = deque(self._rows[shard.digest, array][inside].tolist())
        # A bad copy in the cache may be older than the repair of its shard.
        for _ in range(2 if cache.is_needed(shard.tar) else 1):
            yield from _read_while_intact(shard, unread)
            if not unread:
                return
            shard.file.forget()
        raise InputError(f"{shard.name} has changed since it was indexed. {_CURE}")


def _read_while_intact(shard: Shard, unread: deque[Row]) -> Iterator[tuple[bytes, int]]:
    try:
        with shard.file.open() as tar:
            while unread:
                offset, size, crc32, label = unread[0]
                data = os.pread(tar.fileno(), size, offset)
                if zlib.crc32(data) != crc32:
                    return
                unread.popleft()
                yield data, label
    except OSError as error:
        raise InputError(f"Cannot read {shard.name}: {error.strerror}. {_CURE}") from None


def runs_by_shard(
    starts: NDArray[np.int64], samples: Samples
) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """For each run of samples from one shard: its number, and their places in it."""
    wanted = np.asarray(samples, dtype=np.int64)
    numbers = np.searchsorted(starts, wanted, side="right") - 1
    inside = wanted - starts[numbers]
    edges = np.flatnonzero(np.diff(numbers, prepend=-1, append=-1))
    for first, stop in itertools.pairwise(edges.tolist()):
        yield int(numbers[first]), inside[first:stop]


def _check_size(shard: Shard) -> None:
    for path in (shard.tar, shard.table):
        require(remote.is_url(path) or Path(path).is_file(), f"{path} is missing. {_CURE}")
    url = remote.is_url(shard.tar)
    size = remote.describe(shard.tar)[0] if url else Path(shard.tar).stat().st_size
    if size is not None and shard.size and size != shard.size:
        raise InputError(
            f"{shard.name} has {size:,} bytes, but had {shard.size:,} when indexed. {_CURE}"
        )


def _weight(table: NDArray[np.void]) -> int:
    """Capped, so that the lanes' tables stay in memory however large they are."""
    return min(table.nbytes, _TABLE_BYTES // 256)
