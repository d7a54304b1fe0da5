"""What is known about a dataset's images, apart from the images themselves. N images."""

import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

UNLABELLED = -1
IGNORED = 255  # in a mask: a pixel of no class

Mask = NDArray[np.uint8]  # [H, W] over the whole image, of class numbers or IGNORED
MaskReader = Callable[[Sequence[int]], Iterator[Mask]]


@dataclass(frozen=True)
class Targets:
    """The labels of a dataset, in the order of its samples.

    By `kind`, the `values` are:
        classes: [N] numbers into `names`; or for pseudo-labels, [N, names] probabilities.
        tags: [N, names], true where an image has the tag.
        numbers: [N, names] measurements, with NaN where one is missing.
        masks: [N], the commonest class in each. `read_masks` gives the pixels.
    """

    origin: str  # the dataset or table, for messages
    kind: Literal["classes", "tags", "numbers", "masks"]
    names: list[str]
    values: np.ndarray
    known: NDArray[np.bool_]  # [N], false for an unlabelled image
    read_masks: MaskReader | None = None
    by_chance: NDArray[np.bool_] | None = None  # [N], where only some are a random sample

    @classmethod
    def from_labels(
        cls, origin: str, classes: list[str], labels: np.ndarray, masks: MaskReader | None = None
    ) -> Self:
        """Decode labels [N] as datasets store them: numbers into `classes`, or UNLABELLED."""
        known, sets = labels != UNLABELLED, list(map(decode_tags, classes))
        if masks or not sets or None in sets:
            return cls(origin, "masks" if masks else "classes", classes, labels, known, masks)
        columns = {tag: i for i, tag in enumerate(tags_in(classes))}
        table = np.zeros((len(sets) + 1, len(columns)), bool)  # the last row is UNLABELLED's
        for row, tags in zip(table, sets, strict=False):
            row[[columns[tag] for tag in tags or ()]] = True
        return cls(origin, "tags", list(columns), table[labels], known)

    @classmethod
    def from_numbers(cls, origin: str, stored: Sequence[str]) -> Self:
        """Decode each image's `encode_numbers`, which is empty for an unlabelled one."""
        rows: list[dict[str, float | None]] = [json.loads(text) if text else {} for text in stored]
        names = list(dict.fromkeys(name for row in rows for name in row))
        values = np.array([[row.get(name) for name in names] for row in rows], float)
        return cls(origin, "numbers", names, values, ~np.isnan(values).all(axis=1))

    def to_labels(self) -> tuple[list[str], np.ndarray]:
        """Undo `from_labels`. Numbers and probabilities have no such form, and give no classes."""
        if self.kind == "tags":
            sets, labels = np.unique(self.values, axis=0, return_inverse=True)
            classes = [encode_tags(itertools.compress(self.names, row)) for row in sets]
            return classes, np.where(self.known, labels.ravel(), UNLABELLED)
        return (
            (self.names, self.values)
            if self.values.ndim == 1
            else ([], np.full(len(self), UNLABELLED))
        )

    def __len__(self) -> int:
        return len(self.known)

    def subset(self, samples: NDArray[np.int64]) -> Self:
        masks = self.read_masks and partial(_masks_of_subset, self.read_masks, samples)
        values, known = self.values[samples], self.known[samples]
        by_chance = None if self.by_chance is None else self.by_chance[samples]
        return replace(self, values=values, known=known, read_masks=masks, by_chance=by_chance)

    def reindex(self, names: list[str]) -> Self:
        """Number the labels by other `names`. A column that those lack is dropped."""
        if names == self.names:
            return self
        place = {name: i for i, name in enumerate(names)}
        new = np.array([place.get(name, UNLABELLED) for name in self.names])
        if self.values.ndim == 1:
            values = np.where(self.known, new[self.values], UNLABELLED)
        else:
            absent = np.nan if self.kind == "numbers" else 0
            values = np.full((len(self), len(names)), absent, self.values.dtype)
            values[:, new[new != UNLABELLED]] = self.values[:, new != UNLABELLED]
        masks = self.read_masks and partial(_reindexed_masks, self.read_masks, new)
        return replace(self, names=names, values=values, read_masks=masks)

    def counts(self) -> np.ndarray:
        """Return how many images have each class or tag."""
        values = self.values[self.known]
        return np.bincount(values, minlength=len(self.names)) if values.ndim == 1 else values.sum(0)

    def digest(self) -> str:
        digest = hashlib.sha256(json.dumps([self.kind, self.names]).encode())
        masks = self.read_masks(np.flatnonzero(self.known).tolist()) if self.read_masks else ()
        for arrays in ((self.known, self.values[self.known]), masks):
            for array in arrays:
                digest.update(repr(array.shape).encode() + array.tobytes())
        return digest.hexdigest()


def _masks_of_subset(
    read: MaskReader, subset: np.ndarray, samples: Sequence[int]
) -> Iterator[Mask]:
    return read(subset[list(samples)].tolist())


def _reindexed_masks(read: MaskReader, new: np.ndarray, samples: Sequence[int]) -> Iterator[Mask]:
    table = np.full(IGNORED + 1, IGNORED, np.uint8)
    table[: len(new)] = new  # in which UNLABELLED wraps around to IGNORED
    return (table[mask] for mask in read(samples))


def sort_classes(names: Iterable[str]) -> list[str]:
    """Return class names in order, by their value if all are whole numbers."""
    ordered = sorted(names)
    return sorted(ordered, key=int) if all(name.isdecimal() for name in ordered) else ordered


def encode_numbers(names: Sequence[str], values: Iterable[float]) -> str:
    """Return the text in which shards store an image's measurements, such as `{"age": 3.5}`."""
    pairs = zip(names, values, strict=True)
    return json.dumps({name: None if math.isnan(value) else value for name, value in pairs})


def encode_tags(tags: Iterable[str]) -> str:
    """Return the class name under which shards store a set of tags, such as `["red", "round"]`."""
    return json.dumps(sorted(set(tags)), ensure_ascii=False)


def decode_tags(name: str) -> list[str] | None:
    """Return the tags that a stored class name stands for, or None if it is a plain class."""
    with suppress(ValueError):
        if name.startswith(('["', "[]")) and all(type(tag) is str for tag in json.loads(name)):
            return json.loads(name)
    return None


def tags_in(classes: Iterable[str]) -> list[str]:
    """Return all the tags that stored class names stand for, in order."""
    return sorted({tag for name in classes for tag in decode_tags(name) or ()})


def commonest_class(histogram: Sequence[int]) -> int:
    """Return a mask's label, from the counts of its values."""
    counts = histogram[:IGNORED]
    return int(np.argmax(counts)) if any(counts) else UNLABELLED
