"""The shard index: where each sample lies in a tar, so that it can be read on its own.

`index.json` lists the shards, and each shard has a table of its samples. Only the list stays
in memory, so memory grows with the shards and not with the samples.
"""

import hashlib
import os
import tarfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from sslvit.data.images.files import extension
from sslvit.data.images.raster import ValueRange
from sslvit.data.images.survey import Survey
from sslvit.data.sources import cache, remote
from sslvit.data.sources.tars import Findings, samples_in
from sslvit.errors import InputError, RunError, require
from sslvit.runtime import storage
from sslvit.runtime.storage import Json

INDEX = storage.Format("sslvit-index", 3)
INDEX_FILE = "index.json"
TABLES = "index"
ROW = np.dtype([("offset", "<i8"), ("size", "<i8"), ("crc32", "<u4"), ("label", "<i4")])
_ARRAYS = "rows", "keys", "groups", "masks", "numbers"  # the last three only where a sample has one
_TABLE_BYTES_PER_SAMPLE = 100  # a guess, to make room for a remote table

Table = dict[str, np.ndarray]  # the `_ARRAYS` of one shard, each with an entry per sample


@dataclass(frozen=True)
class Shard:
    tar: str  # a path or a URL, as is the table
    table: str
    samples: int
    size: int  # of the tar, in bytes; 0 for a gzipped one whose server did not say
    plain_size: int  # the same, without any compression
    digest: str  # of the table, and through its checksums of the images
    version: str = ""  # tells cached copies apart, where the digest was not yet known

    @property
    def name(self) -> str:
        return remote.redact(self.tar)

    @property
    def file(self) -> cache.File:
        return cache.File(self.tar, self.version or self.digest, self.size or None, self.plain_size)

    def keys(self) -> list[str]:
        return _decode_texts(self.arrays()["keys"])

    def texts(self, array: str) -> list[str]:
        """Return each sample's "groups" or "numbers", which is empty if it has none."""
        return _decode_texts(self.arrays().get(array, ())) or [""] * self.samples

    def arrays(self) -> Table:
        file = cache.File(self.table, self.digest, None, _TABLE_BYTES_PER_SAMPLE * self.samples)
        try:
            with file.open() as stream, np.load(stream, allow_pickle=False) as arrays:
                table = {key: arrays[key] for key in _ARRAYS if key in arrays}
            if _digest(table) != self.digest:
                raise ValueError("it has changed")
            return table
        except (InputError, RunError):
            raise
        except Exception as error:  # a damaged archive fails in zipfile, zlib or NumPy
            file.forget()
            if self.version:  # our own scan of someone's tar, which can be repeated
                Path(self.table).unlink(missing_ok=True)
                raise RunError(f"The cached index of {self.name} was damaged. Run again.") from None
            raise InputError(
                f"Cannot read {remote.redact(self.table)}, the index of {self.name} ({error}). "
                "Restore it, or pack the images again."
            ) from None


@dataclass(frozen=True)
class Index:
    shards: list[Shard]
    classes: list[str]
    names: list[dict[int, str]]  # for each shard, the class of each label number it stores
    value_range: ValueRange | None = None
    bands: tuple[int, ...] | None = None
    survey: Survey | None = None
    eight_bit: bool = False  # see `Source`
    has_masks: bool = False
    has_numbers: bool = False


def entry_of(shard: Shard, file: str) -> Json:
    sizes = {"samples": shard.samples, "bytes": shard.size, "plain_bytes": shard.plain_size}
    return {"file": file, **sizes, "digest": shard.digest}


def shard_of(entry: Json, tar: str, table: str, version: str = "") -> Shard:
    sizes = entry["samples"], entry["bytes"], entry["plain_bytes"]
    return Shard(tar, table, *sizes, entry["digest"], version)


def table_of(folder: str, number: int) -> str:
    return remote.join(folder, f"{TABLES}/shard-{number:06d}.npz")


def write_index(folder: Path, entries: Sequence[Json], classes: list[str], **extra: object) -> None:
    INDEX.write(folder / INDEX_FILE, {"classes": classes, **extra, "shards": entries})


