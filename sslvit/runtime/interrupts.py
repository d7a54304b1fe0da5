"""Ctrl-C and the other signals that ask work to stop."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from sslvit.errors import Interrupted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@contextmanager
def handling_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Send the stop signals to `handler` inside the block, if this is the main thread."""
    before = {}
    try:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                before[number] = signal.signal(number, handler)
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


@contextmanager
def interruptible() -> Iterator[None]:
    """Raise `Interrupted` on a stop signal, so that workers and partial files are cleaned up."""
    received: list[int] = []
    report_unraisable = sys.unraisablehook

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        if not isinstance(sys.exception(), Interrupted):  # or it would cut the cleanup short
            raise Interrupted(number)

    def send_again(dropped: Any) -> None:
        """Resend a signal whose `Interrupted` arose in a finalizer, where Python drops it."""
        if isinstance(dropped.exc_value, Interrupted):
            timer = threading.Timer(0.05, os.kill, [os.getpid(), dropped.exc_value.signal])
            timer.daemon = True
            timer.start()
        else:
            report_unraisable(dropped)

    sys.unraisablehook = send_again
    try:
        with handling_signals(interrupt):
            yield
    except Exception:
        if received:  # a library has made an error of its own out of it
            raise Interrupted(received[0]) from None
        raise
    finally:
        sys.unraisablehook = report_unraisable


@contextmanager
def signals_postponed(blocked_in_children: Iterable[int] = ()) -> Iterator[None]:
    """Hold stop signals until the block ends, since a half-started worker cannot be ended."""
    received: list[int] = []
    try:
        with handling_signals(lambda number, _: received.append(number)):
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, blocked_in_children)
            try:
                yield
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    finally:
        if received:
            signal.raise_signal(received[0])
