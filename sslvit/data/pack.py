"""Turns a folder of images into shuffled WebDataset shards and their index."""

import json
import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from webdataset import TarWriter

from sslvit import hardware, storage
from sslvit.console import Progress, warn
from sslvit.data import images, index
from sslvit.data.folder import Folder, class_of
from sslvit.data.order import Order
from sslvit.data.source import UNLABELLED
from sslvit.errors import InputError, require, some_of

SHARD_BYTES = 256 << 20
SHARD_SAMPLES = 10_000
_SPLITS = {"train", "training", "val", "valid", "validation", "test"}
_NEEDS_CONVERTING = {"heic", "heif", "avif", "jxl", "jp2", "dcm", "dng", "cr2", "cr3", "nef", "arw"}


@dataclass
class Packed:
    classes: list[str]
    shards: list[index.Shard] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)  # file name: why

    @property
    def samples(self) -> int:
        return sum(shard.samples for shard in self.shards)


def pack(src: Path, out: Path, shard_samples: int = SHARD_SAMPLES) -> Packed:
    require(src.is_dir(), f"{src} is not a folder. Give the folder that holds your images.")
    storage.check_unused(out)
    folder = Folder(src)
    _review(folder)

    count = len(folder)
    shards = max(
        math.ceil(count / shard_samples), math.ceil(sum(folder.file_sizes()) / SHARD_BYTES)
    )
    shuffled = Order([count], seed=0, lanes=1).samples_at(np.arange(count))
    packed = Packed(folder.classes)
    with (
        storage.new_folder(out) as partial,
        Progress("Packing", count) as progress,
        ThreadPoolExecutor(hardware.cores()) as pool,  # Pillow decodes without the GIL
    ):
        for part in np.array_split(shuffled, min(shards, count)):
            samples = part.tolist()
            contents = pool.map(lambda sample: _read_checked(folder, sample), samples)
            try:
                _write_shard(partial, folder, zip(samples, contents, strict=True), packed, progress)
            except BaseException:
                pool.shutdown(cancel_futures=True)
                raise
        for name, why in sorted(packed.unreadable.items()):
            warn(f"Left out {name}: {why}.")
        require(packed.shards, f"None of the {count:,} images in {src} can be read.")
        index.write_index(partial, packed.shards, packed.classes, unreadable=packed.unreadable)
    return packed


def _review(folder: Folder) -> None:
    """Points out what probably is not as the user meant, before the long work."""
    foreign = [name for name in folder.other_files if images.extension(name) in _NEEDS_CONVERTING]
    if foreign:
        warn(f"Left out {some_of(foreign)}: convert such files to JPEG or PNG.")
    require(
        folder.files,
        f"No images in {folder.root}. sslvit reads {', '.join(sorted(images.EXTENSIONS))}.",
    )
    if folder.classes and {name.lower() for name in folder.classes} <= _SPLITS:
        warn(
            f"The subfolders {some_of(folder.classes)} become classes. "
            "If they are splits, pack each one on its own."
        )
    loose = [file for file in folder.files if class_of(file) is None]
    if folder.classes and loose:
        warn(f"Images outside the class subfolders get no label: {some_of(loose)}.")


def _read_checked(folder: Folder, sample: int) -> tuple[bytes, int] | Exception:
    try:
        ((data, label),) = folder.read([sample])
        images.decode(data)
    except InputError:
        return images.UnreadableImage("cannot be opened")
    except images.UnreadableImage as error:
        return error
    return data, label


def _write_shard(
    out: Path,
    folder: Folder,
    samples: Iterable[tuple[int, tuple[bytes, int] | Exception]],
    packed: Packed,
    progress: Progress,
) -> None:
    tar, first = out / f"shard-{len(packed.shards):06d}.tar", packed.samples
    names: list[str] = []
    with tar.open("wb") as stream, TarWriter(stream, encoder=False, mtime=0) as writer:
        for sample, content in samples:
            name = folder.files[sample]
            progress.advance(1)
            if isinstance(content, Exception):
                packed.unreadable[name] = str(content)
                continue
            data, label = content
            suffix = images.extension(name)
            # WebDataset ends a key at its first dot, so the file's name travels in the JSON.
            members = {
                "__key__": f"{first + len(names):09d}",
                "jpg" if suffix in ("jpeg", "jfif") else suffix: data,
                "json": json.dumps({"file": name, "class": class_of(name)}).encode(),
            }
            writer.write(members if label == UNLABELLED else members | {"cls": b"%d" % label})
            names.append(name)
    if names:
        packed.shards.append(index.scan(tar, index.table_of(tar), names))
    else:
        tar.unlink()