def read_index(folder: str) -> Index | None:
    """Return the index of a packed or indexed folder, or None for any other folder."""
    content = _read_index_file(folder)
    if not isinstance(content, dict) or content.get("format") != INDEX.name:
        return None  # other tools use this file name too
    name = remote.redact(remote.join(folder, INDEX_FILE))
    INDEX.check(content, name)
    try:
        shards = [
            shard_of(entry, remote.join(folder, entry["file"]), table_of(folder, number))
            for number, entry in enumerate(content["shards"])
        ]
        classes = content["classes"]
        value_range, bands = (tuple(content.get(key) or ()) for key in ("value_range", "bands"))
        survey = content.get("survey") and Survey.from_json(content["survey"])
    except (KeyError, TypeError) as error:
        raise InputError(f"{name} is damaged ({error!r}). Copy or pack it again.") from None
    eight_bit = content.get("eight_bit", content["version"] == 1)
    names = [dict(enumerate(classes))] * len(shards)
    options = value_range or None, bands or None, survey, eight_bit, content.get("has_masks", False)
    return Index(shards, classes, names, *options, content.get("has_numbers", False))


def scan(stream: IO[bytes], tar: str, table: Path) -> tuple[Shard, Findings]:
    """Read an uncompressed tar once, and write its table to the path `table`."""
    findings = Findings()
    name = remote.redact(tar)
    try:
        samples = list(samples_in(stream, name, findings))
    except (OSError, tarfile.TarError, ValueError) as error:
        raise InputError(_explain_bad_tar(stream, name, error)) from None
    arrays = {
        "rows": np.array([sample.row for sample in samples], dtype=ROW),
        "keys": _encode_texts([sample.key for sample in samples]),
    }
    if any(sample.group for sample in samples):
        arrays["groups"] = _encode_texts([sample.group for sample in samples])
    if findings.has_numbers:
        arrays["numbers"] = _encode_texts([sample.numbers for sample in samples])
    if findings.has_masks:
        arrays["masks"] = np.array([sample.mask for sample in samples], dtype=ROW)
    digest = write_table(table, arrays)
    size = os.fstat(stream.fileno()).st_size
    return Shard(tar, str(table), len(samples), size, size, digest), findings


def write_table(path: Path, arrays: dict[str, Any]) -> str:
    """Write a table, and return its digest."""
    with storage.new_file(path) as partial, partial.open("wb") as stream:
        np.savez(stream, **arrays)
    return _digest(arrays)


def _read_index_file(folder: str) -> object:
    location = remote.join(folder, INDEX_FILE)
    if remote.is_url(folder):
        return remote.read_json(location)
    if not Path(table_of(folder, 0)).exists():
        return None
    require(
        Path(location).is_file(),
        f"{folder} is a packed dataset without its {INDEX_FILE}. Copy or pack it again.",
    )
    return storage.read_json(Path(location))


def _explain_bad_tar(stream: IO[bytes], name: str, error: Exception) -> str:
    head = os.pread(stream.fileno(), 512, 0)
    if head.startswith(b"PAR1"):
        return f"{name} is a Parquet file: give it to sslvit pack."
    if head[257:262] == b"ustar" or not head.strip(b"\0"):
        return f"Cannot read {name} as a WebDataset tar: {error}. Fetch it again."
    if extension(name) == "zip":
        return f"{name} is a zip archive. Unpack it, and give the folder."
    return f"{name} is not a tar. Give WebDataset tars, or images or their folder on this machine."


def _digest(arrays: Table) -> str:
    content = b"".join(arrays[name].tobytes() for name in _ARRAYS if name in arrays)
    return hashlib.sha256(content).hexdigest()


def _encode_texts(texts: list[str]) -> NDArray[np.bytes_]:
    return np.array([text.encode("utf-8", "surrogateescape") for text in texts], dtype=bytes)


def _decode_texts(array: Iterable[bytes]) -> list[str]:
    return [text.decode("utf-8", "surrogateescape") for text in array]
