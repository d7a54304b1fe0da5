"""Random access to the samples of indexed tars."""

import functools
import hashlib
import json
import os
import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sslvit.data.index import Shard
from sslvit.data.source import UNLABELLED, Source
from sslvit.errors import InputError, require

_CURE = "Restore it, or pack the images again."
_rows = functools.lru_cache(maxsize=256)(Shard.rows)  # twice the default number of lanes


class Shards(Source):
    def __init__(self, name: str, shards: Sequence[Shard], classes: dict[int, str]) -> None:
        """`classes` names each label number that the shards store."""
        self.name, self.shards = name, list(shards)
        self.classes = list(classes.values())
        self.shard_sizes = [shard.samples for shard in shards]
        self._label = {stored: i for i, stored in enumerate(classes)} | {UNLABELLED: UNLABELLED}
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
            read = self._read_from(self.shards[number], inside[slots])
            found.update(zip(slots.tolist(), read, strict=True))
        return [found[slot] for slot in range(len(samples))]

    def fingerprint(self) -> str:
        content = [self.classes, [shard.digest for shard in self.shards]]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()

    def keys(self) -> list[str]:
        return [key for shard in self.shards for key in shard.keys()]  # noqa: SIM118

    def key(self, sample: int) -> str:
        (number,), (inside,) = self._locate([sample])
        return self.shards[number].keys()[inside]

    def labels(self) -> NDArray[np.int64]:
        stored = (label for shard in self.shards for label in shard.rows()["label"].tolist())
        return np.fromiter(map(self._label.__getitem__, stored), dtype=np.int64)

    def _locate(self, samples: Sequence[int]) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
        numbers = np.searchsorted(self._first, samples, side="right") - 1
        return numbers, np.asarray(samples) - self._first[numbers]

    def _read_from(self, shard: Shard, inside: NDArray[np.int64]) -> list[tuple[bytes, int]]:
        found = []
        try:
            with shard.path.open("rb", buffering=0) as tar:
                for offset, size, crc32, label in _rows(shard)[inside].tolist():
                    data = os.pread(tar.fileno(), size, offset)
                    if zlib.crc32(data) != crc32:
                        raise InputError(f"{shard.path} has changed since it was indexed. {_CURE}")
                    found.append((data, self._label[label]))
        except OSError as error:
            raise InputError(f"Cannot read {shard.path}: {error.strerror}. {_CURE}") from None
        return found
