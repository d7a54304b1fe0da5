"""How long a command has run. A time budget covers all of it, from before torch is imported."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_starts: list[float] = []


@contextmanager
def running() -> Iterator[None]:
    """Where these nest, the outermost counts."""
    _starts.append(time.monotonic())
    try:
        yield
    finally:
        _starts.pop()


def elapsed() -> float:
    """In seconds."""
    return time.monotonic() - _starts[0]
