"""Writes one shard of a packed dataset, in one of `pack`'s workers."""

import json
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from webdataset import TarWriter

from sslvit.data import contrast
from sslvit.data.images import tiff_files
from sslvit.data.images.decoder import on_white
from sslvit.data.images.files import extension, is_image_name, known_extensions, read_file
from sslvit.data.images.formats.base import ImageFormat
from sslvit.data.images.raster import Raster
from sslvit.data.images.reading import UnreadableImage, loaded, open_image, unreadable_on_error
from sslvit.data.images.tiff_series import can_be_copied
from sslvit.data.packing.encoding import encode, shrink
from sslvit.data.packing.listing import Entry
from sslvit.data.packing.tiles import group_of_frame
from sslvit.data.sources import index
from sslvit.data.sources.hashes import content_id
from sslvit.data.sources.tars import MASK
from sslvit.data.targets import UNLABELLED, commonest_class
from sslvit.runtime import faults
from sslvit.runtime.storage import Json

_LOSSY = ("jpg", "webp", "avif", "heic", "heif")


@dataclass
class ShardStats:
    photos: int = 0
    moments: NDArray[np.float64] = field(default_factory=lambda: np.zeros((3, 2)))  # their sum
    hashes: list[tuple[bytes, str]] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)  # file name: why
    other_bands: dict[str, str] = field(default_factory=dict)  # file name: "4 bands", say


class _Frame(NamedTuple):
    image: Image.Image | Raster
    suffix: str
    data: bytes


@dataclass(frozen=True)
class ShardWriter:
    root: Path
    classes: list[str]
    bands: int  # that most images have
    max_side: int | None = None
    several_files: bool = False  # then a stack is one group, and otherwise each run of its frames
    verbatim: bool = False  # a file keeps its bytes, if it is one image and names no patient
    has_numbers: bool = False  # then an entry's label is `encode_numbers` of its measurements

    def __call__(self, tar: Path, first: int, files: list[Entry]) -> tuple[index.Shard, ShardStats]:
        """Write `files` to `tar`, with keys numbered from `first`, and index the shard."""
        labels = {name: b"%d" % i for i, name in enumerate(self.classes)}
        stats = ShardStats()
        with tar.open("wb") as stream, TarWriter(stream, encoder=False, mtime=0) as writer:
            for number, entry in enumerate(files, first):
                samples = self._read(entry, stats)
                for frame, sample in enumerate(samples, 1):
                    # WebDataset ends a key at its first dot, so the name travels in the JSON.
                    key, name, label, group = f"{number:09d}", entry.name, entry.label, entry.group
                    if len(samples) > 1:
                        key, name = f"{key}-{frame}", f"{name}#frame={frame}"
                        run = group_of_frame(entry.name, frame, len(samples))
                        group = group or (entry.name if self.several_files else run)
                    members = {"__key__": key, sample.suffix: sample.data}
                    extra: Json = {"group": group} if group else {}
                    if entry.mask:
                        members[MASK], label = self._mask(Path(entry.mask), sample.image.size)
                        extra["mask_classes"] = self.classes
                    elif label and self.has_numbers:
                        extra["numbers"], label = json.loads(label), None
                    note = {"file": name, "class": label} | extra | (entry.origin or {})
                    members["json"] = json.dumps(note).encode()
                    if label is not None:
                        members["cls"] = labels[label]
                    writer.write(members)
        with tar.open("rb") as packed:
            return index.scan(packed, str(tar), tar.with_suffix(".npz"))[0], stats

    def _mask(self, path: Path, size: tuple[int, int]) -> tuple[bytes, str | None]:
        """Return a mask's PNG, at the image's `size` unless verbatim, and its commonest class."""
        with Image.open(path) as stored:
            size = stored.size if self.verbatim else size
            mask = stored.resize(size, Image.Resampling.NEAREST)
            data = path.read_bytes() if stored.size == size else encode(mask)[1]
        label = commonest_class(mask.histogram())
        return data, None if label == UNLABELLED else self.classes[label]

    def _read(self, entry: Entry, stats: ShardStats) -> list[_Frame]:
        try:
            data = read_entry(self.root, entry)
            if self.several_files and tiff_files.is_further_part(data):
                return []
            with unreadable_on_error():
                samples = self._frames(entry.name, data)
        except (OSError, UnreadableImage) as error:
            if isinstance(error, OSError) and error.errno in faults.OUT_OF_FILES:
                raise  # the image is sound, and must not be left out
            stats.unreadable[entry.name] = getattr(error, "strerror", None) or str(error)
            return []
        if entry.staged:
            Path(entry.staged).unlink()  # so that the disk need not hold everything twice
        stats.hashes.append((content_id(data), entry.name))
        image = samples[0].image
        if isinstance(image, Image.Image):
            stats.photos += 1
            stats.moments += contrast.moments(on_white(image, "RGB"))
        bands = image.bands if isinstance(image, Raster) else 3
        if bands != self.bands and {bands, self.bands} != {1, 3}:
            stats.other_bands[entry.name] = f"{bands} bands"
        return samples

    def _frames(self, name: str, data: bytes) -> list[_Frame]:
        """Return each frame of a file as it is to be stored."""
        opened, reader = open_image(data)
        named = is_image_name(name) and not self.verbatim  # a key outlives a change of format
        suffix = extension(name) if named else _usual_suffix(opened, reader)
        suffix = "jpg" if suffix in ("jpeg", "jpe", "jfif") else suffix
        image = loaded(opened)
        if reader.has_private_header or (isinstance(image, Raster) and image.frames > 1):
            frames = (replace(raster, frames=1).simplified() for raster in reader.frames(data))
            return [_Frame(frame, *encode(shrink(frame, self.max_side))) for frame in frames]
        if self.max_side and max(image.size) > self.max_side:
            image = on_white(image, "RGB") if isinstance(image, Image.Image) else image
            image = shrink(image, self.max_side)
            suffix, data = encode(image, lossy=suffix in _LOSSY)
        elif re.match(tiff_files.SIGNATURE, data) and not can_be_copied(data):
            if isinstance(image, Image.Image) and image.mode not in ("L", "LA", "RGBA"):
                image = on_white(image, "RGB")
            suffix, data = encode(image)
        return [_Frame(image, suffix, data)]


def read_entry(root: Path, entry: Entry) -> bytes:
    """Read an entry's file. A staged copy of a TIFF still finds the files beside its original."""
    original = f"{root}/{entry.name}"
    data = read_file(entry.staged or original)
    is_copy = entry.staged and os.path.isfile(original)  # noqa: PTH113 (a key may be no valid path)
    return tiff_files.located(data, original) if is_copy else data


def _usual_suffix(image: Image.Image | Raster, reader: ImageFormat) -> str:
    named = (getattr(image, "format", None) or "").lower()
    return named if named in known_extensions() else reader.extensions[0]
