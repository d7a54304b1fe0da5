"""Rows of fp32 that stay on disk, in the cache or in a temporary file."""

import tempfile
import time
from dataclasses import dataclass
from typing import IO

import numpy as np
import torch
from torch import Tensor

from sslvit.data.loading.order import Ints
from sslvit.data.sources import cache
from sslvit.data.sources.records import Records, Values
from sslvit.errors import RunError

VALUE_BYTES = 4
_PAUSES = 0.0, 0.01, 0.1, 1.0  # seconds before each attempt to read


@dataclass(frozen=True)
class RowFile:
    records: Records

    @classmethod
    def temporary(cls, rows: int, width: int) -> "RowFile":
        records = Records.unplaced(VALUE_BYTES * width, np.zeros(rows, np.uint32))
        records.place(np.arange(rows), temporary_file(), np.arange(rows))
        return cls(records)

    @property
    def width(self) -> int:
        return self.records.size // VALUE_BYTES

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, rows: Ints | slice) -> "RowFile":
        return RowFile(self.records[rows])

    def read(self, columns: int | None = None) -> Tensor:
        """Return [rows, width], or only the first columns."""
        if columns is None:
            return self._read_intact()
        values = torch.empty(len(self), columns, dtype=torch.float32, device="cpu")
        for part in self.records.chunks(np.arange(len(self))):
            values[part] = self[part]._read_intact()[:, :columns]
        return values

    def write(self, values: Tensor) -> None:
        self.records.write(as_bytes(values))

    def _read_intact(self) -> Tensor:
        for pause in _PAUSES:  # another command may be writing the same row
            if pause:
                time.sleep(pause)
            values, intact = self.records.read()
            if intact.all():
                return as_floats(values)
        raise RunError(
            f"Features in the cache {cache.home()} or in the temporary folder were damaged or "
            "removed while in use. Run the command again. If machines share that cache, give "
            "each its own SSLVIT_CACHE."
        )


def temporary_file() -> IO[bytes]:
    """Open a file without a name, which vanishes when it is closed or the process ends."""
    return tempfile.TemporaryFile(buffering=0)


def as_bytes(rows: Tensor) -> Values:
    return rows.contiguous().numpy().view(np.uint8)


def as_floats(values: Values) -> Tensor:
    return torch.from_numpy(values.view(np.float32))
