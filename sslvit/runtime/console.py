"""Notes, warnings and progress, from the main process only.

Progress goes to standard output because `accelerate launch` pipes standard error, which then
never looks like a terminal.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Self

import rich.progress

_quiet = ContextVar("quiet", default=False)
_keeps_progress = ContextVar("keeps_progress", default=False)


def is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def quiet(keep_progress: bool = False) -> Iterator[None]:
    """Drop what `say` would print inside the block. Warnings still appear."""
    progress = _keeps_progress.set(keep_progress and not _quiet.get())
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)
        _keeps_progress.reset(progress)


def say(message: str) -> None:
    if is_main() and not _quiet.get():
        print(message, flush=True)


def warn(message: str) -> None:
    if is_main():
        print(f"Warning: {message}", file=sys.stderr, flush=True)


class Progress:
    """A progress bar on a terminal, and elsewhere a plain line now and then."""

    SECONDS_BETWEEN_LINES = 15.0

    def __init__(self, title: str, total: int, done: int = 0, quiet: bool = False) -> None:
        self._quiet = quiet
        self.title = title
        self.total = total
        self.done = done
        self.note = ""
        self._started = self._printed = time.monotonic()
        self._marks = [(self._started, done)]  # the start, then the first advance
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn(title, markup=False),
            rich.progress.BarColumn(bar_width=20),
            rich.progress.TextColumn("{task.description}", markup=False),
            refresh_per_second=2,
            redirect_stderr=False,
            disable=quiet or not (is_main() and sys.stdout.isatty()),
        )
        self._task = self._bar.add_task("", total=total, completed=done)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        if not self._bar.disable:
            self._bar.update(self._task, description=self._status())
            self._bar.stop()
        elif error is None and (self.note or time.monotonic() - self._started > 2):
            self._print()

    def advance(self, amount: int) -> None:
        self.done += amount
        now = time.monotonic()
        if not self._bar.disable:
            status = self._status()
            self._bar.update(self._task, total=self.total, completed=self.done, description=status)
        elif now - self._printed >= self.SECONDS_BETWEEN_LINES and self.done < self.total:
            self._printed = now
            self._print()
        if len(self._marks) == 1:  # start-up and compiling would distort the estimate
            self._marks.append((now, self.done))

    def _print(self) -> None:
        if is_main() and not self._quiet and (_keeps_progress.get() or not _quiet.get()):
            print(f"{self.title} {self._status()}", flush=True)

    def _status(self) -> str:
        now = time.monotonic()
        if self.done < self.total:
            since, done_then = self._marks[-1]
            left = (now - since) * (self.total - self.done) / max(self.done - done_then, 1)
            clock = f"ETA {timedelta(seconds=round(left))}"
        else:
            clock = f"took {timedelta(seconds=round(now - self._started))}"
        share = f"{100 * self.done // max(self.total, 1)}%"
        return "  ".join(part for part in (share, self.note, clock) if part)
