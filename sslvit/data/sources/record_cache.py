"""Records in the cache by key, such as a model's features by the id of each image.

Each command puts the records that it lacks into one new file: first their keys, then a slot
for each. A key's slot never moves, so processes fill and read a file without locks, and the next
command completes what a killed one left. A database would need locks, which some shared disks
lack, and could not give back its room while a run still reads from it.
"""

import hashlib
import os
import re
import zlib
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from sslvit.data.sources import cache
from sslvit.data.sources.records import CHECK_BYTES, Records, Rows, Values
from sslvit.runtime import storage

KEY = np.dtype("S16")
_MOST_FILES = 32  # of one kind, since a reader may hold them all open

Keys = NDArray[np.bytes_]  # [N] of KEY
Keep = Callable[[Rows, Values], None]


@dataclass(frozen=True)
class RecordCache:
    """The records of one kind. No method fails because the cache is damaged or cannot be used."""

    kind: str  # all that a record depends on, apart from its key
    size: int  # of a record's values, in bytes
    suffix: str  # of its files, from `cache.RECORDS`

    def find(self, keys: Keys, keep: Keep) -> tuple[Records, NDArray[np.bool_]]:
        """Return a record for each key, and whether it is cached. `keep` gets those that are."""
        if len(self._paths()) > _MOST_FILES:
            with suppress(OSError), storage.locked(cache.folder() / "merge.lock"):
                for _ in range(len(self._paths()) - _MOST_FILES):
                    self._merge(self._paths()[-2:])
        return self._find(keys, self._paths(), keep)

    def reserve(self, keys: Keys, records: Records) -> None:
        """Give a slot to the records that have none, if the cache has room and can be written."""
        rows = np.flatnonzero(~records.placed())
        if not len(rows):
            return
        firsts, places = np.unique(first_occurrences(keys[rows]), return_inverse=True)
        header, size = keys[rows[firsts]].tobytes(), room_for(len(firsts), self.size)
        # Named by its keys, so that ranks that lack the same records share one file.
        name = f"{self._prefix}-{len(firsts)}-{hashlib.sha256(header).hexdigest()[:32]}"
        with suppress(OSError):
            if file := cache.open_record_file(name + self.suffix, size, header):
                records.place(rows, file, places, start=len(header))

    @property
    def _prefix(self) -> str:
        return hashlib.sha256(os.fsencode(f"{self.size} {self.kind}")).hexdigest()[:32]

    def _paths(self) -> list[Path]:
        """Return this kind's files, largest first."""
        ours = re.compile(rf"{self._prefix}-\d+-\w+{re.escape(self.suffix)}")
        try:
            paths = [path for path in cache.folder().iterdir() if ours.fullmatch(path.name)]
        except OSError:
            return []
        return sorted(paths, key=lambda path: (-_slot_count(path), path))

    def _find(self, keys: Keys, paths: list[Path], keep: Keep) -> tuple[Records, NDArray[np.bool_]]:
        words = np.ascontiguousarray(keys).view("<u4").reshape(len(keys), KEY.itemsize // 4)
        salts = np.bitwise_xor.reduce(words, axis=1) ^ np.uint32(zlib.crc32(self._prefix.encode()))
        records, known = Records.unplaced(self.size, salts), np.zeros(len(keys), bool)
        distinct, numbers = np.unique(keys, return_inverse=True)
        for path in paths:
            if known.all():
                break
            if not (file := _open(path)):
                continue
            places = _places_of(distinct, _keys_in(file, _slot_count(path)))[numbers]
            rows = np.flatnonzero((places >= 0) & ~known)
            rows, start = rows[np.argsort(places[rows])], KEY.itemsize * _slot_count(path)
            in_file = Records.unplaced(self.size, salts)
            in_file.place(rows, file, places[rows], start)
            for part in in_file.chunks(rows):
                values, intact = in_file[part].read()
                known[part] = intact
                keep(part[intact], values[intact])
            # An empty or damaged slot is the place to write that record.
            rows = rows[known[rows] | (file.writable() & ~records.placed()[rows])]
            if len(rows):
                records.place(rows, file, places[rows], start)
                cache.mark_used(file)
            else:
                file.close()
        return records, known

    def _merge(self, paths: list[Path]) -> None:
        """Replace those files with one."""
        listed = [np.empty(0, KEY)]
        for path in paths:
            with path.open("rb", buffering=0) as file:
                listed.append(_keys_in(file, _slot_count(path)))
        keys = np.concatenate(listed)
        old, known = self._find(keys, paths, lambda rows, values: None)
        new = Records.unplaced(self.size, old.slots["salt"])
        with closing(old), closing(new):
            for path in paths:  # first, so that their room is free. They stay readable.
                path.unlink()
            self.reserve(keys, new)
            for part in old.chunks(np.flatnonzero(known)):
                values, intact = old[part].read()
                new.try_write(part[intact], values[intact])


def room_for(records: int, size: int) -> int:
    """Return the bytes that `records` records of `size` bytes each take in the cache."""
    return records * (KEY.itemsize + size + CHECK_BYTES)


def first_occurrences(keys: Keys) -> Rows:
    """Return for each key the first row that holds it."""
    _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
    return firsts[numbers]


def _slot_count(path: Path) -> int:
    """Return a file's number of slots. It stands in the name, where no damage changes it."""
    return int(path.name.split("-")[1])


def _open(path: Path) -> IO[bytes] | None:
    for mode in ("r+b", "rb"):
        with suppress(OSError):
            return path.open(mode, buffering=0)
    return None


def _keys_in(file: IO[bytes], count: int) -> Keys:
    try:
        header = os.pread(file.fileno(), KEY.itemsize * count, 0)
    except OSError:
        header = b""
    return np.frombuffer(header, KEY, len(header) // KEY.itemsize)


def _places_of(wanted: Keys, keys: Keys) -> Rows:
    """Return where each of the sorted `wanted` is in `keys`, or -1."""
    nearest = np.searchsorted(wanted, keys).clip(max=len(wanted) - 1)
    hits = np.flatnonzero(wanted[nearest] == keys)
    places = np.full(len(wanted), -1)
    places[nearest[hits]] = hits
    return places
