"""A command's output file replaces only an earlier output of its kind that nobody has changed.

The file stays plain, and nothing lies beside it. Its checksum is kept in an extended attribute,
or in the user's state folder where the system or the disk has none.
"""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sslvit.errors import InputError, RunError, require
from sslvit.runtime import storage
from sslvit.runtime.run_folder import RunFolder

SCORE, FEATURES = "score", "file of features"
PREDICTIONS, PICTURES = "table of predictions", "picture of masks"
PREDICTION_COLUMNS = ["key", "class", "confidence"]
_ATTRIBUTE = "user.sslvit.output"


def check(path: Path, kind: str) -> None:
    """Refuses a place that an output of this kind may not take. Call it before the long work."""
    _check_place(path)
    if not path.exists() or (path.is_file() and path.stat().st_size == 0):
        return
    stamps = [stamp for stamp in _stamps(path) if stamp.startswith(f"{kind} ")]
    cure = "so it is not replaced. Choose another name, or remove it."
    require(stamps and path.is_file(), f"{path} exists and is no {kind} from sslvit, {cure}")
    require(_stamp_of(path, kind) in stamps, f"{path} has changed since sslvit wrote it, {cure}")


def check_pictures(path: Path) -> None:
    require(path.suffix.lower() == ".png", f"The pictures are a PNG file, so end {path} in .png.")
    check(path, PICTURES)


@contextmanager
def new_file(path: Path, kind: str) -> Iterator[Path]:
    """Yields a path to write, which is stamped as sslvit's and then replaces `path`."""
    with storage.new_file(path) as partial:
        yield partial
        stamp = _stamp_of(partial, kind)
        check(path, kind)  # again, since the user may have changed it during the work
        if not _attach(partial, stamp):
            # The file's own stamp stays too, in case a kill keeps it from being replaced.
            stamps = [*([_stamp_of(path, kind)] if path.is_file() else []), stamp]
            with suppress(InputError, RunError, OSError):  # then a repeat is refused
                storage.write_text(_record_of(path), "\n".join(stamps))


def write_score(path: Path, result: dict[str, Any]) -> None:
    with new_file(path, SCORE) as partial:
        partial.write_text(storage.as_json(result), encoding="utf-8")


def _check_place(path: Path) -> None:
    real = path.resolve()
    for run in map(RunFolder, real.parents):
        in_its_place = any(real.is_relative_to(part) for part in (run.marker, *run.parts))
        require(
            not (run.marker.is_file() and in_its_place),
            f"{path} is part of the run {run.path}, so it is not replaced. Choose another name.",
        )
    storage.check_writable(path)


def _stamp_of(path: Path, kind: str) -> str:
    with path.open("rb") as stream:
        return f"{kind} {hashlib.file_digest(stream, 'sha256').hexdigest()}"


def _attach(path: Path, stamp: str) -> bool:
    """Returns whether the file could take the stamp as an attribute."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(path, _ATTRIBUTE, stamp.encode())
            return True
    return False


def _stamps(path: Path) -> list[str]:
    """Returns those of what sslvit wrote there."""
    found = []
    if sys.platform == "linux":
        with suppress(OSError, ValueError):
            found.append(os.getxattr(path, _ATTRIBUTE).decode())
    with suppress(OSError, ValueError):
        found += _record_of(path).read_text(encoding="utf-8").splitlines()
    return found


def _record_of(path: Path) -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    place = os.fsencode(path.parent.resolve() / path.name)
    return home / "sslvit" / "outputs" / hashlib.sha256(place).hexdigest()
