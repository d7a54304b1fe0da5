"""What every kind of DATA offers: numbered samples with random access."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sslvit.data import images
from sslvit.errors import InputError

UNLABELLED = -1


class Source(ABC):
    name: str  # as the user gave it
    classes: list[str]  # a label is an index into this; empty without labels
    shard_sizes: list[int]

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

    def decode(self, sample: int, data: bytes) -> Image.Image:
        try:
            return images.decode(data)
        except images.UnreadableImage as error:
            raise InputError(
                f"Cannot read the image {self.key(sample)} in {self.name}: {error}. "
                "`sslvit pack` leaves such files out. A run on the mended data needs a new "
                "output_dir."
            ) from None
