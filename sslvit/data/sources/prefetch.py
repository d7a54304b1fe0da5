"""Fetching in the background, a few files at a time."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

from sslvit.errors import InputError, RunError

_AT_ONCE = 4  # per process


class Prefetcher:
    def __init__(self) -> None:
        self._running: set[tuple[int, int]] = set()  # with the process, since a worker gets a copy

    def start(self, shard: int, fetch: Callable[[], object]) -> None:
        """Does nothing if that shard, or too many, are on their way."""
        job = os.getpid(), shard
        ours = [running for running in list(self._running) if running[0] == job[0]]
        if job not in ours and len(ours) < _AT_ONCE:
            self._running.add(job)
            threading.Thread(target=self._run, args=(job, fetch), daemon=True).start()

    def _run(self, job: tuple[int, int], fetch: Callable[[], object]) -> None:
        with suppress(InputError, RunError):  # the read will meet it again, and report it
            fetch()
        self._running.discard(job)
