"""Stopping all ranks at one point: on a signal, or when one of them cannot get its data."""

import signal
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

from sslvit.data.loading.loader import STOP_SIGNALS, Batch
from sslvit.errors import InputError, RunError, Stopped
from sslvit.runtime import distributed

_NO_DATA = 1000  # above any signal's number


class _Woken(BaseException):
    pass


class StopRequests:
    """While it is entered, signals are noted, and obeyed before the next micro-batch."""

    def __init__(self) -> None:
        self._received, self._waiting, self._handlers = 0, False, dict[int, Any]()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: object) -> None:
        self._received = number
        if self._waiting:  # for data, which may take minutes
            self._waiting = False
            raise _Woken

    def guard(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """The same batches, until every rank raises an error in place of the same one."""
        while True:
            batch, failure = {}, None
            with suppress(_Woken):
                try:
                    self._waiting = True
                    batch = {} if self._received else next(batches)
                except (InputError, RunError) as error:
                    failure = error
                finally:
                    self._waiting = False
            reason = distributed.meet(_NO_DATA if failure else self._received)
            if reason == _NO_DATA:
                raise failure or RunError(
                    "Another process could not read its data: see its output."
                )
            if reason:
                raise Stopped(signal.Signals(reason))
            yield batch
