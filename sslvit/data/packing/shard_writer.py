"""One shard of a packed dataset, as one of `pack`'s workers writes it."""

import hashlib
import io
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from webdataset import TarWriter

from sslvit.data import contrast
from sslvit.data.images.decoder import Decoder, UnreadableImage
from sslvit.data.images.files import extension, read_file
from sslvit.data.packing.listing import Entry
from sslvit.data.sources import index

_LOSSY = ("jpg", "webp", "avif")


@dataclass
class Written:
    moments: NDArray[np.float64] = field(default_factory=lambda: np.zeros((3, 2)))  # summed
    hashes: list[tuple[bytes, str]] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)  # file name: why


@dataclass(frozen=True)
class ShardWriter:
    root: Path
    classes: list[str]
    decoder: Decoder
    max_side: int | None

    def __call__(self, tar: Path, first: int, files: list[Entry]) -> tuple[index.Shard, Written]:
        labels = {name: b"%d" % i for i, name in enumerate(self.classes)}
        written = Written()
        with tar.open("wb") as stream, TarWriter(stream, encoder=False, mtime=0) as writer:
            for number, (name, its_class) in enumerate(files, first):
                try:
                    data = read_file(f"{self.root}/{name}")
                    image = self.decoder(data)
                except (OSError, UnreadableImage) as error:
                    written.unreadable[name] = getattr(error, "strerror", None) or str(error)
                    continue
                written.moments += contrast.moments(image)
                written.hashes.append((hashlib.sha256(data).digest()[:16], name))
                suffix = extension(name)
                if suffix in ("jpeg", "jpe", "jfif"):
                    suffix = "jpg"
                if self.max_side and max(image.size) > self.max_side:
                    suffix, data = _shrink(image, self.max_side, lossy=suffix in _LOSSY)
                # WebDataset ends a key at its first dot, so the file's name travels in the JSON.
                note = json.dumps({"file": name, "class": its_class}).encode()
                members = {"__key__": f"{number:09d}", suffix: data, "json": note}
                if its_class is not None:
                    members["cls"] = labels[its_class]
                writer.write(members)
        with tar.open("rb") as packed:
            return index.scan(packed, str(tar), tar.with_suffix(".npz"))[0], written


def _shrink(image: Image.Image, side: int, lossy: bool) -> tuple[str, bytes]:
    image.thumbnail((side, side), Image.Resampling.BICUBIC, reducing_gap=3.0)
    image.info.clear()  # its colour profile may be that of another mode
    stream = io.BytesIO()
    if lossy:
        image.save(stream, "jpeg", quality=95)
    else:
        image.save(stream, "png")
    return "jpg" if lossy else "png", stream.getvalue()
