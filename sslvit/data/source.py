"""What every kind of DATA offers: numbered samples with random access."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sslvit.data.images import ValueRange

UNLABELLED = -1


class Source(ABC):
    name: str  # as the user gave it
    classes: list[str]  # a label is an index into this; empty without labels
    shard_sizes: list[int]
    value_range: ValueRange | None = None  # if the data says
    is_fetched = False  # through the cache

    def __len__(self) -> int:
        return sum(self.shard_sizes)

    @abstractmethod
    def read(self, samples: Sequence[int]) -> list[tuple[bytes, int]]:
        """Each sample's encoded image and label."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes when the samples do, but not when they move to another place."""

    @abstractmethod
    def keys(self) -> list[str]:
        """Every sample's relative file name or key."""

    @abstractmethod
    def labels(self) -> NDArray[np.int64]:
        """Every sample's label, or UNLABELLED."""

    def key(self, sample: int) -> str:
        return self.keys()[sample]

    def expect(self, samples: Sequence[int]) -> None:  # noqa: B027 (most sources need no notice)
        """Starts fetching what these samples need."""

    def shards_at_once(self) -> int | None:
        """How many shards the cache holds, if that is not all of them."""
        return None
