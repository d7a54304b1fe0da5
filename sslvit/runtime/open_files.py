"""The system's limit on the files that one process may have open."""

import resource
from contextlib import suppress

import psutil

_WANTED = 8192  # macOS refuses much more, whatever its hard limit says
_SPARE = 32  # for data, logs and checkpoints


def room_for_workers(wanted: int) -> int:
    """Raises the soft limit, and returns how many of the `wanted` workers fit under it.

    Each takes one file. Half of the room is kept, since scoring starts its own during training.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return wanted
    if soft < (raised := _WANTED if hard == resource.RLIM_INFINITY else min(hard, _WANTED)):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
            soft = raised
    room = (soft - psutil.Process().num_fds() - _SPARE) // 2
    return min(wanted, max(room, 1))
