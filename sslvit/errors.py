"""The failures that reach users as one message rather than a traceback."""

import difflib
import importlib.util
from collections.abc import Iterable, Sequence
from signal import Signals


class InputError(Exception):
    """The user's input is wrong. The message names the cause and the cure."""


class RunError(Exception):
    """Work that started from good input could not go on."""


class Stopped(RunError):
    """A signal asked the work to stop. `outcome` says what is left of it."""

    def __init__(self, number: Signals, outcome: str = "") -> None:
        super().__init__(f"Stopped by {number.name}. {outcome}".rstrip())
        self.signal = number
        self.status = 128 + number


class Interrupted(BaseException):
    """A signal broke into the work. As with KeyboardInterrupt, no `except Exception` stops it."""

    def __init__(self, number: int) -> None:
        self.signal = Signals(number)


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` unless `condition` is true."""
    if not condition:
        raise InputError(message)


def require_packages(names: Iterable[str], what: str) -> None:
    absent = [name for name in names if importlib.util.find_spec(name) is None]
    require(not absent, f"{what} needs more packages: pip install {' '.join(absent)}")


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" to append to a message, or "" if no known word is close."""
    close = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def some_of(names: Sequence[str], most: int = 5) -> str:
    """Join the first `most` names for a message, and count the rest."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
