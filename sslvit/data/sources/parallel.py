"""Threads and worker processes that do not outlast an error or a signal."""

import signal
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing import resource_tracker
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

from joblib import Parallel

from sslvit.runtime import interrupts

T = TypeVar("T")
R = TypeVar("R")


def in_threads(function: Callable[[T], R], items: Iterable[T], threads: int = 16) -> list[R]:
    """A ThreadPoolExecutor would hold up the exit until a stalled server had answered."""
    items = list(items)
    with ThreadPool(max(1, min(threads, len(items)))) as pool:
        return list(pool.imap(function, items))


@contextmanager
def in_processes(jobs: Iterable[Any], workers: int) -> Iterator[Iterator[Any]]:
    """The results of joblib's `delayed` jobs, in order. Leaving early kills the workers."""
    resource_tracker.ensure_running()  # now, because starting it unblocks signals
    with ExitStack() as cleanup:
        # Ctrl-C reaches the workers too, and each would print a traceback.
        with interrupts.signals_postponed(blocked_in_children=[signal.SIGINT]):
            results = Parallel(workers, return_as="generator", batch_size=1)(jobs)
            cleanup.callback(_abandon, results)
        yield results


def _abandon(results: Generator[Any, None, None]) -> None:
    with (
        interrupts.signals_postponed(),
        warnings.catch_warnings(action="ignore"),
    ):  # of unused results
        results.close()
