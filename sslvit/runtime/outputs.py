"""Output files, which replace only an earlier output of the same kind that nobody has changed.

The file stays plain, with no sidecar. Its stamp (kind and checksum) is kept in an extended
attribute, or in the user's state folder where the system or the disk has none.
"""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sslvit.errors import InputError, RunError, require
from sslvit.runtime import storage
from sslvit.runtime.run_folder import RunFolder

SCORE, FEATURES = "score", "file of features"
PREDICTIONS, PICTURES = "table of predictions", "picture of masks"
REPORT, ISSUES, NEIGHBOURS = "report", "table of issues", "table of neighbours"
SHEET, COPY = "sheet to label", "viewable copy"
PREDICTION_COLUMNS = ["key", "class", "confidence"]
_ATTRIBUTE = "user.sslvit.output"


def check(path: Path, kind: str) -> None:
    """Refuse a `path` that an output of this kind may not replace. Call it before any long work."""
    real = path.resolve()
    for run in map(RunFolder, real.parents):
        is_part = any(real.is_relative_to(part) for part in (run.marker, *run.parts))
        require(
            not (run.marker.is_file() and is_part),
            f"{path} is part of the run {run.path}, so it is not replaced. Choose another name.",
        )
    storage.check_writable(path)
    if not path.exists() or (path.is_file() and path.stat().st_size == 0):
        return
    stamps = [stamp for stamp in _stored_stamps(path) if stamp.startswith(f"{kind} ")]
    why = "so it is not replaced. Choose another name, or remove it."
    require(stamps and path.is_file(), f"{path} exists and is no {kind} from sslvit, {why}")
    require(_stamp(path, kind) in stamps, f"{path} has changed since sslvit wrote it, {why}")


def check_pictures(path: Path) -> None:
    require(path.suffix.lower() == ".png", f"The pictures are a PNG file, so end {path} in .png.")
    check(path, PICTURES)


@contextmanager
def new_file(path: Path, kind: str) -> Iterator[Path]:
    """Yield a temporary path to write, which is then stamped and replaces `path`."""
    with storage.new_file(path) as partial:
        yield partial
        stamp = _stamp(partial, kind)
        check(path, kind)  # again, since the user may have changed it during the work
        if not _attach(partial, stamp):
            # The file's own stamp stays too, in case a kill keeps it from being replaced.
            stamps = [*([_stamp(path, kind)] if path.is_file() else []), stamp]
            with suppress(InputError, RunError, OSError):  # then a repeat is refused
                storage.write_text(_stamp_file(path), "\n".join(stamps))


def write_score(path: Path, result: storage.Json) -> None:
    with new_file(path, SCORE) as partial:
        partial.write_text(storage.as_json(result), encoding="utf-8")


def _stamp(path: Path, kind: str) -> str:
    with path.open("rb") as stream:
        return f"{kind} {hashlib.file_digest(stream, 'sha256').hexdigest()}"


def _attach(path: Path, stamp: str) -> bool:
    """Store the stamp as an attribute of the file, and return whether that worked."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(path, _ATTRIBUTE, stamp.encode())
            return True
    return False


def _stored_stamps(path: Path) -> list[str]:
    """Return the stamps of what sslvit has written to `path`."""
    stamps = []
    if sys.platform == "linux":
        with suppress(OSError, ValueError):
            stamps.append(os.getxattr(path, _ATTRIBUTE).decode())
    with suppress(OSError, ValueError):
        stamps += _stamp_file(path).read_text(encoding="utf-8").splitlines()
    return stamps


def _stamp_file(path: Path) -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    place = os.fsencode(path.parent.resolve() / path.name)
    return home / "sslvit" / "outputs" / hashlib.sha256(place).hexdigest()
