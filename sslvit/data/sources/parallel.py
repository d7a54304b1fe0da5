"""Threads and worker processes that do not outlast an error or a signal."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from sslvit.errors import RunError
from sslvit.runtime import faults, workers

T = TypeVar("T")
R = TypeVar("R")
Job = tuple[Callable[..., R], tuple[Any, ...], dict[str, Any]]  # as joblib's `delayed` makes it


def in_threads(function: Callable[[T], R], items: Iterable[T], threads: int = 16) -> list[R]:
    """Returns the function's result for each item, or raises the first item's error.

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
def in_processes(jobs: Iterable[Job[R]], count: int) -> Iterator[Iterator[R]]:
    """Yields the jobs' results in order. With a `count` of 1, this process does them itself."""
    if count <= 1:
        yield map(_do, jobs)
        return
    try:
        with workers.pool(_do, count) as pool:
            yield pool.map(jobs, ahead=2)
    except faults.WorkerDied:
        raise RunError(
            "A worker process died, usually for lack of memory. Free some, or allow fewer "
            "workers by putting LOKY_MAX_CPU_COUNT=2 before the command."
        ) from None


def _do(job: Job[R]) -> R:
    function, arguments, keywords = job
    return function(*arguments, **keywords)
