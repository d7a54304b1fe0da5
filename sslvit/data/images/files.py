"""Which files are images, and reading their bytes."""

import functools
import os
import stat
from contextlib import suppress
from pathlib import PurePath

from sslvit.data.images import formats

MAX_BYTES = 256 << 20
_HEAD = 132  # bytes, which hold any signature
# Files that lie beside images, and deserve no word. An `ovr` holds a GeoTIFF's overviews.
_SIDECARS = frozenset(
    {"txt", "md", "log", "html", "py", "ipynb", "db", "ini", "readme", "license", "dicomdir"}
    | {"json", "jsonl", "csv", "tsv", "xlsx", "xml", "yaml", "yml", "cls", "tfw", "prj", "ovr"}
)
_CAMERA_RAW = frozenset({"dng", "cr2", "cr3", "nef", "arw"})  # TIFFs that show only a thumbnail


@functools.cache
def known_extensions() -> frozenset[str]:
    return frozenset(name for reader in formats.available() for name in reader.extensions)


def extension(name: str) -> str:
    """Or the whole name, if it has none."""
    return name.rpartition("/")[2].rpartition(".")[2].lower()


def is_image_name(name: str) -> bool:
    known = extension(name) in known_extensions()
    return known and "." in name and not is_clutter(PurePath(name).name)


def is_image_file(path: str) -> bool:
    """By its name, or else by how it starts."""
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
    """Files and folders that systems leave among a user's own."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def read_file(path: str, most: int = MAX_BYTES + 1) -> bytes:
    """Past the limit it reads just enough for `Decoder` to refuse it."""
    # Opening a named pipe would otherwise wait for a writer.
    with open(path, "rb", opener=lambda *args: os.open(args[0], args[1] | os.O_NONBLOCK)) as stream:
        status = os.fstat(stream.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise OSError("not a regular file")
        return stream.read(min(status.st_size, most))
