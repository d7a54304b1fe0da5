"""Turns the libraries' words for a machine's failures into messages that name the cure."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from sslvit.errors import InputError, RunError

_UNDECODED_BYTE = "[\udc80-\udcff]"  # as Python holds it in a file name
OUT_OF_FILES = (errno.EMFILE, errno.ENFILE)
_PATH_CURES = {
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


class WorkerDied(RuntimeError):
    """A worker process ended before it had answered."""


@contextmanager
def explained(for_memory: str = _IN_TRAINING) -> Iterator[None]:
    try:
        with explained_paths():
            yield
    except (RuntimeError, MemoryError) as error:
        text = "out of memory" if isinstance(error, MemoryError) else str(error)
        causes = {"out of memory|can't allocate memory": f"Out of memory. {for_memory}"} | _CAUSES
        cause = next((cause for sign, cause in causes.items() if re.search(sign, text)), None)
        if cause is None:
            raise
        raise RunError(f"{cause}\n({text.strip()[:2000]})") from None


@contextmanager
def explained_paths() -> Iterator[None]:
    """Any look at a path may fail so, even `exists`."""
    try:
        yield
    except UnicodeEncodeError as error:
        if not re.match(_UNDECODED_BYTE, error.object[error.start]):
            raise
        raise _not_utf8(error.object[max(error.start - 200, 0) : error.end + 200]) from None
    except OSError as error:
        if error.errno in OUT_OF_FILES:
            raise _out_of_files() from None
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise unwritten(error.filename or "a file", error) from None
        if error.errno not in _PATH_CURES or error.filename is None:
            raise
        cure = _PATH_CURES[error.errno]
        raise InputError(f"Cannot use {error.filename}: {error.strerror}. {cure}") from None


def unwritten(path: object, error: OSError) -> RunError:
    if error.errno in OUT_OF_FILES:
        return _out_of_files()
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    cure = "Free some space" if full else "Mend that"
    return RunError(f"Could not write {path}: {error.strerror or error}. {cure} and run again.")


def no_worker(error: OSError) -> RunError:
    if error.errno in OUT_OF_FILES:
        return _out_of_files()
    return RunError(
        f"Could not start a worker process: {error.strerror}. Free some memory, or raise the "
        "limit on processes (ulimit -u)."
    )


def _out_of_files() -> RunError:
    return RunError("Too many files are open. Raise the limit (ulimit -n) and run again.")


def check_utf8(path: object) -> None:
    """For paths that go to safetensors or into YAML, which take no others."""
    if re.search(_UNDECODED_BYTE, str(path)):
        raise _not_utf8(str(path))


def _not_utf8(path: str) -> InputError:
    shown = os.fsencode(path).decode(errors="backslashreplace")
    return InputError(
        f"{shown} is not valid UTF-8, which paths of models and in settings must be. Rename it."
    )
