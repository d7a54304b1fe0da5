"""Keeps the pairs that a search found, since command after command looks at the same images."""

import hashlib
from collections.abc import Callable
from contextlib import closing

import numpy as np

from sslvit.data.loading.order import Ints
from sslvit.data.sources.record_cache import KEY, Keys, RecordCache

_VERSION = 2  # Raise it when the same images would give other pairs.
_PAIRS = RecordCache(f"pairs of copies {_VERSION}", 16, ".hashes")


def cached(identity: bytes, search: Callable[[], Ints]) -> Ints:
    """Return the pairs [P, 2] of an earlier `search` with this identity, or else search now."""
    digest = hashlib.sha256(identity).digest()[:8]
    # The first record tells how many follow.
    first = _read(_keys(digest, 1))
    if first is not None and (rows := _read(_keys(digest, 1 + first[0, 0]))) is not None:
        return rows[1:]
    pairs = search()
    rows, keys = np.r_[[[len(pairs), 0]], pairs].astype("<i8"), _keys(digest, 1 + len(pairs))
    with closing(_PAIRS.find(keys, lambda numbers, values: None)[0]) as records:
        _PAIRS.reserve(keys, records)
        records.try_write(np.arange(len(rows)), rows.view(np.uint8))
    return pairs


def _keys(digest: bytes, count: int) -> Keys:
    return np.array([digest + i.to_bytes(8) for i in range(count)], KEY)


def _read(keys: Keys) -> Ints | None:
    rows = np.empty((len(keys), _PAIRS.size), np.uint8)
    records, known = _PAIRS.find(keys, rows.__setitem__)
    records.close()
    return rows.view("<i8") if known.all() else None
