"""What befalls work from outside: signals, and a machine's failures in the libraries' words."""

import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from sslvit.errors import Interrupted, RunError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)

_IN_TRAINING = (
    "Lower train.micro_batch_size, or set train.gradient_checkpointing=true or train.fsdp=true."
)
_CAUSES = {
    r"DataLoader worker \(pid|unable to (allocate|write to file|open) .*(shared memory|torch_)": (
        "A loader process died, usually for lack of memory or of room in /dev/shm. "
        "Lower data.workers or --workers."
    ),
    r"connectFullMesh|Unable to find address for": (
        "The machines of this run cannot reach each other by their host names. Name the network "
        "interface that joins them in GLOO_SOCKET_IFNAME."
    ),
    r"Connection (closed|reset) by peer|Timed out waiting|NCCL|[Gg]loo": (
        "Lost contact with another process of this run. Its own output should say why."
    ),
}


@contextmanager
def explained(for_memory: str = _IN_TRAINING) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        text = "out of memory" if isinstance(error, MemoryError) else str(error)
        causes = {"out of memory|can't allocate memory": f"Out of memory. {for_memory}"} | _CAUSES
        cause = next((cause for sign, cause in causes.items() if re.search(sign, text)), None)
        if cause is None:
            raise
        raise RunError(f"{cause}\n({text.strip()[:2000]})") from None


@contextmanager
def handling_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Of the stop signals. Only the main thread can handle them."""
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
    """A stop signal raises `Interrupted`, so that workers and partial files are cleared away."""
    received: list[int] = []
    report_unraisable = sys.unraisablehook

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        if not isinstance(sys.exception(), Interrupted):  # or it would cut the clearing short
            raise Interrupted(number)

    def send_again(dropped: Any) -> None:
        """Python prints and drops an exception that is raised in a finalizer."""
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
    """Stop signals take effect after the block: a worker that is half started cannot be ended."""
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
