"""A plain folder of images, labelled by its first level of subfolders."""

import hashlib
import heapq
import os
import re
import time
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sslvit.data.images.files import (
    extension,
    is_clutter,
    is_image_file,
    is_image_name,
    is_sidecar,
    known_extensions,
    read_file,
)
from sslvit.data.sources import masks_beside, parallel
from sslvit.data.sources.hashes import HASHES, Hashes, content_id, hashes_of, look_up, were_read
from sslvit.data.sources.mask_names import mask_words
from sslvit.data.sources.record_cache import KEY, Keys
from sslvit.data.sources.source import Samples, Source, digest_of
from sslvit.data.targets import UNLABELLED
from sslvit.errors import InputError, some_of
from sslvit.runtime import seeds
from sslvit.runtime.console import warn

# The version of the rules for what a folder or tar holds. A run keeps the one that it began with.
LISTING = 3
_FIRST_EXTENSIONS = {
    "jpg", "jpeg", "jpe", "jfif", "png", "webp", "tif", "tiff", "bmp", "gif", "ppm", "pgm", "avif"
}  # fmt: skip
# The resolution of a disk's change times in seconds, where they have fractions and where not.
_FINE_TICK, _COARSE_TICK = 0.02, 2.0
_SPLIT = re.compile(
    r"(?<![a-z])(train(?:ing)?|val(?:id|idation|idate)?|test(?:ing)?|eval|dev)(?:set|data|s)?(?![a-z])"
)
_METADATA = "metadata.csv", "metadata.jsonl", "metadata.parquet"  # Hugging Face's layout
_MASK = re.compile(
    r"(^|/)(\w*[_-])?(masks?|labels|annotations|gt|ground_truth|segmentations?)/"
    r"|[_.-](mask|seg|segmentation|gt|label|labelids)\.\w+$",
    re.IGNORECASE,
)


