"""A plain folder of images, labelled by its first level of subfolders."""

import hashlib
import heapq
import os
import time
import unicodedata
from collections.abc import Container, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sslvit.data.images.files import extension, is_clutter, is_image_file, is_image_name, read_file
from sslvit.data.sources import parallel
from sslvit.data.sources.hashes import HASHES, Hashes, content_id, hashes_of, remembered, were_read
from sslvit.data.sources.record_cache import KEY, Keys
from sslvit.data.sources.source import UNLABELLED, Samples, Source, digest_of
from sslvit.errors import InputError
from sslvit.runtime import seeds

# Seconds between two change times that a disk tells apart, with and without fractions.
_FINE_TICK, _COARSE_TICK = 0.02, 2.0


class Folder(Source):
    def __init__(self, root: Path, extensions: Container[str] | None = None) -> None:
        """With `extensions`, only files that have one of those count as images."""
        self.name = str(root)
        self.root = root
        self.files: list[str] = []
        self.other_files: list[str] = []
        for name in sorted(name for name, _ in walk(root)):
            listed = extensions is None or (is_image_name(name) and extension(name) in extensions)
            is_image = listed and is_image_file(f"{root}/{name}")
            (self.files if is_image else self.other_files).append(name)
        self.shard_sizes = [len(self.files)]  # one shard: the order is a full shuffle

        self.classes, self._labels = number_classes([class_of(file) for file in self.files])

    def iterate(self, samples: Sequence[int]) -> Iterator[tuple[bytes, int]]:
        return ((self._bytes(sample), int(self._labels[sample])) for sample in samples)

    def _bytes(self, sample: int) -> bytes:
        try:
            return read_file(f"{self.root}/{self.files[sample]}")
        except OSError:  # a dead link, say: as unreadable as an empty file
            return b""

    def fingerprint(self) -> str:
        sizes = (state.st_size if state else 0 for state in map(self._state, range(len(self))))
        return digest_of(list(zip(self.files, sizes, strict=True)))

    def checksum(self) -> str:
        return hashlib.sha256(self._hashes(self.numbers(None))["crc32"].tobytes()).hexdigest()

    def sample_ids(self, samples: Samples | None = None) -> Keys:
        return self._hashes(self.numbers(samples))["id"].copy()

    def _hashes(self, samples: NDArray[np.int64]) -> Hashes:
        """Return those files' hashes. Only the files that are new or have changed are read."""
        versions, hashes = self._hashed
        now = self._versions(samples)
        stale = (versions[samples] != now) | ~were_read(hashes[samples])
        if len(changed := samples[stale]):

            def compute(rows: NDArray[np.int64]) -> list[tuple[bytes, int]]:
                return parallel.in_threads(lambda i: hashes_of(self._bytes(i)), changed[rows])

            hashes[changed] = remembered(str(self.root.resolve()), now[stale], compute)
            versions[changed] = now[stale]
        return hashes[samples]

    @cached_property
    def _hashed(self) -> tuple[Keys, Hashes]:
        """Hold each file's version and hashes as last seen, since there may be no cache."""
        return np.zeros(len(self), KEY), np.zeros(len(self), HASHES)

    def _versions(self, samples: NDArray[np.int64]) -> Keys:
        """Return for each file a key that changes when it is written, whatever its mtime says."""
        versions, newest = np.zeros(len(samples), KEY), 0
        for row, sample in enumerate(samples.tolist()):
            state = self._state(sample)
            facts = state and (state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns)
            versions[row] = content_id(os.fsencode(f"{self.files[sample]} {facts}"))
            newest = max(newest, state.st_ctime_ns if state else 0)
        # A second write within one tick keeps the version, so nothing is read before it has passed.
        tick = _FINE_TICK if newest % 10**9 else _COARSE_TICK
        if abs(time.time() - newest / 1e9) < tick:
            time.sleep(tick)
        return versions

    def _state(self, sample: int) -> os.stat_result | None:
        try:
            return os.stat(f"{self.root}/{self.files[sample]}")  # noqa: PTH116 (a Path is slower)
        except OSError:
            return None

    def spread(self, most: int) -> list[int]:
        """Those that come first in its pack, so that both get the same scale."""
        return heapq.nsmallest(most, range(len(self)), key=lambda i: pack_order(self.files[i]))

    def keys(self) -> list[str]:
        return self.files

    def labels(self) -> NDArray[np.int64]:
        return self._labels


def number_classes(names: Sequence[str | None]) -> tuple[list[str], NDArray[np.int64]]:
    """The classes in order, and each sample's label. A sample without a name gets none."""
    classes = sorted({name for name in names if name})
    number: dict[str | None, int] = {name: i for i, name in enumerate(classes)}
    return classes, np.array([number.get(name, UNLABELLED) for name in names], dtype=np.int64)


def pack_order(file: str) -> int:
    return seeds.derive("pack", file) >> 1  # SQLite's integers are signed


def class_of(file: str) -> str | None:
    subfolder, nested, _ = file.partition("/")
    # macOS and Linux spell accented names differently, and classes are matched by name.
    return unicodedata.normalize("NFC", subfolder) if nested else None


def walk(
    folder: Path, prefix: str = "", above: frozenset[Path] = frozenset()
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    real = folder.resolve()
    if real in above:  # a link that leads back up
        return
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if is_clutter(entry.name):
                    continue
                if entry.is_dir():
                    yield from walk(Path(entry.path), f"{prefix}{entry.name}/", above | {real})
                else:
                    yield prefix + entry.name, entry
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Check its rights.") from None
