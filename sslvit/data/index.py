"""The shard index: where each sample lies in a tar, so that it can be read on its own.

`index.json` lists the shards, and each shard has a table of its samples. Only the list stays
in memory, so memory grows with the shards and not with the samples.
"""

import hashlib
import os
import tarfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from sslvit import storage
from sslvit.data.tars import Findings, samples_in
from sslvit.errors import InputError, require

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


def index_foreign(tar: Path) -> tuple[Shard, Findings]:
    """Someone else's tar, scanned once by one process and then kept in the user's cache."""
    table = cached_table(tar)
    summary = table.with_suffix(".json")
    if not is_cached(tar):
        storage.make_folder(table.parent)
        with FileLock(table.with_suffix(".lock")):
            if not is_cached(tar):
                shard, findings = scan(tar, table)
                INDEX.write(summary, _entry(shard) | {"findings": asdict(findings)})
    entry = INDEX.read(summary)
    return _shard(tar, table, entry), Findings(**entry["findings"])


def cached_table(tar: Path) -> Path:
    status = tar.stat()
    identity = repr((str(tar.resolve()), status.st_size, status.st_mtime_ns, INDEX.version))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "sslvit" / "index"
    return cache / f"{hashlib.sha256(identity.encode()).hexdigest()}.npz"


def is_cached(tar: Path) -> bool:
    table = cached_table(tar)
    return table.exists() and table.with_suffix(".json").exists()


def scan(tar: Path, table: Path) -> tuple[Shard, Findings]:
    """Reads a tar once and writes its table."""
    findings = Findings()
    try:
        with tar.open("rb") as stream:
            found = list(samples_in(stream, str(tar), findings))
    except (OSError, tarfile.TarError, ValueError) as error:
        raise InputError(
            f"Cannot read {tar} as an uncompressed WebDataset tar: {error}. "
            "Fetch it again, or decompress it."
        ) from None
    rows = np.array([row for _, row in found], dtype=ROW)
    keys = np.array([key.encode("utf-8", "surrogateescape") for key, _ in found], dtype=bytes)
    with storage.new_file(table) as partial, partial.open("wb") as stream:
        np.savez(stream, rows=rows, keys=keys)
    digest = hashlib.sha256(rows.tobytes() + keys.tobytes()).hexdigest()
    return Shard(tar, table, len(rows), tar.stat().st_size, digest), findings


def _entry(shard: Shard) -> dict[str, Any]:
    name = shard.path.name
    return {"file": name, "samples": shard.samples, "bytes": shard.size, "digest": shard.digest}


def _shard(tar: Path, table: Path, entry: dict[str, Any]) -> Shard:
    return Shard(tar, table, entry["samples"], entry["bytes"], entry["digest"])
