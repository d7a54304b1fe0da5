"""One shard of a packed dataset, as one of `pack`'s workers writes it."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from webdataset import TarWriter

from sslvit.data import contrast
from sslvit.data.images.decoder import on_white
from sslvit.data.images.files import extension, is_image_name, known_extensions, read_file
from sslvit.data.images.formats.base import ImageFormat
from sslvit.data.images.raster import Raster
from sslvit.data.images.reading import UnreadableImage, loaded, open_image, unreadable_on_error
from sslvit.data.packing.encoding import encode, shrink
from sslvit.data.packing.listing import Entry
from sslvit.data.packing.neighbours import group_of_frame
from sslvit.data.sources import index
from sslvit.data.sources.source import IGNORED
from sslvit.data.sources.tars import MASK
from sslvit.runtime import faults

_LOSSY = ("jpg", "webp", "avif", "heic", "heif")


@dataclass
class Written:
    photos: int = 0
    moments: NDArray[np.float64] = field(default_factory=lambda: np.zeros((3, 2)))  # their sum
    hashes: list[tuple[bytes, str]] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)  # file name: why
    other_bands: dict[str, int] = field(default_factory=dict)  # file name: how many


class _Sample(NamedTuple):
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
    verbatim: bool = False  # a file keeps its bytes, unless they may name a patient

    def __call__(self, tar: Path, first: int, files: list[Entry]) -> tuple[index.Shard, Written]:
        labels = {name: b"%d" % i for i, name in enumerate(self.classes)}
        written = Written()
        with tar.open("wb") as stream, TarWriter(stream, encoder=False, mtime=0) as writer:
            for number, entry in enumerate(files, first):
                samples = self._read(entry, written)
                for frame, sample in enumerate(samples, 1):
                    # WebDataset ends a key at its first dot, so the name travels in the JSON.
                    key, name, label, group = f"{number:09d}", entry.name, entry.label, entry.group
                    if len(samples) > 1:
                        key, name = f"{key}-{frame}", f"{name}#frame={frame}"
                        run = group_of_frame(entry.name, frame, len(samples))
                        group = group or (entry.name if self.several_files else run)
                    members = {"__key__": key, sample.suffix: sample.data}
                    more: dict[str, Any] = {"group": group} if group else {}
                    if entry.mask:
                        members[MASK], label = self._mask(Path(entry.mask), sample.image.size)
                        more["mask_classes"] = self.classes
                    note = {"file": name, "class": label} | more | (entry.origin or {})
                    members["json"] = json.dumps(note).encode()
                    if label is not None:
                        members["cls"] = labels[label]
                    writer.write(members)
        with tar.open("rb") as packed:
            return index.scan(packed, str(tar), tar.with_suffix(".npz"))[0], written

    def _mask(self, path: Path, size: tuple[int, int]) -> tuple[bytes, str | None]:
        """At its image's size, and its commonest class."""
        with Image.open(path) as stored:
            size = stored.size if self.verbatim else size
            mask = stored.resize(size, Image.Resampling.NEAREST)
            data = path.read_bytes() if stored.size == size else encode(mask)[1]
        counts = mask.histogram()[:IGNORED]
        return data, self.classes[np.argmax(counts)] if any(counts) else None

    def _read(self, entry: Entry, written: Written) -> list[_Sample]:
        try:
            data = read_file(entry.staged or f"{self.root}/{entry.name}")
            with unreadable_on_error():
                samples = self._samples(entry.name, data)
        except (OSError, UnreadableImage) as error:
            if isinstance(error, OSError) and error.errno in faults.OUT_OF_FILES:
                raise  # the image is sound, and must not be left out
            written.unreadable[entry.name] = getattr(error, "strerror", None) or str(error)
            return []
        if entry.staged:
            Path(entry.staged).unlink()  # so that the disk need not hold everything twice
        written.hashes.append((hashlib.sha256(data).digest()[:16], entry.name))
        image = samples[0].image
        if isinstance(image, Image.Image):
            written.photos += 1
            written.moments += contrast.moments(on_white(image, "RGB"))
        bands = image.bands if isinstance(image, Raster) else 3
        if bands != self.bands and {bands, self.bands} != {1, 3}:
            written.other_bands[entry.name] = bands
        return samples

    def _samples(self, name: str, data: bytes) -> list[_Sample]:
        """One for each frame."""
        opened, reader = open_image(data)
        named = is_image_name(name) and not self.verbatim  # a key outlives a change of format
        suffix = extension(name) if named else _usual_suffix(opened, reader)
        suffix = "jpg" if suffix in ("jpeg", "jpe", "jfif") else suffix
        image = loaded(opened)
        if self.verbatim and not reader.has_private_header:
            return [_Sample(image, suffix, data)]
        if reader.has_private_header or (isinstance(image, Raster) and image.frames > 1):
            frames = (replace(raster, frames=1).simplified() for raster in reader.frames(data))
            return [_Sample(frame, *encode(self._shrunk(frame))) for frame in frames]
        if self.max_side and max(image.size) > self.max_side:
            image = on_white(image, "RGB") if isinstance(image, Image.Image) else image
            image = self._shrunk(image)
            suffix, data = encode(image, lossy=suffix in _LOSSY)
        return [_Sample(image, suffix, data)]

    def _shrunk(self, image: Image.Image | Raster) -> Image.Image | Raster:
        return (
            shrink(image, self.max_side)
            if self.max_side and max(image.size) > self.max_side
            else image
        )


def _usual_suffix(image: Image.Image | Raster, reader: ImageFormat) -> str:
    named = (getattr(image, "format", None) or "").lower()
    return named if named in known_extensions() else reader.extensions[0]
