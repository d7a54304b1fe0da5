"""Random access to the samples of indexed tars."""

import hashlib
import json
import os
import zlib
from collections.abc import Sequence

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from sslvit.data.index import Shard
from sslvit.data.source import UNLABELLED, Source
from sslvit.errors import InputError, require

_CURE = "Restore it, or pack the images again."
_TABLE_BYTES = 64 << 20  # per process: 2.8 million samples, or 560 shards from `pack`


class Shards(Source):
    def __init__(
        self,
        name: str,
        shards: Sequence[Shard],
        classes: list[str],
        names: Sequence[dict[int, str]] | None = None,
    ) -> None:
        """`names` gives each shard's label numbers their class, unless they index `classes`."""
        self.name, self.shards, self.classes = name, list(shards), classes
        self._names = names or [dict(enumerate(classes))] * len(shards)
        self._number = {text: number for number, text in enumerate(classes)}
        self._tables: LRUCache[int, NDArray[np.void]] = LRUCache(_TABLE_BYTES, _weight)
        self.shard_sizes = [shard.samples for shard in shards]
        self._first = np.cumsum([0, *self.shard_sizes])
        for shard in shards:
            for path in (shard.path, shard.table):
                require(path.is_file(), f"{path} is missing. {_CURE}")
            size = shard.path.stat().st_size
            require(
                size == shard.size,
                f"{shard.path} has {size:,} bytes, but had {shard.size:,} when indexed. {_CURE}",
            )

    def read(self, samples: Sequence[int]) -> list[tuple[bytes, int]]:
        numbers, inside = self._locate(samples)
        found: dict[int, tuple[bytes, int]] = {}
        for number in np.unique(numbers):
            slots = np.flatnonzero(numbers == number)
            read = self._read_from(int(number), inside[slots])
            found.update(zip(slots.tolist(), read, strict=True))
        return [found[slot] for slot in range(len(samples))]

    def fingerprint(self) -> str:
        content = [self.classes, [shard.digest for shard in self.shards]]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()

    def keys(self) -> list[str]:
        return [key for shard in self.shards for key in shard.keys()]

    def key(self, sample: int) -> str:
        (number,), (inside,) = self._locate([sample])
        return self.shards[number].keys()[inside]

    def labels(self) -> NDArray[np.int64]:
        labels = (
            self._label(number, stored)
            for number, shard in enumerate(self.shards)
            for stored in shard.rows()["label"].tolist()
        )
        return np.fromiter(labels, dtype=np.int64)

    def _label(self, shard: int, stored: int) -> int:
        return stored if stored == UNLABELLED else self._number[self._names[shard][stored]]

    def _locate(self, samples: Sequence[int]) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
        numbers = np.searchsorted(self._first, samples, side="right") - 1
        return numbers, np.asarray(samples) - self._first[numbers]

    def _read_from(self, number: int, inside: NDArray[np.int64]) -> list[tuple[bytes, int]]:
        shard, found = self.shards[number], []
        if number not in self._tables:
            self._tables[number] = shard.rows()
        try:
            with shard.path.open("rb", buffering=0) as tar:
                for offset, size, crc32, label in self._tables[number][inside].tolist():
                    data = os.pread(tar.fileno(), size, offset)
                    if zlib.crc32(data) != crc32:
                        raise InputError(f"{shard.path} has changed since it was indexed. {_CURE}")
                    found.append((data, self._label(number, label)))
        except OSError as error:
            raise InputError(f"Cannot read {shard.path}: {error.strerror}. {_CURE}") from None
        return found


def _weight(table: NDArray[np.void]) -> int:
    """Capped, so that the lanes' tables stay in memory however large they are."""
    return min(table.nbytes, _TABLE_BYTES // 256)
