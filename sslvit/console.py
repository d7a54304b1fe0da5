"""Notes and progress on standard error, from the main process only."""

import os
import sys
import time
from datetime import timedelta
from typing import Self

import rich.progress
from rich.console import Console


def is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if is_main():
        print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"Warning: {message}")


class Progress:
    """A bar with the time left on a terminal; elsewhere a plain line now and then."""

    SECONDS_BETWEEN_LINES = 15.0

    def __init__(self, title: str, total: int, done: int = 0) -> None:
        self.title, self.total, self.done, self.note = title, total, done, ""
        self._done_at_start = done
        self._started = self._printed = time.monotonic()
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn(title, markup=False),
            rich.progress.BarColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not (is_main() and sys.stderr.isatty()),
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
        elif error is None:
            say(f"{self.title} {self._status()}")

    def advance(self, amount: int) -> None:
        self.done += amount
        if not self._bar.disable:
            self._bar.update(self._task, completed=self.done, description=self._status())
        elif time.monotonic() - self._printed >= self.SECONDS_BETWEEN_LINES:
            self._printed = time.monotonic()
            say(f"{self.title} {self._status()}")

    def _status(self) -> str:
        elapsed = time.monotonic() - self._started
        left = elapsed * (self.total - self.done) / max(self.done - self._done_at_start, 1)
        word, seconds = ("ETA", left) if self.done < self.total else ("took", elapsed)
        share = f"{100 * self.done // max(self.total, 1)}%"
        clock = f"{word} {timedelta(seconds=round(seconds))}"
        return "  ".join(part for part in (share, self.note, clock) if part)
