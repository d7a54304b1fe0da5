"""Batches that run side by side on a CPU, each on its own share of the threads."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")


@contextmanager
def side_by_side(
    function: Callable[[T], R], batches: Iterable[T], most: int
) -> Iterator[Iterator[R]]:
    """Yield the results in order, of up to `most` batches at once, and read one more ahead.

    Each batch gets its own share of the CPU's threads, because threads that share a batch wait for
    the slowest after every operation, and for each decoded image.
    """
    threads = torch.get_num_threads()
    share = math.ceil(threads / max(most, 1))
    if (at_once := threads // share) == 1:
        yield map(function, batches)
        return
    pool = ThreadPoolExecutor(at_once, initializer=torch.set_num_threads, initargs=(share,))

    def results() -> Iterator[R]:
        pending = deque[Future[R]]()
        for batch in batches:
            pending.append(pool.submit(function, batch))
            if len(pending) > at_once:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)

    torch.set_num_threads(share)
    try:
        yield results()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
