"""The time since a command began, and the one timer that all cost estimates use."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import fmean

now = time.perf_counter
_starts: list[float] = []


@contextmanager
def running() -> Iterator[None]:
    """Start the command's clock, before torch is imported. If nested, the outermost counts."""
    _starts.append(now())
    try:
        yield
    finally:
        _starts.pop()


def elapsed() -> float:
    """Return the seconds since the command began."""
    return now() - _starts[0]


def ample_minutes(seconds: float) -> float:
    """Return a round budget in minutes for `seconds` of work, with a margin for varying speed."""
    minutes = 1.25 * seconds / 60
    return math.ceil(10 * minutes) / 10 if minutes < 5 else math.ceil(minutes)


def seconds_each(
    action: Callable[[], object],
    seconds: float = 0.0,
    warm_up: bool = True,
    agreed: Callable[[float], float] = float,
) -> float:
    """Return the mean duration of `action` in seconds. It must wait for its device to finish.

    Args:
        seconds: How long to keep repeating the action. It is timed at least once.
        warm_up: Whether a first call, which allocates and compiles, goes untimed.
        agreed: Maps this rank's duration to one that all ranks share, so that they stop together.
    """
    if warm_up:
        action()
    times: list[float] = []
    total = 0.0
    while not times or total < seconds:
        began = now()
        action()
        times.append(agreed(now() - began))
        total += times[-1]
    return fmean(times)
