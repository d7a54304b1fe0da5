"""Writes that appear whole or not at all, and JSON files that carry a format version."""

import errno
import hashlib
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sslvit.errors import InputError, require
from sslvit.runtime import faults

PARTIAL = ".sslvit-partial"
_UNSUPPORTED = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP}  # what some shared disks answer


@dataclass(frozen=True)
class Format:
    """A stored format. Raise `version` only together with a migration in its reader."""

    name: str
    version: int

    def stamp(self) -> dict[str, Any]:
        return {"format": self.name, "version": self.version}

    def check(self, stamp: dict[str, Any], path: Path | str) -> None:
        require(stamp.get("format") == self.name, f"{path} is not an {self.name} file.")
        require(
            stamp.get("version") in range(1, self.version + 1),
            f"{path} has format version {stamp.get('version')}, and this sslvit reads up to "
            f"{self.version}. Upgrade sslvit.",
        )

    def write(self, path: Path, content: dict[str, Any]) -> None:
        write_json(path, self.stamp() | content)

    def read(self, path: Path) -> dict[str, Any]:
        content = read_json(path)
        self.check(content, path)
        return content


def read_json(path: Path) -> dict[str, Any]:
    try:
        with faults.explained_paths():
            return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {path} ({error}). Restore it from a copy.") from None


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def write_text(path: Path, text: str) -> None:
    with new_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


def append_line(path: Path, line: str) -> None:
    try:
        with path.open("a", encoding="utf-8") as stream:
            stream.write(line + "\n")
        _flush(path)
    except OSError as error:
        raise faults.unwritten(path, error) from None


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot make the folder {path} ({error.strerror}). Choose another place."
        ) from None
    require(os.access(path, os.W_OK), f"Cannot write to {path}. Choose another place.")


def check_writable(path: Path) -> None:
    """Refuses an output file that could not be written, before the work that fills it."""
    require(not path.is_dir(), f"{path} is a folder. Give a file name.")
    make_folder(path.parent)


def check_unused(path: Path) -> None:
    require(
        not path.exists() or (path.is_dir() and not any(path.iterdir())),
        f"{path} already exists. Remove it or choose another place.",
    )


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yields a path to write, which replaces `path` once it is whole."""
    check_writable(path)
    partial = _hidden(path)
    try:
        yield partial
        _flush(partial)
        partial.replace(path)
    except OSError as error:
        raise faults.unwritten(path, error) from None
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a folder to fill, which becomes `path` once it is whole."""
    check_unused(path)
    path = path.resolve()
    require(
        path != Path.cwd() and not path.is_mount(),
        f"{path} cannot be replaced in one step. Name a new folder inside it.",
    )
    make_folder(path.parent)
    partial = path.with_name(f".{path.name}{PARTIAL}")
    lock = partial.with_name(f"{partial.name}.lock")
    with exclusive(lock, f"Another process is writing {path}. Wait for it to finish."):
        try:
            shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
            partial.mkdir()
            yield partial
            for written in (*partial.rglob("*"), partial):
                _flush(written)
            partial.replace(path)
            _flush(path.parent)
        except OSError as error:
            raise faults.unwritten(path, error) from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            lock.unlink(missing_ok=True)


def link(path: Path, name: str, or_copy: bool) -> None:
    """Points `path` at its neighbour `name` in one step, on a disk that has links."""
    partial = path.with_name(f".{path.name}.link")
    try:
        partial.unlink(missing_ok=True)
        try:
            partial.symlink_to(name)
        except OSError as error:
            if error.errno not in _UNSUPPORTED | {errno.EPERM, errno.EACCES}:
                raise
            if not or_copy:
                return
            partial = _hidden(path)
            shutil.copytree(path.with_name(name), partial, copy_function=shutil.copyfile)
        if path.is_dir() and not path.is_symlink():  # copying a run also turns links into folders
            remove_folder(path)
        partial.replace(path)
    except OSError as error:
        raise faults.unwritten(path, error) from None


def remove_folder(path: Path) -> None:
    """Renames first, so that a kill cannot leave half a folder under its real name.

    NFS keeps a file for as long as anyone reads it. What stays is for `remove_leftovers`.
    """
    shutil.rmtree(path.replace(_hidden(path)), ignore_errors=True)


def remove_leftovers(folder: Path, name: str = "") -> None:
    """Of killed writers of names that start so. Nobody else may be writing those."""
    partial = f".{name}*{PARTIAL}"
    for leftover in (*folder.glob(partial), *folder.glob(f"{partial}.lock")):
        shutil.rmtree(leftover, ignore_errors=True)
        with suppress(OSError):
            leftover.unlink()


@contextmanager
def locked(path: Path, patience: float = -1) -> Iterator[None]:
    """Holds a lock that the system frees when the process ends, however it ends.

    On a disk without locks, one in the temporary folder serves this machine's processes.
    """
    lock = FileLock(path, timeout=patience)
    try:
        lock.acquire()
    except (OSError, NotImplementedError) as error:
        if isinstance(error, OSError) and error.errno not in _UNSUPPORTED:
            raise
        name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
        lock = FileLock(Path(tempfile.gettempdir(), f"sslvit-{os.getuid()}-{name}.lock"), patience)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def exclusive(path: Path, refusal: str, patience: float = 0.0) -> Iterator[None]:
    with ExitStack() as held:
        try:
            held.enter_context(locked(path, patience))
        except Timeout:
            raise InputError(refusal) from None
        yield


def _hidden(path: Path) -> Path:
    """A name beside `path` that no other process or machine will choose."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL}")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
