"""Failures of the machine, such as a full disk, turned into messages that say what to do."""

import errno
import os
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from sslvit.errors import InputError, RunError

_UNDECODED_BYTE = "[\udc80-\udcff]"  # as Python holds it in a file name
OUT_OF_FILES = (errno.EMFILE, errno.ENFILE)
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_PATH_ADVICE = {
    errno.EACCES: "Ask its owner for access, or choose another place.",
    errno.EPERM: "Ask its owner for access, or choose another place.",
    errno.EROFS: "Choose another place.",
    errno.ENAMETOOLONG: "Check the path.",
}
_IN_TRAINING = (
    "Lower train.micro_batch_size, or set train.gradient_checkpointing=true or train.fsdp=true."
)
_FEWER_WORKERS = "Lower data.workers or --workers."
_CAUSES = {
    r"worker \d+ ended without an answer": (
        f"A loader process died, usually for lack of memory. {_FEWER_WORKERS}"
    ),
    r"can't start new thread": f"The system allows no more threads (ulimit -u). {_FEWER_WORKERS}",
    r"connectFullMesh|Unable to find address for": (
        "The machines of this run cannot reach each other by their host names. Name the network "
        "interface that joins them in GLOO_SOCKET_IFNAME."
    ),
    r"Connection (closed|reset) by peer|Timed out waiting|NCCL|[Gg]loo": (
        "Lost contact with another process of this run. Its own output should say why."
    ),
}
_WANTED_FILES = 8192  # macOS refuses much more, whatever its hard limit says
_SPARE_FILES = 32  # for data, logs and checkpoints


class WorkerDied(RuntimeError):
    """A worker process ended before it had answered."""


@contextmanager
def explained(for_memory: str = _IN_TRAINING) -> Iterator[None]:
    """Explain failures of memory, workers, ranks and paths. `for_memory` says how to use less."""
    try:
        with explained_paths():
            yield
    except (RuntimeError, MemoryError) as error:
        text = "out of memory" if isinstance(error, MemoryError) else str(error)
        causes = {"out of memory|can't allocate memory": f"Out of memory. {for_memory}"} | _CAUSES
        cause = next((cause for regex, cause in causes.items() if re.search(regex, text)), None)
        if cause is None:
            raise
        raise RunError(f"{cause}\n({text.strip()[:2000]})") from None


@contextmanager
def explained_paths() -> Iterator[None]:
    """Explain the errors that any use of a path may raise, even `exists`."""
    try:
        yield
    except UnicodeEncodeError as error:
        if not re.match(_UNDECODED_BYTE, error.object[error.start]):
            raise
        raise _not_utf8(error.object[max(error.start - 200, 0) : error.end + 200]) from None
    except OSError as error:
        if error.errno in OUT_OF_FILES + _DISK_FULL:
            raise write_error(error.filename or "a file", error) from None
        if error.errno not in _PATH_ADVICE or error.filename is None:
            raise
        advice = _PATH_ADVICE[error.errno]
        raise InputError(f"Cannot use {error.filename}: {error.strerror}. {advice}") from None


def write_error(path: object, error: OSError) -> RunError:
    if error.errno in OUT_OF_FILES:
        return _out_of_files()
    advice = "Free some space" if error.errno in _DISK_FULL else "Fix that"
    return RunError(f"Could not write {path}: {error.strerror or error}. {advice} and run again.")


def worker_start_error(error: OSError) -> RunError:
    if error.errno in OUT_OF_FILES:
        return _out_of_files()
    return RunError(
        f"Could not start a worker process: {error.strerror}. Free some memory, or raise the "
        "limit on processes (ulimit -u)."
    )


def _out_of_files() -> RunError:
    return RunError("Too many files are open. Raise the limit (ulimit -n) and run again.")


def check_utf8(path: object) -> None:
    """Refuse a path that is not valid UTF-8, as safetensors and YAML need it to be."""
    if re.search(_UNDECODED_BYTE, str(path)):
        raise _not_utf8(str(path))


def _not_utf8(path: str) -> InputError:
    shown = os.fsencode(path).decode(errors="backslashreplace")
    return InputError(
        f"{shown} is not valid UTF-8, which paths of models and in settings must be. Rename it."
    )


def room_for_workers(wanted: int) -> int:
    """Raise the soft limit on open files, and return how many of the `wanted` workers fit.

    Each takes one file. Half of the room is kept, since scoring starts its own during training.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return wanted
    raised = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_FILES)
    if soft < raised:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
            soft = raised
    room = (soft - psutil.Process().num_fds() - _SPARE_FILES) // 2
    return min(wanted, max(room, 1))
