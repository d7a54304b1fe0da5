"""Stopping all ranks at one point: on a signal, or when one of them cannot get its data."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Self

from sslvit.data.loading.loader import Batch
from sslvit.errors import InputError, Interrupted, RunError, Stopped
from sslvit.runtime import distributed, interrupts

_NO_DATA = 1000  # above any signal's number
_FAILED_ELSEWHERE = "Another process could not read its data: see its output."


class StopRequests:
    """A context in which stop signals are recorded, and obeyed before the next micro-batch."""

    def __init__(self) -> None:
        self._received = 0
        self._waiting = False
        self._handlers = ExitStack()

    def __enter__(self) -> Self:
        self._handlers.enter_context(interrupts.handling_signals(self._record))
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        self._handlers.close()
        # No micro-batch follows the last step, but scoring does, which may take long.
        if error is None and (number := distributed.all_reduce_max(self._received)):
            raise Stopped(signal.Signals(number), "Run the same command again to finish.")

    def _record(self, number: int, _: object) -> None:
        self._received = number
        if self._waiting:  # for data, which may take minutes
            self._waiting = False
            raise Interrupted(number)

    def check(self) -> None:
        """Raise if this process has been told to stop. Any thread may call it."""
        if self._received:
            raise Stopped(signal.Signals(self._received))

    def guard(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Yield the batches, until a signal or a data error stops every rank at the same one."""
        while True:
            batch: Batch = {}
            failure = None
            with suppress(Interrupted):
                try:
                    self._waiting = True
                    if not self._received:
                        batch = next(batches)
                except (InputError, RunError) as error:
                    failure = error
                finally:
                    self._waiting = False
            reason = distributed.all_reduce_max(_NO_DATA if failure else self._received)
            if reason == _NO_DATA:
                raise failure or RunError(_FAILED_ELSEWHERE)
            if reason:
                raise Stopped(signal.Signals(reason))
            yield batch
