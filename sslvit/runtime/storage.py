"""Writes that appear whole or not at all, and JSON files that carry a format version."""

import errno
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sslvit.errors import InputError, RunError, require
from sslvit.runtime import faults, partials

_UNSUPPORTED = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP}  # what some shared disks answer

Json = dict[str, Any]  # an object in a JSON file, ours or another program's


@dataclass(frozen=True)
class Format:
    """A stored format. Raise `version` only together with a migration in its reader."""

    name: str
    version: int

    def stamp(self) -> Json:
        return {"format": self.name, "version": self.version}

    def check(self, stamp: Json, path: Path | str) -> None:
        require(stamp.get("format") == self.name, f"{path} is not an {self.name} file.")
        require(
            stamp.get("version") in range(1, self.version + 1),
            f"{path} has format version {stamp.get('version')}, and this sslvit reads up to "
            f"{self.version}. Upgrade sslvit.",
        )

    def write(self, path: Path, content: Json) -> None:
        write_json(path, self.stamp() | content)

    def read(self, path: Path) -> Json:
        content = read_json(path)
        self.check(content, path)
        return content


def read_json(path: Path) -> Json:
    try:
        with faults.explained_paths():
            return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {path} ({error}). Restore it from a copy.") from None


def write_json(path: Path, content: Json) -> None:
    write_text(path, as_json(content))


def as_json(content: Json) -> str:
    return json.dumps(content, indent=2) + "\n"


def write_text(path: Path, text: str) -> None:
    with new_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


def append_line(path: Path, line: str) -> None:
    try:
        with path.open("a", encoding="utf-8") as stream:
            stream.write(line + "\n")
        _flush(path)
    except OSError as error:
        raise faults.write_error(path, error) from None


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot make the folder {path} ({error.strerror}). Choose another place."
        ) from None
    require(os.access(path, os.W_OK), f"Cannot write to {path}. Choose another place.")


def check_writable(path: Path) -> None:
    """Refuse an output file that could not be written, before the work that fills it."""
    require(not path.is_dir(), f"{path} is a folder. Give a file name.")
    make_folder(path.parent)


def check_unused(path: Path) -> None:
    require(
        not path.exists() or (path.is_dir() and not any(path.iterdir())),
        f"{path} already exists. Remove it or choose another place.",
    )


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` once it is whole."""
    check_writable(path)
    partial = partials.beside(path)
    try:
        yield partial
        _flush(partial)
        partial.replace(path)
    except OSError as error:
        raise faults.write_error(path, error) from None
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder to fill, which becomes `path` once it is whole."""
    check_unused(path)
    path = path.resolve()
    require(
        path != Path.cwd() and not path.is_mount(),
        f"{path} cannot be replaced in one step. Name a new folder inside it.",
    )
    make_folder(path.parent)
    lock = path.with_name(f".{path.name}{partials.SUFFIX}.lock")
    busy = f"Another process is writing {path}. Wait for it to finish."
    with exclusive(lock, busy) as on_all_machines, ExitStack() as cleanup:
        cleanup.callback(partials.remove, partial := partials.beside(path))
        try:
            try:
                if on_all_machines:
                    partials.remove_all_of(path)
                partial.mkdir()
                cleanup.callback(os.close, made := os.open(partial, os.O_RDONLY))
                yield partial
                for written in (*partial.rglob("*"), partial):
                    _flush(written)
            finally:
                lock.unlink(missing_ok=True)  # now, for after the rename no repeat would do it
            # Some disks' locks only seem to keep other machines out.
            if not os.path.samestat(os.fstat(made), partial.stat()):
                raise RunError(f"Another process removed the unfinished {path}. Run again.")
            partial.replace(path)
            _flush(path.parent)
        except OSError as error:
            raise faults.write_error(path, error) from None


def link(path: Path, name: str, or_copy: bool) -> None:
    """Link `path` atomically to its sibling `name`. Without links, copy only if `or_copy`."""
    partial = partials.beside(path)
    try:
        try:
            partial.symlink_to(name)
        except OSError as error:
            if error.errno not in _UNSUPPORTED | {errno.EPERM, errno.EACCES}:
                raise
            if not or_copy:
                return
            shutil.copytree(path.with_name(name), partial, copy_function=shutil.copyfile)
        if path.is_dir() and not path.is_symlink():  # copying a run also turns links into folders
            remove_folder(path)
        partial.replace(path)
    except OSError as error:
        raise faults.write_error(path, error) from None
    finally:
        partials.remove(partial)


def remove_folder(path: Path) -> None:
    """Rename and then remove a folder, so that a kill cannot leave half of it under its name.

    NFS keeps a file for as long as anyone reads it. What stays is for `remove_leftovers`.
    """
    partials.remove(path.replace(partials.beside(path)))


def remove_leftovers(folder: Path, name: str = "") -> None:
    """Remove the partials of all names that start with `name`. Nobody else may be writing them."""
    partial = f".{name}*{partials.SUFFIX}"
    for leftover in (*folder.glob(partial), *folder.glob(f"{partial}.lock")):
        partials.remove(leftover)


@contextmanager
def locked(path: Path, patience: float = -1) -> Iterator[bool]:
    """Hold a lock that the system frees when the process ends, and yield whether it is the disk's.

    On a disk without locks, one in the temporary folder serves this machine's processes.
    `patience` is the timeout in seconds, or -1 for none.
    """
    lock = on_disk = FileLock(path, timeout=patience)
    try:
        lock.acquire()
    except (OSError, NotImplementedError) as error:
        if isinstance(error, OSError) and error.errno not in _UNSUPPORTED:
            raise
        name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
        lock = FileLock(Path(tempfile.gettempdir(), f"sslvit-{os.getuid()}-{name}.lock"), patience)
        lock.acquire()
    try:
        yield lock is on_disk
    finally:
        lock.release()


@contextmanager
def exclusive(path: Path, refusal: str, patience: float = 0.0) -> Iterator[bool]:
    """Hold a lock as `locked` does, or raise `InputError(refusal)` if another process keeps it."""
    with ExitStack() as held:
        try:
            on_disk = held.enter_context(locked(path, patience))
        except Timeout:
            raise InputError(refusal) from None
        yield on_disk


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
