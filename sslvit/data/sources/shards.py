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
from sslvit.data.sources.hashes import hashes_of, look_up
from sslvit.data.sources.index import Index, Shard
from sslvit.data.sources.record_cache import KEY, Keys
from sslvit.data.sources.source import Samples, Source, digest_of
from sslvit.data.sources.tars import Row
from sslvit.data.targets import IGNORED, UNLABELLED, Mask, Targets
from sslvit.errors import InputError, require
from sslvit.runtime.console import is_main

_ADVICE = "Restore it, or pack the images again."
_TABLE_BYTES = 64 << 20  # per process: 2.8 million samples, or 560 shards from `pack`
_SIZES_CHECKED = 256  # of remote shards, on opening. Every download is checked again.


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
        self.has_masks, self.has_numbers = index.has_masks, index.has_numbers
        self._surveys = {index.value_range: index.survey} if index.survey else None
        self._starts = np.cumsum([0, *self.shard_sizes])
        self._fetched_sizes = [
            shard.plain_size for shard in self.shards if cache.is_needed(shard.tar)
        ]
        self.is_fetched = bool(self._fetched_sizes)
        self._tables = Tables()
        self._prefetcher = parallel.Prefetcher()
        # An index from elsewhere may be out of date. One process asks a server, not all.
        unchecked = [shard for shard in self.shards if not shard.version]
        here = [shard for shard in unchecked if not remote.is_url(shard.tar)]
        there = [shard for shard in unchecked if remote.is_url(shard.tar) and is_main()]
        stride = 1 + len(there) // _SIZES_CHECKED
        parallel.in_threads(_check_size, here + there[::-stride])

    def iterate(self, samples: Sequence[int]) -> Iterator[bytes]:
        for number, inside in runs_by_shard(self._starts, samples):
            yield from self._tables.read(self.shards[number], inside)

    def masks(self, samples: Sequence[int]) -> Iterator[Mask]:
        require(len(self.classes) <= IGNORED, f"{self.name} has over {IGNORED} classes of masks.")
        for number, inside in runs_by_shard(self._starts, samples):
            ours = np.full(256, IGNORED, np.uint8)  # tars of several packs are numbered apart
            for stored, text in self._names[number].items():
                ours[stored] = self._number[text]
            for data in self._tables.read(self.shards[number], inside, "masks"):
                yield ours[np.asarray(Image.open(io.BytesIO(data), formats=["PNG"]))]

    def targets(self) -> Targets:
        if not self.has_numbers:
            return super().targets()
        stored = [text for shard in self.shards for text in shard.texts("numbers")]
        return Targets.from_numbers(self.name, stored)

    def groups(self) -> list[str] | None:
        groups = [group for shard in self.shards for group in shard.texts("groups")]
        return groups if any(groups) else None

    def is_renumbered(self) -> bool:
        """Return whether a class has another number here than in some tar."""
        return any(self._number[text] != i for names in self._names for i, text in names.items())

    def prefetch(self, samples: Sequence[int]) -> None:
        for number in {number for number, _ in runs_by_shard(self._starts, samples)}:
            if not (file := self.shards[number].file).keep():
                self._prefetcher.start(number, file.fetch)

    def shards_at_once(self) -> int | None:
        fits = sum(self._fetched_sizes) <= cache.limit()
        return None if fits else cache.limit() // max(self._fetched_sizes)

    def fingerprint(self) -> str:
        return digest_of([self.classes, [shard.digest for shard in self.shards]])

    def sample_ids(self, samples: Samples | None = None) -> Keys:
        """Take the ids from the cache. An image that it lacks is read, once."""
        wanted, order = np.unique(self.numbers(samples), return_inverse=True)

        def compute(rows: NDArray[np.int64]) -> Iterator[tuple[bytes, int]]:
            return (hashes_of(data) for data in self.iterate(wanted[rows].tolist()))

        return look_up(self.digest(), wanted.astype(KEY), compute)["id"][order]  # keyed by number

    def digest(self, samples: Samples | None = None) -> str:
        """Digest the sizes and CRCs in the tables, so that no tar is read.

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
            named = "keys", "groups", *["numbers"] * self.has_numbers
            texts = [[text.hex() for text in arrays.get(name, ())] for name in named]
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

    def labels(self, samples: Samples | None = None) -> NDArray[np.int64]:
        labels = (
            self._label(number, stored)
            for number, inside in runs_by_shard(self._starts, self.numbers(samples))
            for stored in self._tables.rows(self.shards[number])["label"][inside].tolist()
        )
        return np.fromiter(labels, np.int64)

    def _label(self, shard: int, stored: int) -> int:
        return stored if stored == UNLABELLED else self._number[self._names[shard][stored]]


class Tables:
    """A reader of images by the tables of their shards, which keeps the tables used last."""

    def __init__(self) -> None:
        self._rows: LRUCache[tuple[str, str], NDArray[np.void]] = LRUCache(
            _TABLE_BYTES, _table_weight
        )

    def rows(self, shard: Shard, array: str = "rows") -> NDArray[np.void]:
        if (shard.digest, array) not in self._rows:
            self._rows[shard.digest, array] = shard.arrays()[array]
        return self._rows[shard.digest, array]

    def read(self, shard: Shard, inside: NDArray[np.int64], array: str = "rows") -> Iterator[bytes]:
        """Yield the encoded images at those places in a shard, or with "masks" their masks."""
        unread = deque(self.rows(shard, array)[inside].tolist())
        # A bad copy in the cache may be older than the repair of its shard.
        for _ in range(2 if cache.is_needed(shard.tar) else 1):
            yield from _read_while_intact(shard, unread)
            if not unread:
                return
            shard.file.forget()
        raise InputError(f"{shard.name} has changed since it was indexed. {_ADVICE}")


def runs_by_shard(
    starts: NDArray[np.int64], samples: Samples
) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """Yield for each run of samples from one shard the shard's number, and their places in it."""
    wanted = np.asarray(samples, dtype=np.int64)
    numbers = np.searchsorted(starts, wanted, side="right") - 1
    inside = wanted - starts[numbers]
    edges = np.flatnonzero(np.diff(numbers, prepend=-1, append=-1))
    for first, stop in itertools.pairwise(edges.tolist()):
        yield int(numbers[first]), inside[first:stop]


def _read_while_intact(shard: Shard, unread: deque[Row]) -> Iterator[bytes]:
    try:
        with shard.file.open() as tar:
            while unread:
                offset, size, crc32, _ = unread[0]
                data = os.pread(tar.fileno(), size, offset)
                if zlib.crc32(data) != crc32:
                    return
                unread.popleft()
                yield data
    except OSError as error:
        raise InputError(f"Cannot read {shard.name}: {error.strerror}. {_ADVICE}") from None


def _check_size(shard: Shard) -> None:
    for path in (shard.tar, shard.table):
        require(remote.is_url(path) or Path(path).is_file(), f"{path} is missing. {_ADVICE}")
    url = remote.is_url(shard.tar)
    size = remote.describe(shard.tar)[0] if url else Path(shard.tar).stat().st_size
    if size is not None and shard.size and size != shard.size:
        raise InputError(
            f"{shard.name} has {size:,} bytes, but had {shard.size:,} when indexed. {_ADVICE}"
        )


def _table_weight(table: NDArray[np.void]) -> int:
    """Return its bytes, capped so that the lanes' tables stay in memory however large they are."""
    return min(table.nbytes, _TABLE_BYTES // 256)
