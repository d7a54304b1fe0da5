"""Which files are images, going by their names, and reading their bytes."""

import functools
import io
from pathlib import PurePath

from sslvit.data.images import formats

MAX_BYTES = 256 << 20


@functools.cache
def known_extensions() -> frozenset[str]:
    return frozenset(name for reader in formats.available() for name in reader.extensions)


def extension(name: str) -> str:
    return name.rpartition(".")[2].lower()


def is_image_name(name: str) -> bool:
    return (
        extension(name) in known_extensions()
        and "." in name
        and not is_clutter(PurePath(name).name)
    )


def is_clutter(name: str) -> bool:
    """Files and folders that systems leave among a user's own."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def read_file(path: str) -> bytes:
    """Past the limit it reads just enough for `Decoder` to refuse it."""
    with open(path, "rb") as stream:  # noqa: PTH123 (a Path per image costs a tenth of a CIFAR read)
        size = stream.seek(0, io.SEEK_END)
        stream.seek(0)
        return stream.read(min(size, MAX_BYTES + 1))
