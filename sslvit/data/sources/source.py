"""The interface of every dataset: numbered images with random access, and stored labels."""

import hashlib
import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from sslvit.data.images.raster import ValueRange
from sslvit.data.images.survey import MAX_SURVEY_IMAGES, Survey, survey
from sslvit.data.sources.hashes import content_id
from sslvit.data.sources.record_cache import KEY, Keys
from sslvit.data.targets import UNLABELLED, Mask, Targets
from sslvit.runtime import seeds
from sslvit.runtime.storage import Json

_GOLDEN = 0.6180339887498949  # 1 over the golden ratio
_FEWEST_SHARDS = 8

Samples = Sequence[int] | NDArray[np.int64]


class Source(ABC):
    name: str  # as the user gave it
    classes: list[str]  # what the stored labels number; empty without labels
    shard_sizes: list[int]
    value_range: ValueRange | None = None  # if the dataset states one
    bands: tuple[int, ...] | None = None  # those to use, if the dataset states them
    eight_bit = False  # packed at version 1 of the index, whose images were all seen in 8 bits
    has_masks = False  # then a sample's label is the commonest class in its mask
    has_numbers = False  # then it has measurements in place of classes
    splits: Sequence[str] = ()  # subfolders such as train and test, which are no classes
    listing: int | None = None  # of a plain folder, the version of the rules that listed it
    is_fetched = False  # whether it is read through the cache
    _surveys: dict[ValueRange | None, Survey] | None = None

    def __len__(self) -> int:
        return sum(self.shard_sizes)

    def reading_options(self) -> Json:
        """Return the reading options that a copy or an index of the samples must keep."""
        keys = "value_range", "bands", "eight_bit", "has_masks"
        return {key: getattr(self, key) for key in (*keys, *["has_numbers"] * self.has_numbers)}

    @abstractmethod
    def iterate(self, samples: Sequence[int]) -> Iterator[bytes]:
        """Yield those samples' encoded images. One is in memory at a time."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Return the digest that earlier releases stored in runs and jobs. Use `identity`.

        Its value must never change. Of a folder, it covers only the names and sizes.
        """

    @abstractmethod
    def keys(self) -> list[str]:
        """Return every sample's relative file name or key."""

    @abstractmethod
    def labels(self, samples: Samples | None = None) -> NDArray[np.int64]:
        """Return stored labels [N], of all by default: numbers into `classes`, or UNLABELLED."""

    def targets(self) -> Targets:
        """Return what the stored labels mean. Training and scoring read labels only in this way."""
        masks = self.masks if self.has_masks else None
        return Targets.from_labels(self.name, self.classes, self.labels(), masks)

    def groups(self) -> list[str] | None:
        """Return every sample's patient, slide or scene ("" for none), or None without groups."""
        return None

    def masks(self, samples: Sequence[int]) -> Iterator[Mask]:
        """Yield the stored masks of labelled samples."""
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
        return np.array([content_id(data) for data in images], KEY)

    def identity(self) -> str:
        """Return a digest of the images, keys, labels, groups and masks, in their order.

        Moving the data keeps it. Packing does not, because a pack is read in another order.
        """
        sizes = [size for size in self.shard_sizes if size]
        return digest_of([self.classes, self.reading_options(), sizes, self.digest()])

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
        """Measure the bands, shapes and scale of some images. `value_range` fixes the range."""
        self._surveys = self._surveys or {}
        if value_range not in self._surveys:
            files = map(self.read, self.spread(MAX_SURVEY_IMAGES))
            self._surveys[value_range] = survey(files, value_range)
        return self._surveys[value_range]

    def spread(self, most: int) -> list[int]:
        """Return up to `most` samples. Any first few span the dataset, or one fetched shard."""
        count = next(filter(None, self.shard_sizes)) if self.is_fetched else len(self)
        places = (np.arange(min(4 * count, 2 * most)) * _GOLDEN % 1 * count).astype(int)
        return list(dict.fromkeys(places.tolist()))[:most]

    def pick(self, most: int) -> NDArray[np.int64]:
        """Return up to `most` ascending samples, from all over or from a few remote shards."""
        if most >= len(self):
            return np.arange(len(self))
        if not self.is_fetched:
            return np.sort(self.spread(most))
        # A choice from all over would fetch every shard, and the first ones may hold one class.
        sizes = np.array(self.shard_sizes)
        salt = "distill"  # Stored jobs resume on the shards that it chose.
        shards = np.argsort([seeds.derive(salt, shard) >> 1 for shard in range(len(sizes))])
        enough = max(_FEWEST_SHARDS, np.searchsorted(sizes[shards].cumsum(), most) + 1)
        pool = np.flatnonzero(np.isin(np.arange(len(sizes)), shards[:enough]).repeat(sizes))
        return pool[np.arange(most) * len(pool) // most]

    def unique_keys(self) -> list[str]:
        """Return `keys`, with those that repeat made distinct."""
        return self.keys()

    def read(self, sample: int) -> bytes:
        (data,) = self.iterate([sample])
        return data

    def preview(self) -> "Source":
        """Return the part that can be read before training: all of it, unless it is a stream."""
        return self

    def replacement_for(self, sample: int) -> int:
        """Return the sample to take in place of an unreadable one."""
        return (sample + 1) % len(self)

    def key(self, sample: int) -> str:
        return self.keys()[sample]

    def path(self, sample: int) -> str | None:
        """Return the sample's own file, if it has one."""
        return None

    def prefetch(self, samples: Sequence[int]) -> None:  # noqa: B027 (most sources need no notice)
        """Start fetching the shards of these samples in the background."""

    def shards_at_once(self) -> int | None:
        """Return how many shards the cache holds, or None if it holds them all."""
        return None


class Subset(Source):
    """Some of a source's `samples`. They must be ascending, so that each shard's stay together."""

    def __init__(self, whole: Source, samples: NDArray[np.int64]) -> None:
        self.whole = whole
        self.samples = samples
        self.name = whole.name
        self.classes = whole.classes
        self.value_range = whole.value_range
        self.is_fetched, self.listing = whole.is_fetched, whole.listing
        self.bands, self.eight_bit = whole.bands, whole.eight_bit
        self.has_masks, self.has_numbers = whole.has_masks, whole.has_numbers
        ends = np.searchsorted(samples, np.cumsum(whole.shard_sizes))
        self.shard_sizes = np.diff(ends, prepend=0).tolist()

    def iterate(self, samples: Sequence[int]) -> Iterator[bytes]:
        return self.whole.iterate(self.samples[list(samples)].tolist())

    def masks(self, samples: Sequence[int]) -> Iterator[Mask]:
        return self.whole.masks(self.samples[list(samples)].tolist())

    def groups(self) -> list[str] | None:
        groups = self.whole.groups()
        return groups and [groups[sample] for sample in self.samples]

    def prefetch(self, samples: Sequence[int]) -> None:
        self.whole.prefetch(self.samples[list(samples)].tolist())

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

    def unique_keys(self) -> list[str]:
        keys = self.whole.unique_keys()
        return [keys[sample] for sample in self.samples]

    def key(self, sample: int) -> str:
        return self.whole.key(int(self.samples[sample]))

    def path(self, sample: int) -> str | None:
        return self.whole.path(int(self.samples[sample]))

    def labels(self, samples: Samples | None = None) -> NDArray[np.int64]:
        return self.whole.labels(self.samples if samples is None else self.samples[list(samples)])

    def targets(self) -> Targets:
        return self.whole.targets().subset(self.samples)


class Relabelled(Subset):
    """All of a source's images, with other targets, and with other `groups` if those are given."""

    def __init__(self, whole: Source, targets: Targets, groups: list[str] | None = None) -> None:
        super().__init__(whole, np.arange(len(whole)))
        self._targets, self._groups = targets, groups
        self.classes, self._labels = targets.to_labels()
        self.has_masks, self.has_numbers = targets.kind == "masks", targets.kind == "numbers"

    def targets(self) -> Targets:
        return self._targets

    def labels(self, samples: Samples | None = None) -> NDArray[np.int64]:
        return self._labels[self.numbers(samples)]

    def masks(self, samples: Sequence[int]) -> Iterator[Mask]:
        assert self._targets.read_masks
        return self._targets.read_masks(samples)

    def groups(self) -> list[str] | None:
        return self._groups or self.whole.groups()

    def digest(self, samples: Samples | None = None) -> str:
        chosen = self.numbers(samples)
        groups = self._groups and [self._groups[sample] for sample in chosen]
        return digest_of(
            [self.whole.digest(samples), self._targets.subset(chosen).digest(), groups]
        )

    def spread(self, most: int) -> list[int]:
        return self.whole.spread(most)

    def fingerprint(self) -> str:
        return self.whole.fingerprint()


class Joined(Source):
    """The images of `first`, then those of `second`, as one shard that is read as `first` is."""

    def __init__(self, first: Source, second: Source) -> None:
        self.first, self.second = first, second
        self.name, self.classes, self.shard_sizes = second.name, [], [len(first) + len(second)]
        self.value_range, self.bands = first.value_range, first.bands
        self.eight_bit = first.eight_bit

    def iterate(self, samples: Sequence[int]) -> Iterator[bytes]:
        border = len(self.first)
        for is_first, run in itertools.groupby(samples, key=lambda sample: sample < border):
            source, offset = (self.first, 0) if is_first else (self.second, border)
            yield from source.iterate([sample - offset for sample in run])

    def keys(self) -> list[str]:
        return self.first.keys() + self.second.keys()

    def labels(self, samples: Samples | None = None) -> NDArray[np.int64]:
        return np.full(len(self.numbers(samples)), UNLABELLED)

    def fingerprint(self) -> str:
        return digest_of([self.first.fingerprint(), self.second.fingerprint()])

    def survey(self, value_range: ValueRange | None = None) -> Survey:
        return self.first.survey(value_range)


def digest_of(content: object) -> str:
    """Return the SHA-256 of `content` as JSON."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
