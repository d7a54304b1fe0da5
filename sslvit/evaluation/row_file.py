"""Rows of fp32 in a file, filled in any order and by any process.

Each row ends in a checksum, so one that is missing, torn or out of date is never believed.
"""

import os
import tempfile
import zlib
from dataclasses import dataclass, replace
from multiprocessing.reduction import DupFd
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from sslvit.data.loading.order import Ints

_NAN = torch.tensor(torch.nan).numpy().tobytes()


@dataclass(frozen=True)
class RowFile:
    file: IO[bytes]
    width: int
    places: Ints  # in the file, of the rows that this stands for
    stamps: Ints  # for each of them, what changes when its image does

    @classmethod
    def temporary(cls, rows: int, width: int) -> "RowFile":
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it lives as long as the rows)
        return cls(file, width, np.arange(rows), np.zeros(rows, np.int64))

    @staticmethod
    def size(rows: int, width: int) -> int:
        return 4 * (width + 1) * rows

    def __len__(self) -> int:
        return len(self.places)

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker gets the open file, which may have no name, or have lost it."""
        return _reopened, (DupFd(self.file.fileno()), self.width, self.places, self.stamps)

    def __getitem__(self, rows: Ints | slice) -> "RowFile":
        return replace(self, places=self.places[rows], stamps=self.stamps[rows])

    def known(self) -> np.ndarray:
        """Not a row of NaN: what could not read its image may have been mended since."""
        records = zip(map(self._record, self.places), self.stamps, strict=True)
        return np.array([r[:4] != _NAN and r[-4:] == _check(r[:-4], stamp) for r, stamp in records])

    def read(self, columns: int | None = None) -> Tensor:
        """[rows, width], or only the first columns."""
        found = np.empty((len(self), columns or self.width), np.float32)
        for row, place in zip(found, self.places, strict=True):
            os.preadv(self.file.fileno(), [row.data], self.size(place, self.width))
        return torch.from_numpy(found)

    def write(self, values: Tensor) -> None:
        for row, place, stamp in zip(values.numpy(), self.places, self.stamps, strict=True):
            data, start = row.tobytes(), self.size(place, self.width)
            record = data + _check(data, stamp)
            while record:  # a full disk takes a part before it fails
                written = os.pwrite(self.file.fileno(), record, start)
                record, start = record[written:], start + written

    def _record(self, place: int) -> bytes:
        return os.pread(self.file.fileno(), self.size(1, self.width), self.size(place, self.width))


def _reopened(handed: Any, width: int, places: Ints, stamps: Ints) -> RowFile:
    return RowFile(os.fdopen(handed.detach(), "rb", buffering=0), width, places, stamps)


def _check(data: bytes, stamp: np.int64) -> bytes:
    return zlib.crc32(data, zlib.crc32(stamp.tobytes())).to_bytes(4)