class ImageFolder(Source):
    metadata: Path | None = None  # a table of its labels
    mask_files: Sequence[str] = ()  # which lie among the images, and are left out

    def __init__(self, root: Path, listing: int = LISTING) -> None:
        """List the images under `root`, by that version of the rules."""
        extensions = _FIRST_EXTENSIONS if listing == 1 else None
        self.name = str(root)
        self.root = root
        self.files: list[str] = []
        self.other_files: list[str] = []
        for name in sorted(name for name, _ in walk(root)):
            listed = extensions is None or (is_image_name(name) and extension(name) in extensions)
            stem, _, ending = name.rpartition(".")
            is_usual = stem and ending in known_extensions()  # which is much faster to see
            is_usual = is_usual or (listing == 2 and ending == "msk")  # GDAL's, then no sidecar
            is_image = listed and (is_usual or is_image_file(f"{root}/{name}"))
            (self.files if is_image else self.other_files).append(name)
        if listing > 2 and (masks := masks_beside.find(root, lambda: self.files)):
            self.mask_files, self.files = masks, sorted(set(self.files) - set(masks))
        self.shard_sizes = [len(self.files)]  # one shard: the order is a full shuffle

        self.classes, self._labels = number_classes([class_of(file) for file in self.files])
        self.listing = listing
        if listing > 2:
            self.metadata = metadata_in(root, self.other_files)
            if are_splits(self.classes):
                self.splits = self.classes
            if self.splits or (self.mask_files and masks_beside.are_no_classes(self.classes)):
                self.classes, self._labels = number_classes([None] * len(self.files))

    def iterate(self, samples: Sequence[int]) -> Iterator[bytes]:
        return map(self._read_bytes, samples)

    def path(self, sample: int) -> str:
        return f"{self.root}/{self.files[sample]}"

    def _read_bytes(self, sample: int) -> bytes:
        try:
            return read_file(self.path(sample))
        except OSError:  # a dead link, say: as unreadable as an empty file
            return b""

    def fingerprint(self) -> str:
        sizes = (stat.st_size if stat else 0 for stat in map(self._stat, range(len(self))))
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
                return parallel.in_threads(lambda i: hashes_of(self._read_bytes(i)), changed[rows])

            hashes[changed] = look_up(str(self.root.resolve()), now[stale], compute)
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
            stat = self._stat(sample)
            stamp = stat and (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            versions[row] = content_id(os.fsencode(f"{self.files[sample]} {stamp}"))
            newest = max(newest, stat.st_ctime_ns if stat else 0)
        # A second write within one tick keeps the version, so nothing is read before it has passed.
        tick = _FINE_TICK if newest % 10**9 else _COARSE_TICK
        if abs(time.time() - newest / 1e9) < tick:
            time.sleep(tick)
        return versions

    def _stat(self, sample: int) -> os.stat_result | None:
        try:
            return os.stat(self.path(sample))  # noqa: PTH116 (a Path is slower)
        except OSError:
            return None

    def spread(self, most: int) -> list[int]:
        """Return the samples that come first in its pack, so that both get the same scale."""
        return heapq.nsmallest(most, range(len(self)), key=lambda i: pack_order(self.files[i]))

    def keys(self) -> list[str]:
        return self.files

    def labels(self, samples: Samples | None = None) -> NDArray[np.int64]:
        return self._labels[self.numbers(samples)]


class ImageFiles(ImageFolder):
    """A list of image files, without labels. A file may be listed more than once."""

    def __init__(self, name: str, files: list[str]) -> None:
        paths = [Path(file).parent.resolve() / Path(file).name for file in files]
        self.name = name
        self.root = Path(os.path.commonpath({path.parent for path in paths}))
        self.files = [path.relative_to(self.root).as_posix() for path in paths]
        self.shard_sizes = [len(files)]
        self.classes, self._labels = number_classes([None] * len(files))

        self._keys, seen = [], Counter[str]()
        for file in self.files:
            seen[file] += 1
            self._keys.append(file if seen[file] == 1 else f"{file}#{seen[file]}")

    def keys(self) -> list[str]:
        return self._keys


def number_classes(names: Sequence[str | None]) -> tuple[list[str], NDArray[np.int64]]:
    """Return the sorted classes and each sample's label, which is UNLABELLED without a name."""
    classes = sorted({name for name in names if name})
    number: dict[str | None, int] = {name: i for i, name in enumerate(classes)}
    return classes, np.array([number.get(name, UNLABELLED) for name in names], dtype=np.int64)


def pack_order(file: str) -> int:
    """Return the key by which `pack` shuffles a file."""
    return seeds.derive("pack", file) >> 1  # SQLite's integers are signed


def class_of(file: str) -> str | None:
    subfolder, nested, _ = file.partition("/")
    # macOS and Linux spell accented names differently, and classes are matched by name.
    return unicodedata.normalize("NFC", subfolder) if nested else None


def walk(
    folder: Path, prefix: str = "", above: frozenset[Path] = frozenset()
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield the relative name and entry of every file under `folder`, apart from clutter."""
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
        raise InputError(
            f"Cannot list {folder}: {error.strerror}. Check its permissions."
        ) from None


def metadata_in(root: Path, files: Iterable[str]) -> Path | None:
    return next((root / name for name in files if name.lower() in _METADATA), None)


def split_of(folder: str) -> str | None:
    """Return the first two letters of the split that a folder is called after, as va for Valid."""
    found = _SPLIT.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", folder).lower())
    return found[1][:2] if found else None


def are_splits(folders: Sequence[str]) -> bool:
    """Return whether subfolders are called like train and test. Among bus and car, train is not."""
    kinds = list(filter(None, map(split_of, folders)))
    return len(folders) == len(kinds) == 1 or (
        len(set(kinds)) > 1 and 2 * len(kinds) >= len(folders)
    )


def splits_message(name: str, splits: Sequence[str]) -> str:
    one = Path(name, next((each for each in splits if "train" in each.lower()), splits[0]))
    return (
        f"The subfolders {some_of(splits)} of {name} are splits, and not classes. Give each on its "
        f"own, such as {one}, or give a table of the images as --labels."
    )


def warn_about_layout(
    name: str, images: Iterable[str], others: Sequence[str], classes: Sequence[str]
) -> None:
    """Warn of skipped files, of `classes` (subfolders) named like splits, and of likely masks."""
    if left_out := [file for file in others if not is_sidecar(file)]:
        warn(f"Left out of {name}, as no image that sslvit can read: {some_of(left_out)}.")
    if len(classes) > 1 and are_splits(classes):
        warn(
            f"{name} has the splits {some_of(classes)}, which are used as one dataset. To keep "
            "them apart, give each one on its own."
        )
    total, masks = 0, []
    for total, file in enumerate(images, 1):  # noqa: B007
        if mask_words(file) and _MASK.search(file):  # the first is much faster
            masks.append(file)
    if total / 20 < len(masks) < total:  # a stray ski_mask.jpg is a photo
        warn(
            f"Some images in {name} are named like masks, and are used like the others: "
            f"{some_of(masks, 3)}. If they are masks, move them out."
        )


def warn_if_several_splits(name: str, files: Sequence[str]) -> None:
    if len(set(re.findall(r"(?<![a-z])(train|val|test)", " ".join(files).lower()))) > 1:
        warn(
            f"{name} has files of several splits. To take one, give a pattern such as "
            "'*train*.tar', or put it in a folder of its own."
        )
