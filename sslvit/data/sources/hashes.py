"""Hashes of images' bytes, which the cache remembers so that each image is read only once."""

import hashlib
import zlib
from collections.abc import Callable, Iterable
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from sslvit.data.sources.record_cache import KEY, Keys, RecordCache
from sslvit.data.sources.records import Rows, Values
from sslvit.runtime.console import Progress

HASHES = np.dtype([("id", KEY), ("crc32", "<u4")])
_IMAGES_AT_ONCE = 1024

Hashes = NDArray[np.void]  # [N] of HASHES


def content_id(data: bytes) -> bytes:
    """Return the first 128 bits of the SHA-256.

    Size and CRC-32 would not do: of 10 million images of one size, 11,600 pairs share them.
    """
    return hashlib.sha256(data).digest()[: KEY.itemsize]


def hashes_of(data: bytes) -> tuple[bytes, int]:
    return content_id(data), zlib.crc32(data)


def were_read(hashes: Hashes) -> NDArray[np.bool_]:
    """Return which images gave any bytes. The others may have failed only for the moment."""
    return hashes["id"] != content_id(b"")


def look_up(
    place: str, versions: Keys, compute: Callable[[Rows], Iterable[tuple[bytes, int]]]
) -> Hashes:
    """Return the hashes of some images from the cache, computing those that it lacks.

    Args:
        place: Where the images lie. Only the hashes cached for it are searched.
        versions: For each image, a key that is its own and changes whenever it does.
        compute: Gives `hashes_of` the images at those rows of `versions`.
    """
    hashes = np.zeros(len(versions), HASHES)

    def keep(rows: Rows, values: Values) -> None:
        hashes[rows] = values.view(HASHES)[:, 0]

    cache = RecordCache(place, HASHES.itemsize, ".hashes")
    records, known = cache.find(versions, keep)
    missing = np.flatnonzero(~known)
    quiet = len(missing) < _IMAGES_AT_ONCE
    with closing(records), Progress("Reading", len(missing), quiet=quiet) as progress:
        cache.reserve(versions, records)
        for start in range(0, len(missing), _IMAGES_AT_ONCE):
            rows = missing[start : start + _IMAGES_AT_ONCE]
            hashes[rows] = list(compute(rows))
            good = rows[were_read(hashes[rows])]
            records.try_write(good, hashes[good, None].view(np.uint8))
            progress.advance(len(rows))
    return hashes
