"""What every kind of DATA offers: numbered samples with random access."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sslvit.data.images.raster import ValueRange
from sslvit.data.images.survey import MOST_IMAGES, Survey, survey
from sslvit.data.sources.hashes import content_id
from sslvit.data.sources.record_cache import KEY, Keys

UNLABELLED = -1
IGNORED = 255  # in a mask: a pixel of no class
_GOLDEN = 0.6180339887498949

Samples = Sequence[int] | NDArray[np.int64]


class Source(ABC):
    name: str  # as the user gave it
    classes: list[str]  # a label is an index into this; empty without labels
    shard_sizes: list[int]
    value_range: ValueRange | None = None  # if the data says
    bands: tuple[int, ...] | None = None  # to use, if the data says
    eight_bit = False  # packed at version 1 of the index, whose images were all seen in 8 bits
    has_masks = False  # then a sample's label is the commonest class in its mask
    is_fetched = False  # through the cache
    _surveys: dict[ValueRange | None, Survey] | None = None

    def __len__(self) -> int:
        return sum(self.shard_sizes)

    def facts(self) -> dict[str, Any]:
        """How its samples are to be read, which a copy or an index of them must keep."""
        keys = "value_range", "bands", "eight_bit", "has_masks"
        return {key: getattr(self, key) for key in keys}

    @abstractmethod
    def iterate(self, samples: Sequence[int]) -> Iterator[tuple[bytes, int]]:
        """Each sample's encoded image and label. One is in memory at a time."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Return the digest that earlier releases stored in runs and jobs. Use `identity`.

        Its value must never change. Of a folder, it covers only the names and sizes.
        """

    @abstractmethod
    def keys(self) -> list[str]:
        """Every sample's relative file name or key."""

    @abstractmethod
    def labels(self) -> NDArray[np.int64]:
        """Every sample's label, or UNLABELLED."""

    def groups(self) -> list[str] | None:
        """Every sample's patient, slide or scene, if the data says. Empty for one that has none."""
        return None

    def masks(self, samples: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
        """Of labelled samples: [H, W] that covers the whole image, of `classes` or IGNORED."""
        raise NotImplementedError

    def checksum(self) -> str:
        """Return what earlier releases stored of the content that `fingerprint` leaves out.

        Its value must never change.
        """
        return ""

    def sample_ids(self, samples: Samples | None = None) -> Keys:
        """Return a hash of each image's bytes: [N] of dtype S16, by default for all samples.

        It is the same wherever the image lies, under any name, in a folder or in a tar.
        """
        images = self.iterate(self.numbers(samples).tolist())
        return np.array([content_id(data) for data, _ in images], KEY)

    def identity(self) -> str:
        """Return a digest of the images, keys, labels, groups and masks, in their order.

        Moving the data keeps it. Packing does not, because a pack is read in another order.
        """
        sizes = [size for size in self.shard_sizes if size]
        return digest_of([self.classes, self.facts(), sizes, self.digest()])

    def digest(self, samples: Samples | None = None) -> str:
        """Return the part of `identity` that stands for those samples, by default for all."""
        chosen, keys, groups = self.numbers(samples), self.keys(), self.groups()
        labels = self.labels()[chosen]
        masks = self.masks(chosen[labels != UNLABELLED].tolist()) if self.has_masks else ()
        return digest_of(
            [
                hashlib.sha256(self.sample_ids(chosen).tobytes()).hexdigest(),
                [keys[sample] for sample in chosen],
                labels.tolist(),
                groups and [groups[sample] for sample in chosen],
                [(mask.shape, content_id(mask.tobytes()).hex()) for mask in masks],
            ]
        )

    def numbers(self, samples: Samples | None) -> NDArray[np.int64]:
        """Return those samples as an array, or all of them for None."""
        return np.arange(len(self)) if samples is None else np.asarray(samples, np.int64)

    def survey(self, value_range: ValueRange | None = None) -> Survey:
        """`value_range` replaces the one that it would measure."""
        self._surveys = self._surveys or {}
        if value_range not in self._surveys:
            files = (self.read([sample])[0][0] for sample in self.spread(MOST_IMAGES))
            self._surveys[value_range] = survey(files, value_range)
        return self._surveys[value_range]

    def spread(self, most: int) -> list[int]:
        """Samples of which any first few lie all over the dataset, or over one fetched shard."""
        count = next(filter(None, self.shard_sizes)) if self.is_fetched else len(self)
        places = (np.arange(min(4 * count, 2 * most)) * _GOLDEN % 1 * count).astype(int)
        return list(dict.fromkeys(places.tolist()))[:most]

    def unique_keys(self) -> list[str]:
        """`keys`, with what tells any that repeat apart."""
        return self.keys()

    def read(self, samples: Sequence[int]) -> list[tuple[bytes, int]]:
        return list(self.iterate(samples))

    def at_hand(self) -> "Source":
        """The part that can be looked at before training: all of it, unless it is a stream."""
        return self

    def stand_in(self, sample: int) -> int:
        """The sample to take in place of an unreadable one."""
        return (sample + 1) % len(self)

    def key(self, sample: int) -> str:
        return self.keys()[sample]

    def expect(self, samples: Sequence[int]) -> None:  # noqa: B027 (most sources need no notice)
        """Starts fetching what these samples need."""

    def shards_at_once(self) -> int | None:
        """How many shards the cache holds, if that is not all of them."""
        return None


def digest_of(content: object) -> str:
    """Return the SHA-256 of its JSON."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
