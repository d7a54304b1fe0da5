"""The shard index: where each sample lies in a tar, so that it can be read on its own.

`index.json` lists the shards, and each shard has a table of its samples. Only the list stays
in memory, so memory grows with the shards and not with the samples.
"""

import hashlib
import os
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from webdataset.tariterators import group_by_keys

from sslvit import storage
from sslvit.console import warn
from sslvit.data import images
from sslvit.data.source import UNLABELLED
from sslvit.errors import InputError, require, some_of

INDEX = storage.Format("sslvit-index", 1)
INDEX_FILE = "index.json"
TABLES = "index"
ROW = np.dtype([("offset", "<i8"), ("size", "<i8"), ("crc32", "<u4"), ("label", "<i4")])


@dataclass(frozen=True)
class Shard:
    path: Path
    table: Path
    samples: int
    size: int  # of the tar, in bytes
    digest: str  # of the table, and through its checksums of the images

    def rows(self) -> NDArray[np.void]:
        return self._load("rows")

    def keys(self) -> list[str]:
        return [key.decode("utf-8", "surrogateescape") for key in self._load("keys")]

    def _load(self, name: str) -> NDArray[Any]:
        try:
            with np.load(self.table, allow_pickle=False) as arrays:
                return arrays[name]
        except Exception as error:  # a damaged archive fails in zipfile, zlib or NumPy
            raise InputError(
                f"Cannot read {self.table}, the index of {self.path.name} ({error}). "
                "Restore it, or pack the images again."
            ) from None


def write_index(folder: Path, shards: Sequence[Shard], classes: list[str], **facts: Any) -> None:
    listing = [_entry(shard) for shard in shards]
    INDEX.write(folder / INDEX_FILE, {"classes": classes, "shards": listing, **facts})


def read_index(folder: Path) -> tuple[list[Shard], list[str]] | None:
    """The shards and class names of a packed folder; None for any other folder."""
    if not (folder / INDEX_FILE).is_file():
        require(
            not any((folder / TABLES).glob("shard-*.npz")),
            f"{folder} is a packed set without its {INDEX_FILE}. Copy or pack it again.",
        )
        return None
    index = storage.read_json(folder / INDEX_FILE)
    if index.get("format") != INDEX.name:  # other tools use this file name too
        return None
    INDEX.check(index, folder / INDEX_FILE)
    shards = [
        _shard(folder / entry["file"], table_of(folder / entry["file"]), entry)
        for entry in index["shards"]
    ]
    return shards, index["classes"]


def table_of(tar: Path) -> Path:
    return tar.parent / TABLES / f"{tar.stem}.npz"


def index_foreign(tar: Path) -> tuple[Shard, list[int]]:
    """Someone else's tar and the labels in it, scanned once and then kept in the user's cache."""
    status = tar.stat()
    identity = repr((str(tar.resolve()), status.st_size, status.st_mtime_ns, INDEX.version))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "sslvit" / "index"
    table = cache / f"{hashlib.sha256(identity.encode()).hexdigest()}.npz"
    summary = table.with_suffix(".json")
    if not (summary.exists() and table.exists()):
        shard = scan(tar, table)
        labels = sorted(set(shard.rows()["label"].tolist()) - {UNLABELLED})
        INDEX.write(summary, _entry(shard) | {"labels": labels})
    entry = INDEX.read(summary)
    return _shard(tar, table, entry), entry["labels"]


def scan(tar: Path, table: Path, keys: Sequence[str] | None = None) -> Shard:
    """Reads a tar once and writes its table. `keys` stand in for the tar's own."""
    try:
        with tar.open("rb") as stream:
            found = list(_samples(stream, tar))
    except (OSError, tarfile.TarError, ValueError) as error:
        raise InputError(
            f"Cannot read {tar} as an uncompressed WebDataset tar: {error}. "
            "Fetch it again, or decompress it."
        ) from None
    rows = np.array([row for _, row in found], dtype=ROW)
    names = keys or [key for key, _ in found]
    encoded = np.array([name.encode("utf-8", "surrogateescape") for name in names], dtype=bytes)
    with storage.new_file(table) as partial, partial.open("wb") as stream:
        np.savez(stream, rows=rows, keys=encoded)
    digest = hashlib.sha256(rows.tobytes() + encoded.tobytes()).hexdigest()
    return Shard(tar, table, len(rows), tar.stat().st_size, digest)


def _samples(stream: IO[bytes], tar: Path) -> Iterator[tuple[str, tuple[int, int, int, int]]]:
    def content(member: tarfile.TarInfo) -> bytes:
        return os.pread(stream.fileno(), member.size, member.offset_data)

    with tarfile.open(fileobj=stream, mode="r:") as archive:
        members = archive.getmembers()
        # tarfile takes a cut or damaged header for the end of the archive.
        if os.pread(stream.fileno(), tarfile.BLOCKSIZE, archive.offset) != bytes(tarfile.BLOCKSIZE):
            raise ValueError(f"it is cut or damaged at byte {archive.offset:,}")

    files = (
        {"fname": member.name, "data": member, "__url__": str(tar)}
        for member in members
        if member.isreg() and not any(map(images.is_clutter, PurePosixPath(member.name).parts))
    )
    without_image = []
    for sample in group_by_keys(files):
        key = sample["__key__"]
        fields = [field for field in sample if images.extension(field) in images.EXTENSIONS]
        if not fields:
            without_image.append(key)
            continue
        image = sample[min(fields, key=len)]  # `x.jpg` rather than `x.mask.png`
        label = content(sample["cls"]).strip() if "cls" in sample else b"-1"
        require(
            label == b"-1" or (label.isdigit() and int(label) < 2**31),
            f"The label of {key} in {tar} is {label[:20]!r}. A .cls member holds a class number.",
        )
        yield key, (image.offset_data, image.size, zlib.crc32(content(image)), int(label))
    if without_image:
        warn(f"{tar} has entries without an image, which are left out: {some_of(without_image)}.")


def _entry(shard: Shard) -> dict[str, Any]:
    name = shard.path.name
    return {"file": name, "samples": shard.samples, "bytes": shard.size, "digest": shard.digest}


def _shard(tar: Path, table: Path, entry: dict[str, Any]) -> Shard:
    return Shard(tar, table, entry["samples"], entry["bytes"], entry["digest"])
