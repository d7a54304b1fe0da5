"""Some of a source's samples, as a source."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from sslvit.data.images.raster import ValueRange
from sslvit.data.images.survey import Survey
from sslvit.data.sources.record_cache import Keys
from sslvit.data.sources.source import Samples, Source


class Subset(Source):
    def __init__(self, whole: Source, samples: NDArray[np.int64]) -> None:
        """`samples` are ascending, so each shard's stay together."""
        self.whole = whole
        self.samples = samples
        self.name = whole.name
        self.classes = whole.classes
        self.value_range = whole.value_range
        self.is_fetched = whole.is_fetched
        self.bands, self.eight_bit = whole.bands, whole.eight_bit
        self.has_masks = whole.has_masks
        ends = np.searchsorted(samples, np.cumsum(whole.shard_sizes))
        self.shard_sizes = np.diff(ends, prepend=0).tolist()

    def iterate(self, samples: Sequence[int]) -> Iterator[tuple[bytes, int]]:
        return self.whole.iterate(self.samples[list(samples)].tolist())

    def masks(self, samples: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
        return self.whole.masks(self.samples[list(samples)].tolist())

    def groups(self) -> list[str] | None:
        groups = self.whole.groups()
        return groups and [groups[sample] for sample in self.samples]

    def expect(self, samples: Sequence[int]) -> None:
        self.whole.expect(self.samples[list(samples)].tolist())

    def shards_at_once(self) -> int | None:
        return self.whole.shards_at_once()

    def fingerprint(self) -> str:
        chosen = self.samples.astype("<i8").tobytes()
        return hashlib.sha256(self.whole.fingerprint().encode() + chosen).hexdigest()

    def sample_ids(self, samples: Samples | None = None) -> Keys:
        return self.whole.sample_ids(self.samples[self.numbers(samples)])

    def digest(self, samples: Samples | None = None) -> str:
        return self.whole.digest(self.samples[self.numbers(samples)])

    def survey(self, value_range: ValueRange | None = None) -> Survey:
        return self.whole.survey(value_range)

    def checksum(self) -> str:
        return self.whole.checksum()

    def keys(self) -> list[str]:
        keys = self.whole.keys()
        return [keys[sample] for sample in self.samples]

    def key(self, sample: int) -> str:
        return self.whole.key(int(self.samples[sample]))

    def labels(self) -> NDArray[np.int64]:
        return self.whole.labels()[self.samples]
