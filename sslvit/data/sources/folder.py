"""A plain folder of images, labelled by its first level of subfolders."""

import hashlib
import heapq
import json
import os
import unicodedata
import zlib
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sslvit.data.images.files import extension, is_clutter, is_image_file, is_image_name, read_file
from sslvit.data.sources import cache, parallel
from sslvit.data.sources.source import UNLABELLED, Source
from sslvit.errors import InputError, RunError
from sslvit.runtime import seeds, storage
from sslvit.runtime.console import Progress

_FILES_AT_ONCE = 1024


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
        listing = list(zip(self.files, self.file_sizes(), strict=True))
        return hashlib.sha256(json.dumps(listing).encode()).hexdigest()

    def checksum(self) -> str:
        """The files are read once, and again only when their sizes or dates have changed."""
        dates = [state.st_ctime_ns if state else 0 for state in self._states(range(len(self)))]
        state = json.dumps([str(self.root.resolve()), self.fingerprint(), dates])
        stored = cache.home() / "checksums" / hashlib.sha256(state.encode()).hexdigest()
        with suppress(OSError):
            return stored.read_text()
        checksum = self._hash_content()
        with suppress(InputError, RunError, OSError):  # a plain folder needs no cache
            storage.write_text(stored, checksum)
        return checksum

    def stamps(self, samples: Sequence[int]) -> NDArray[np.int64]:
        stamps = [hash((s.st_ino, s.st_ctime_ns)) if s else 0 for s in self._states(samples)]
        return np.array(stamps, np.int64)

    def _states(self, samples: Sequence[int]) -> Iterator[os.stat_result | None]:
        paths = (self.root / self.files[sample] for sample in samples)
        return (path.stat() if path.exists() else None for path in paths)

    def _hash_content(self) -> str:
        digest = hashlib.sha256()
        with Progress("Reading", len(self)) as progress:
            for start in range(0, len(self), _FILES_AT_ONCE):
                samples = range(len(self))[start : start + _FILES_AT_ONCE]
                crcs = parallel.in_threads(lambda sample: zlib.crc32(self._bytes(sample)), samples)
                digest.update(np.fromiter(crcs, "<u4").tobytes())
                progress.advance(len(samples))
        return digest.hexdigest()

    def spread(self, most: int) -> list[int]:
        """Those that come first in its pack, so that both get the same scale."""
        return heapq.nsmallest(most, range(len(self)), key=lambda i: pack_order(self.files[i]))

    def file_sizes(self) -> list[int]:
        return [state.st_size if state else 0 for state in self._states(range(len(self)))]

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
