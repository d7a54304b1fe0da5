"""Tells image files from other files, and reads their bytes."""

import functools
import os
import stat
from contextlib import suppress
from pathlib import PurePath

from sslvit.data.images import formats
from sslvit.data.images.tiff_files import located

MAX_BYTES = 256 << 20
_HEAD = 132  # bytes, which hold any signature
# Files that lie beside images, and need no warning. GDAL's `ovr` and `msk` are TIFFs too.
_SIDECARS = frozenset(
    {"txt", "md", "log", "html", "py", "ipynb", "db", "ini", "readme", "license", "dicomdir"}
    | {"json", "jsonl", "csv", "tsv", "xlsx", "xml", "yaml", "yml", "cls", "tfw", "prj"}
    | {"ovr", "msk", "ome"}
)
_CAMERA_RAW = frozenset({"dng", "cr2", "cr3", "nef", "arw"})  # TIFFs that show only a thumbnail


@functools.cache
def known_extensions() -> frozenset[str]:
    return frozenset(name for reader in formats.available() for name in reader.extensions)


def extension(name: str) -> str:
    """Return a file's extension in lower case, or its whole name if it has none."""
    return name.rpartition("/")[2].rpartition(".")[2].lower()


def is_image_name(name: str) -> bool:
    known = extension(name) in known_extensions()
    return known and "." in name and not is_clutter(PurePath(name).name)


def is_image_file(path: str) -> bool:
    """Return whether a file is an image, by its name or else by its first bytes."""
    if is_image_name(path):
        return True
    if not is_sidecar(path) and extension(path) not in _CAMERA_RAW:
        with suppress(OSError):
            head = read_file(path, _HEAD)
            return any(reader.recognises(head) for reader in formats.available())
    return False


def is_sidecar(name: str) -> bool:
    return extension(name) in _SIDECARS


def is_clutter(name: str) -> bool:
    """Return whether this is a file or folder that systems leave among a user's own."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def read_file(path: str, limit: int = MAX_BYTES + 1) -> bytes:
    """Read up to `limit` bytes: by default, just enough for `Decoder` to refuse a huge file."""
    # Opening a named pipe would otherwise wait for a writer.
    with open(path, "rb", opener=lambda *args: os.open(args[0], args[1] | os.O_NONBLOCK)) as stream:
        status = os.fstat(stream.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise OSError("not a regular file")
        return located(stream.read(min(status.st_size, limit)), str(path))
