"""Records of one size in open files, written in any order and by any process.

Each ends in a checksum, so one that is missing, torn or another's is never used.
"""

import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.reduction import DupFd
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

CHECK_BYTES = 4
_NOWHERE = -1
_SLOT = np.dtype([("file", "<i4"), ("offset", "<i8"), ("salt", "<u4")])
_BYTES_AT_ONCE = 1 << 23
_RECORDS_AT_ONCE = 1 << 14  # records, each of which becomes Python objects

Rows = NDArray[np.int64]
Values = NDArray[np.uint8]  # [n, size]


@dataclass(frozen=True)
class Records:
    size: int  # of a record's values, in bytes
    slots: NDArray[np.void]  # [N]: each record's place, and the salt that starts its checksum
    files: list[IO[bytes]]  # which the slots number

    @classmethod
    def unplaced(cls, size: int, salts: NDArray[np.uint32]) -> "Records":
        """Make one record for each salt, with no place in a file yet."""
        slots = np.zeros(len(salts), _SLOT)
        slots["file"], slots["salt"] = _NOWHERE, salts
        return cls(size, slots, [])

    def __len__(self) -> int:
        return len(self.slots)

    def __getitem__(self, rows: Rows | slice) -> "Records":
        return Records(self.size, self.slots[rows], self.files)

    def __reduce__(self) -> tuple[Any, ...]:
        """Hand a spawned worker the open files, which may have no name, or have lost it."""
        return _reopened, (self.size, self.slots, [DupFd(file.fileno()) for file in self.files])

    def placed(self) -> NDArray[np.bool_]:
        return self.slots["file"] != _NOWHERE

    def place(self, rows: Rows, file: IO[bytes], places: Rows, start: int = 0) -> None:
        """Move those rows to the `places` of a file whose first record lies at byte `start`."""
        if file not in self.files:
            self.files.append(file)
        self.slots["file"][rows] = self.files.index(file)
        self.slots["offset"][rows] = start + places * (self.size + CHECK_BYTES)

    def chunks(self, rows: Rows) -> Iterator[Rows]:
        """Cut `rows` into parts whose values take little memory."""
        step = min(max(_BYTES_AT_ONCE // self.size, 1), _RECORDS_AT_ONCE)
        return (rows[start : start + step] for start in range(0, len(rows), step))

    def read(self) -> tuple[Values, NDArray[np.bool_]]:
        """Return every record's values, and whether they are intact."""
        values, intact = np.empty((len(self), self.size), np.uint8), np.zeros(len(self), bool)
        check = bytearray(CHECK_BYTES)
        for row, (file, offset, salt) in enumerate(self.slots.tolist()):
            data = values[row].data
            try:
                count = os.preadv(self.files[file].fileno(), [data, check], offset)
            except OSError:
                continue
            intact[row] = count == self.size + CHECK_BYTES and check == _checksum(data, salt)
        return values, intact

    def write(self, values: Values) -> None:
        """Write every record, or raise OSError if a disk is full or read-only."""
        for row, (file, offset, salt) in zip(values, self.slots.tolist(), strict=True):
            data = row.tobytes()
            rest = data + _checksum(data, salt)
            while rest:  # a full disk takes a part before it fails
                written = os.pwrite(self.files[file].fileno(), rest, offset)
                rest, offset = rest[written:], offset + written

    def try_write(self, rows: Rows, values: Values) -> bool:
        """Write those rows if all have a place, and return whether that worked."""
        part = self[rows]
        if part.placed().all():
            with suppress(OSError):
                part.write(values)
                return True
        return False

    def close(self) -> None:
        for file in self.files:
            with suppress(OSError):  # NFS may report a full disk only now
                file.close()


def _reopened(size: int, slots: NDArray[np.void], handed: list[Any]) -> Records:
    return Records(size, slots, [os.fdopen(each.detach(), "rb", buffering=0) for each in handed])


def _checksum(data: bytes | memoryview, salt: int) -> bytes:
    """Return a CRC-32 that is never 0, which is what a record reads as before it is written."""
    return (zlib.crc32(data, salt) or 1).to_bytes(CHECK_BYTES)
