"""Random access to the samples of indexed tars, here or elsewhere."""

import hashlib
import json
import os
import threading
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from sslvit.console import is_main
from sslvit.data import cache, remote
from sslvit.data.index import Index, Shard
from sslvit.data.source import UNLABELLED, Source
from sslvit.errors import InputError, RunError, require

_CURE = "Restore it, or pack the images again."
_TABLE_BYTES = 64 << 20  # per process: 2.8 million samples, or 560 shards from `pack`
_PREFETCHES = 4  # at a time, per process


class Shards(Source):
    def __init__(self, name: str, index: Index) -> None:
        self.name, self.shards, self.classes = name, index.shards, index.classes
        self.shard_sizes = [shard.samples for shard in self.shards]
        self.value_range, self._names = index.value_range, index.names
        self._number = {text: number for number, text in enumerate(self.classes)}
        self._tables: LRUCache[int, NDArray[np.void]] = LRUCache(_TABLE_BYTES, _weight)
        self._first = np.cumsum([0, *self.shard_sizes])
        self._cached = [shard.plain_size for shard in self.shards if cache.is_needed(shard.tar)]
        self.is_fetched = bool(self._cached)
        self._fetching: set[tuple[int, int]] = set()  # process and shard
        # An index from elsewhere may be out of date. One process asks a server, not all.
        doubted = [
            s for s in self.shards if not s.version and (is_main() or not remote.is_url(s.tar))
        ]
        with ThreadPoolExecutor(16) as threads:
            list(threads.map(_check_size, doubted))

    def read(self, samples: Sequence[int]) -> list[tuple[bytes, int]]:
        numbers, inside = self._locate(samples)
        found: dict[int, tuple[bytes, int]] = {}
        for number in np.unique(numbers):
            slots = np.flatnonzero(numbers == number)
            read = self._read_from(int(number), inside[slots])
            found.update(zip(slots.tolist(), read, strict=True))
        return [found[slot] for slot in range(len(samples))]

    def expect(self, samples: Sequence[int]) -> None:
        for number in np.unique(self._locate(samples)[0]).tolist():
            file, job = self.shards[number].file, (os.getpid(), number)
            if cache.is_needed(file.location) and not file.keep() and job not in self._fetching:
                if sum(process == job[0] for process, _ in list(self._fetching)) >= _PREFETCHES:
                    continue
                self._fetching.add(job)
                threading.Thread(target=self._prefetch, args=(file, job), daemon=True).start()

    def _prefetch(self, file: cache.File, job: tuple[int, int]) -> None:
        with suppress(InputError, RunError):  # the read will meet it again, and report it
            file.open().close()
        self._fetching.discard(job)

    def shards_at_once(self) -> int | None:
        fits = sum(self._cached) <= cache.limit()
        return None if fits else cache.limit() // max(self._cached)

    def fingerprint(self) -> str:
        content = [self.classes, [shard.digest for shard in self.shards]]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()

    def keys(self) -> list[str]:
        return [key for shard in self.shards for key in shard.keys()]

    def key(self, sample: int) -> str:
        (number,), (inside,) = self._locate([sample])
        return self.shards[number].keys()[inside]

    def labels(self) -> NDArray[np.int64]:
        return np.concatenate([self.labels_in(number) for number in range(len(self.shards))])

    def labels_in(self, shard: int) -> NDArray[np.int64]:
        stored = self.shards[shard].rows()["label"].tolist()
        return np.array([self._label(shard, each) for each in stored], dtype=np.int64)

    def _label(self, shard: int, stored: int) -> int:
        return stored if stored == UNLABELLED else self._number[self._names[shard][stored]]

    def _locate(self, samples: Sequence[int]) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
        numbers = np.searchsorted(self._first, samples, side="right") - 1
        return numbers, np.asarray(samples, dtype=np.int64) - self._first[numbers]

    def _read_from(self, number: int, inside: NDArray[np.int64]) -> list[tuple[bytes, int]]:
        shard, found = self.shards[number], []
        if number not in self._tables:
            self._tables[number] = shard.rows()
        try:
            with shard.file.open() as tar:
                for offset, size, crc32, label in self._tables[number][inside].tolist():
                    data = os.pread(tar.fileno(), size, offset)
                    if zlib.crc32(data) != crc32:
                        shard.file.forget()
                        raise InputError(f"{shard.name} has changed since it was indexed. {_CURE}")
                    found.append((data, self._label(number, label)))
        except OSError as error:
            raise InputError(f"Cannot read {shard.name}: {error.strerror}. {_CURE}") from None
        return found


def _check_size(shard: Shard) -> None:
    for path in (each for each in (shard.tar, shard.table) if not remote.is_url(each)):
        require(Path(path).is_file(), f"{path} is missing. {_CURE}")
    url = remote.is_url(shard.tar)
    size = remote.describe(shard.tar)[0] if url else Path(shard.tar).stat().st_size
    require(
        size == shard.size,
        f"{shard.name} has {size:,} bytes, but had {shard.size:,} when indexed. {_CURE}",
    )


def _weight(table: NDArray[np.void]) -> int:
    """Capped, so that the lanes' tables stay in memory however large they are."""
    return min(table.nbytes, _TABLE_BYTES // 256)
