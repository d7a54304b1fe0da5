"""Turns a folder of images into shuffled WebDataset shards and their index."""

import json
import math
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed
from webdataset import TarWriter

from sslvit import hardware, storage
from sslvit.console import Progress, warn
from sslvit.data import images, index
from sslvit.data.folder import Folder, class_of
from sslvit.data.order import Order
from sslvit.errors import require, some_of

SHARD_BYTES = 256 << 20
SHARD_SAMPLES = 5000
_SPLITS = {"train", "training", "val", "valid", "validation", "test"}
_NEEDS_CONVERTING = {"heic", "heif", "avif", "jxl", "jp2", "dcm", "dng", "cr2", "cr3", "nef", "arw"}


@dataclass(frozen=True)
class Packed:
    classes: list[str]
    samples: int
    shards: int
    unreadable: dict[str, str]  # file name: why


def pack(src: Path, out: Path, shard_samples: int = SHARD_SAMPLES) -> Packed:
    require(src.is_dir(), f"{src} is not a folder. Give the folder that holds your images.")
    storage.check_unused(out)
    folder = Folder(src)
    _review(folder)
    parts = _deal(folder, shard_samples)

    shards: list[index.Shard] = []
    unreadable: dict[str, str] = {}
    with storage.new_folder(out) as partial, Progress("Packing", len(folder)) as progress:
        # A name of its own, so that workers left over from a killed pack cannot write into it.
        scratch = partial / f"writing-{os.getpid()}"
        scratch.mkdir()
        (partial / index.TABLES).mkdir()
        jobs = (
            delayed(_write_shard)(scratch / f"{i}.tar", src.resolve(), files, folder.classes)
            for i, files in enumerate(parts)
        )
        workers = min(hardware.cores(), len(parts))
        for shard, left_out in Parallel(workers, return_as="generator", batch_size=1)(jobs):
            unreadable |= left_out
            if shard.samples:
                shards.append(_move(shard, partial / f"shard-{len(shards):06d}.tar"))
            progress.advance(shard.samples + len(left_out))
        shutil.rmtree(scratch)

        for name, why in sorted(unreadable.items()):
            warn(f"Left out {name}: {why}.")
        require(shards, f"None of the {len(folder):,} images in {src} can be read.")
        index.write_index(partial, shards, folder.classes, unreadable=unreadable)
    return Packed(folder.classes, sum(shard.samples for shard in shards), len(shards), unreadable)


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


def _deal(folder: Folder, shard_samples: int) -> list[dict[int, str]]:
    """Each shard's files by their number, shuffled the same way on every machine."""
    count = len(folder)
    shards = math.ceil(max(count / shard_samples, sum(folder.file_sizes()) / SHARD_BYTES))
    shuffled = Order([count], seed=0, lanes=1).samples_at(np.arange(count))
    parts = np.array_split(np.arange(count), min(shards, count))
    return [{number: folder.files[shuffled[number]] for number in part.tolist()} for part in parts]


def _write_shard(
    tar: Path, root: Path, files: dict[int, str], classes: list[str]
) -> tuple[index.Shard, dict[str, str]]:
    label = {name: b"%d" % number for number, name in enumerate(classes)}
    unreadable = {}
    with tar.open("wb") as stream, TarWriter(stream, encoder=False, mtime=0) as writer:
        for number, name in files.items():
            try:
                data = (root / name).read_bytes()
                images.decode(data)
            except (OSError, images.UnreadableImage) as error:
                unreadable[name] = getattr(error, "strerror", None) or str(error)
                continue
            suffix, its_class = images.extension(name), class_of(name)
            # WebDataset ends a key at its first dot, so the file's name travels in the JSON.
            members = {
                "__key__": f"{number:09d}",
                "jpg" if suffix in ("jpeg", "jfif") else suffix: data,
                "json": json.dumps({"file": name, "class": its_class}).encode(),
            }
            writer.write(members if its_class is None else members | {"cls": label[its_class]})
    return index.scan(tar, tar.with_suffix(".npz"))[0], unreadable


def _move(shard: index.Shard, tar: Path) -> index.Shard:
    table = shard.table.replace(index.table_of(tar))
    return replace(shard, path=shard.path.replace(tar), table=table)
