"""Stopping on request: Ctrl-C, SIGTERM, or the SIGUSR1 with which Slurm warns of the time limit."""

import signal
import threading
from typing import Any, Self

import torch
import torch.distributed as dist

from sslvit.data.stream import STOP_SIGNALS


class StopRequests:
    """While it is entered, these signals are noted rather than obeyed."""

    def __init__(self) -> None:
        self._received, self._handlers = 0, dict[int, Any]()
        # On the host, so that agreeing never waits for a GPU.
        self._group: Any = dist.new_group(backend="gloo") if dist.is_initialized() else None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: object) -> None:
        self._received = number

    def agreed(self) -> int:
        """The signal that any rank has received, or 0. Every rank must ask."""
        if self._group is None:
            return self._received
        number = torch.tensor([self._received])
        dist.all_reduce(number, dist.ReduceOp.MAX, self._group)
        return int(number.numpy()[0])
