"""Partials: the hidden names under which files and folders are written, and their cleanup.

A name holds its writer's machine and process id. So a later writer can tell whether it is still
in use, also on a disk without locks.
"""

import functools
import hashlib
import os
import re
import secrets
import shutil
import socket
import time
from contextlib import suppress
from pathlib import Path

import psutil

SUFFIX = ".sslvit-partial"
_NAME = re.compile(r"\.(?P<name>.+)\.(?P<machine>[0-9a-f]{8})-(?P<pid>\d+)-[0-9a-f]+", re.DOTALL)
_ABANDONED_SECONDS = 24 * 3600  # without a write, where the writer cannot be looked for
_MANY_FILES = 1000
_listed_once: set[Path] = set()  # folders with too many files to be listed before every write


def beside(path: Path) -> Path:
    """Return a partial for `path` that no other process will choose, and remove abandoned ones."""
    _remove_abandoned(path)
    return _unique_name(path)


def remove(partial: Path) -> None:
    """Remove a file, link or folder as far as possible. NFS keeps a file while anyone reads it."""
    shutil.rmtree(partial, ignore_errors=True)
    with suppress(OSError):
        partial.unlink()


def remove_all_of(path: Path) -> None:
    """Remove the partials of `path` from every machine. The caller must hold its lock."""
    for partial in _list_partials(path.parent):
        if (writer := _parse_name(partial)) and writer["name"] == path.name:
            _discard(partial, path)


def _unique_name(path: Path) -> Path:
    writer = f"{_machine_tag()}-{os.getpid()}-{secrets.token_hex(4)}"
    return path.with_name(f".{path.name}.{writer}{SUFFIX}")


def _remove_abandoned(path: Path) -> None:
    """Remove what killed writers left in the folder of `path`, whatever they were writing."""
    if path.parent in _listed_once:
        return
    anonymous = re.compile(rf"\.{re.escape(path.name)}(\.[0-9a-f]+)?{re.escape(SUFFIX)}")
    for partial in _list_partials(path.parent):
        writer = _parse_name(partial)
        with suppress(OSError):  # its writer or another sweeper was faster
            if writer is None:  # from a release whose names held no writer
                abandoned = bool(anonymous.fullmatch(partial.name))
            elif writer["machine"] == _machine_tag():
                abandoned = not _is_running(int(writer["pid"]))
            else:
                written = max(each.lstat().st_mtime for each in (partial, *partial.rglob("*")))
                abandoned = time.time() - written > _ABANDONED_SECONDS
            if abandoned:
                _discard(partial, path)


def _discard(partial: Path, path: Path) -> None:
    """Rename and then remove, so that a writer that is alive cannot publish half a folder."""
    with suppress(OSError):
        remove(partial.replace(_unique_name(path)))


def _list_partials(folder: Path) -> list[Path]:
    try:
        names = os.listdir(folder)  # noqa: PTH208 (a Path for each file is slow)
    except OSError:
        return []
    if len(names) > _MANY_FILES:
        _listed_once.add(folder)
    return [folder / name for name in names if name.endswith(SUFFIX)]


def _parse_name(partial: Path) -> re.Match[str] | None:
    return _NAME.fullmatch(partial.name.removesuffix(SUFFIX))


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return psutil.pid_exists(pid)  # the system may hide other users' processes


@functools.cache
def _machine_tag() -> str:
    """Return a tag that processes share only if they see each other's ids, unlike containers."""
    parts = [socket.gethostname()]
    with suppress(OSError):  # only Linux has them
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        parts.append(str(Path("/proc/self/ns/pid").readlink()))
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]
