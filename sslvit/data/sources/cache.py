"""The cache: uncompressed copies of remote or gzipped shards, shared by a machine's processes.

Files of records, such as features, count towards the same limit. The least recently used files
are evicted first. One that is being read stays readable, even if it is removed.
"""

import gzip
import hashlib
import os
import socket
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from filelock import Timeout

from sslvit.data.sources import remote
from sslvit.errors import InputError, RunError, require
from sslvit.runtime import storage

RECORDS = ".features", ".hashes"  # the suffixes of files of records
_DEFAULT_GB = "50"


def home() -> Path:
    general = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "sslvit"
    return Path(os.environ.get("SSLVIT_CACHE") or general).expanduser()


def folder() -> Path:
    """Return the folder of all files that count towards the limit."""
    return home() / "shards"


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn a failure to keep `name` in the cache into a message that says what to do."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Could not put {name} in the cache {home()}: {error.strerror}. Set SSLVIT_CACHE to a "
            "folder that you can write to. If its disk is full, free some space or lower "
            "SSLVIT_CACHE_GB."
        ) from None


def limit() -> int:
    """Return the cache's capacity in bytes."""
    text = os.environ.get("SSLVIT_CACHE_GB") or _DEFAULT_GB
    try:
        return int(float(text) * 1e9)
    except (ValueError, OverflowError):
        raise InputError(f"SSLVIT_CACHE_GB must be a number of gigabytes, not {text!r}.") from None


def is_gzipped(location: str) -> bool:
    return remote.has_suffix(location, (".gz", ".tgz"))


def is_needed(location: str) -> bool:
    return remote.is_url(location) or is_gzipped(location)


@dataclass(frozen=True)
class File:
    """A local or remote file, which `open` reads through the cache if need be."""

    location: str
    version: str  # changes with the content
    size: int | None  # in bytes as stored, if known
    room: int  # the bytes that it takes once unpacked, or a guess; 0 if unknown
    versioned: bool = True  # false if its server gives no ETag or date for `version`

    def open(self) -> IO[bytes]:
        if not is_needed(self.location):
            return Path(self.location).open("rb", buffering=0)
        with suppress(OSError):
            return _open_and_mark(self._copy)
        with explained(remote.redact(self.location)):
            folder().mkdir(parents=True, exist_ok=True)
            with storage.locked(self._copy.with_suffix(".lock")):
                with suppress(OSError):  # another process has fetched it meanwhile
                    return _open_and_mark(self._copy)
                self._fetch()
                return _open_and_mark(self._copy)

    def fetch(self) -> None:
        self.open().close()

    def keep(self) -> bool:
        """Mark the copy as in use, or return False if it has yet to be fetched."""
        if not is_needed(self.location):
            return True
        try:
            _open_and_mark(self._copy).close()
        except OSError:
            return False
        return True

    def forget(self) -> None:
        """Remove any copy, so that the next `open` fetches it again."""
        if is_needed(self.location):
            with explained(remote.redact(self.location)):
                self._copy.unlink(missing_ok=True)

    @property
    def _copy(self) -> Path:
        identity = os.fsencode(f"{self.location} {self.version}")
        return folder() / f"{hashlib.sha256(identity).hexdigest()}.tar"

    def _fetch(self) -> None:
        name = remote.redact(self.location)
        url = remote.is_url(self.location)
        gzipped = is_gzipped(self.location)
        # By machine, since on a disk without locks two of them may fetch it at once.
        reserved, download, unpacking = (
            self._copy.with_suffix(f".{socket.gethostname()}.{stage}")
            for stage in ("reserved", "download", "unpacking")
        )
        needed = self.room + ((self.size or 0) if url and gzipped else 0)
        require(
            needed <= limit(),
            f"{name} needs {needed / 1e9:.2g} GB, more than the cache has. Raise SSLVIT_CACHE_GB.",
        )
        try:
            _reserve(reserved, needed)
            if url:
                remote.download(self.location, download, self.size, limit())
            if gzipped:
                _gunzip(download if url else Path(self.location), unpacking, name)
            fetched = unpacking if gzipped else download
            if not self.room:  # its size is known only now
                _reserve(reserved, min(fetched.stat().st_size, limit()))
            with storage.locked(reserved.parent / "room.lock"):
                fetched.replace(self._copy)
                reserved.unlink(missing_ok=True)
        finally:
            for path in (reserved, download, unpacking):
                path.unlink(missing_ok=True)


def largest_file() -> int:
    """Return the most bytes for a file of records. The rest is for the shards that they need."""
    return limit() // 2


def open_record_file(name: str, size: int, header: bytes) -> IO[bytes] | None:
    """Open a file of that size to read and write, new or as it was left, and write its header.

    Returns None if it is too large for the cache, and raises OSError if that cannot be written.
    """
    path = folder() / name
    if size > largest_file():
        return None
    folder().mkdir(parents=True, exist_ok=True)
    with storage.locked(folder() / "room.lock"):
        if not (path.exists() or _make_room(size)):
            return None
        # Never emptied or replaced: without locks, another machine may be filling it already.
        path.touch()
        os.truncate(path, size)
    with path.open("r+b") as stream:
        stream.write(header)
    return path.open("r+b", buffering=0)


def mark_used(stream: IO[bytes]) -> None:
    """Make an open file the last to be evicted."""
    with suppress(OSError):  # another user's file, or a read-only disk
        os.utime(stream.fileno())


def _open_and_mark(copy: Path) -> IO[bytes]:
    stream = copy.open("rb", buffering=0)
    mark_used(stream)
    return stream


def _reserve(reserved: Path, needed: int) -> None:
    """Wait until `needed` bytes are free, and hold them with a sparse file of that size."""
    while True:
        with storage.locked(reserved.parent / "room.lock"):
            reserved.unlink(missing_ok=True)  # left by a process that was killed
            if _make_room(needed):
                with reserved.open("wb") as stream:
                    stream.truncate(needed)
                return
        time.sleep(0.1)  # the rest of the cache is being filled by other processes


def _make_room(needed: int) -> bool:
    """Evict files until `needed` more bytes fit, and return whether they do. Hold `room.lock`."""
    stats = {}
    for path in folder().iterdir():
        if path.suffix in (".tar", ".reserved", *RECORDS):
            with suppress(FileNotFoundError):
                stats[path] = path.stat()
    excess = sum(status.st_size for status in stats.values()) + needed - limit()
    for path in sorted(stats, key=lambda path: stats[path].st_mtime_ns):
        if excess <= 0:
            break
        with suppress(Timeout):  # it is being fetched
            _evict(path)
            excess -= stats[path].st_size
    return excess <= 0


def _evict(path: Path) -> None:
    if path.suffix in RECORDS:
        path.unlink(missing_ok=True)
        return
    with storage.locked(path.with_name(f"{path.name.partition('.')[0]}.lock"), patience=0):
        for stale in (path, path.with_suffix(".download"), path.with_suffix(".unpacking")):
            stale.unlink(missing_ok=True)


def _gunzip(source: Path, target: Path, name: str) -> None:
    try:
        with gzip.open(source) as packed, target.open("wb") as plain:
            while chunk := packed.read(1 << 20):
                require(
                    plain.tell() + len(chunk) <= limit(),
                    f"{name} unpacks to more than the cache has. Raise SSLVIT_CACHE_GB.",
                )
                plain.write(chunk)
    except (gzip.BadGzipFile, EOFError, zlib.error, FileNotFoundError) as error:
        raise InputError(f"{name} is cut, damaged or gone ({error}). Fetch it again.") from None
