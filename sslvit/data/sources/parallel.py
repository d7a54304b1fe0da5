"""Threads and worker processes that do not outlast an error or a signal."""

import operator
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import TypeVar

from sslvit.errors import InputError, RunError
from sslvit.runtime import faults, workers

T = TypeVar("T")
R = TypeVar("R")
_MAX_FETCHES = 4  # at once, in each process


def in_threads(function: Callable[[T], R], items: Iterable[T], threads: int = 16) -> list[R]:
    """Return the function's result for each item, or raise the first item's error.

    A ThreadPoolExecutor would hold up the exit until a stalled server had answered. The pool of
    `multiprocessing` has semaphores, which a kill leaks where processes are spawned.
    """
    waiting = deque((item, Future[R]()) for item in items)
    results = [result for _, result in waiting]

    def work() -> None:
        with suppress(IndexError):  # none is left
            while True:
                item, result = waiting.popleft()
                try:
                    result.set_result(function(item))
                except BaseException as error:
                    result.set_exception(error)

    try:
        for _ in range(min(max(threads, 1), len(results))):
            threading.Thread(target=work, daemon=True).start()
        return [result.result() for result in results]
    finally:
        waiting.clear()


@contextmanager
def in_processes(jobs: Iterable[Callable[[], R]], count: int) -> Iterator[Iterator[R]]:
    """Yield the jobs' results in order. With a `count` of 1, this process runs them itself."""
    if count <= 1:
        yield map(operator.call, jobs)
        return
    try:
        with workers.pool(operator.call, count) as pool:
            yield pool.map(jobs, ahead=2)
    except faults.WorkerDied:
        raise RunError(
            "A worker process died, usually for lack of memory. Free some, or allow fewer "
            "workers by putting LOKY_MAX_CPU_COUNT=2 before the command."
        ) from None


class Prefetcher:
    def __init__(self) -> None:
        self._running: set[tuple[int, int]] = set()  # with the process, since a worker gets a copy

    def start(self, shard: int, fetch: Callable[[], object]) -> None:
        """Run `fetch` in a thread, unless that shard or too many others are being fetched."""
        job = os.getpid(), shard
        ours = [running for running in list(self._running) if running[0] == job[0]]
        if job not in ours and len(ours) < _MAX_FETCHES:
            self._running.add(job)
            threading.Thread(
                name="prefetch", target=self._run, args=(job, fetch), daemon=True
            ).start()

    def _run(self, job: tuple[int, int], fetch: Callable[[], object]) -> None:
        with suppress(InputError, RunError):  # the read will fail too, and report it
            fetch()
        self._running.discard(job)
