"""Loading of batches from worker processes to the device, with bounded memory in flight.

A worker makes a piece of a batch at a time, and the pieces are joined on the device. So the
memory in flight grows neither with the batch nor with the number of workers.
"""

import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import default_collate

from sslvit.runtime import hardware
from sslvit.runtime import workers as processes

Example = Mapping[str, object]  # one sample of a batch, before it is collated
Batch = dict[str, Tensor]
Batches = AbstractContextManager[Iterator[Batch]]

BYTES_IN_FLIGHT = 512 << 20  # for each training or scoring process
_PIECE_BYTES = 16 << 20
_PIECE_SAMPLES = 32  # in a long pass, smaller pieces would keep the main process busy
_TURNS = 4  # pieces for each worker in a short pass, so that all finish at about the same time
_SAMPLES_PER_FORK, _SAMPLES_PER_SPAWN = 8, 256  # that make starting one more worker worthwhile
_WORKER_KEPT_BYTES = 128 << 20  # of freed memory


class Piece(NamedTuple):
    batch: int
    number: int = 0
    pieces: int = 1

    def of(self, whole: Sequence[int]) -> Sequence[int]:
        start, stop = (len(whole) * n // self.pieces for n in (self.number, self.number + 1))
        return whole[start:stop]


class BatchMaker(Protocol):
    @property
    def source(self) -> Sized: ...

    @property
    def batch_size(self) -> int: ...

    def blank(self) -> Example:
        """Return a sample of the usual shapes."""

    def make(self, piece: Piece) -> Batch:
        """Return that piece of a batch, which is empty if the piece has no samples."""


@contextmanager
def load(
    maker: BatchMaker, numbers: Sequence[int], workers: int | None, device: torch.device
) -> Iterator[Iterator[Batch]]:
    """Yield the numbered batches on the device, in order.

    The workers start when the first batch is asked for, and stop when the context is left.
    """
    count = _worker_count(maker, len(numbers), workers, device)
    pieces, queued = _pieces_and_queue(maker, count, len(numbers)) if count else (1, 0)
    wanted = (Piece(i, n, pieces) for i in numbers for n in range(pieces))

    def on_device() -> Iterator[Batch]:
        if count:
            needed = min(count, len(numbers) * pieces)
            pool = processes.pool(partial(_make_in_worker, maker), needed)
            receive = cleanup.enter_context(_receiving(device))
            made = cleanup.enter_context(pool).map(wanted, queued, receive)
        else:
            made = map(maker.make, wanted)
            made = map(_pinned, made) if device.type == "cuda" else made
        for _ in numbers:
            yield _joined(filter(None, itertools.islice(made, pieces)), device)

    with ExitStack() as cleanup:
        yield on_device()


def batches_ahead(maker: BatchMaker, workers: int | None, device: torch.device) -> int:
    """Return how many batches a long pass may have made before they are asked for."""
    count = _worker_count(maker, sys.maxsize, workers, device)
    pieces, queued = _pieces_and_queue(maker, count) if count else (1, 0)
    return math.ceil(count * queued / pieces)


def collate(samples: Sequence[Example]) -> Batch:
    return _gathered(samples, default_collate)


def _joined(pieces: Iterator[Batch], device: torch.device) -> Batch:
    """Move the pieces to the device, and join them there."""
    moved = [{name: hardware.to_device(t, device) for name, t in each.items()} for each in pieces]
    return moved[0] if len(moved) == 1 else _gathered(moved, torch.cat)


def _gathered(parts: Sequence[Example], gather: Callable[[list[Any]], Tensor]) -> Batch:
    """Gather by key. Images stay channels-last, as decoded: the device reorders them faster."""

    def column(values: list[Any]) -> Tensor:
        if isinstance(first := values[0], Tensor) and first.ndim > 2 and first.stride(-3) == 1:
            return gather([value.movedim(-3, -1) for value in values]).movedim(-1, -3)
        return gather(values)

    if not parts:
        return {}
    return {name: column([part[name] for part in parts]) for name in parts[0]}


def _worker_count(maker: BatchMaker, batches: int, asked: int | None, device: torch.device) -> int:
    """Return the number of workers asked for, or else as many as are worth starting."""
    samples = batches * maker.batch_size
    if batches == 1:  # it may be far from full
        samples = min(samples, len(maker.source))
    if asked is not None:
        return min(asked, samples)
    worthwhile = samples // _SAMPLES_PER_FORK
    if not processes.are_forked():
        worthwhile = min(worthwhile, max(processes.idle(), samples // _SAMPLES_PER_SPAWN))
    return min(hardware.default_workers(device), worthwhile)


def _pieces_and_queue(
    maker: BatchMaker, workers: int, batches: int = sys.maxsize
) -> tuple[int, int]:
    """Return the number of pieces in a batch, and how many each worker may have made ahead."""
    sample_bytes = sum(tensor.nbytes for tensor in collate([maker.blank()]).values())
    piece_bytes = min(_PIECE_BYTES, BYTES_IN_FLIGHT // (2 * workers))
    by_bytes = math.ceil(maker.batch_size / max(piece_bytes // sample_bytes, 1))
    # Small views may come from large files, so their bytes say nothing of the time to decode.
    by_workers = min(workers, maker.batch_size // _PIECE_SAMPLES)
    by_turns = math.ceil(_TURNS * workers / batches)
    pieces = min(max(by_bytes, by_workers, by_turns), maker.batch_size)
    wanted = max(2, math.ceil(2 * pieces / workers))  # two batches, so that a step finds its own
    fitting = BYTES_IN_FLIGHT // (workers * math.ceil(maker.batch_size / pieces) * sample_bytes)
    return pieces, max(1, min(wanted, fitting))


class _RawTensor(NamedTuple):
    """A tensor's memory as an array, which travels without the copies that torch's pickle makes."""

    memory: NDArray[np.uint8]
    dtype: torch.dtype
    layout: tuple[Any, ...]  # shape, strides and offset

    @classmethod
    def of(cls, tensor: Tensor) -> "_RawTensor":
        memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
        return cls(memory, tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset()))

    def tensor(self) -> Tensor:
        storage = torch.from_numpy(self.memory).untyped_storage()
        shape, strides, offset = self.layout
        return torch.empty(0, dtype=self.dtype).set_(storage, offset, shape, strides)


def _make_in_worker(maker: BatchMaker, piece: Piece) -> dict[str, _RawTensor]:
    _tune_worker()
    return {name: _RawTensor.of(tensor) for name, tensor in maker.make(piece).items()}


@cache
def _tune_worker() -> None:
    hardware.keep_freed_memory(_WORKER_KEPT_BYTES)


@contextmanager
def _receiving(device: torch.device) -> Iterator[Callable[[dict[str, _RawTensor]], Batch]]:
    """Yield the function that turns a worker's result into tensors, pinned for a GPU."""

    def restored(raw: dict[str, _RawTensor]) -> Batch:
        return {name: each.tensor() for name, each in raw.items()}

    def set_up_thread() -> None:
        torch.set_num_threads(1)  # or each copy would take all the cores
        torch.cuda.set_device(gpu)  # or pinning would start CUDA on the first GPU too

    if device.type != "cuda":
        yield restored
        return
    gpu = torch.cuda.current_device() if device.index is None else device.index
    with ThreadPoolExecutor(1, "sslvit-pinning", set_up_thread) as pinning:
        yield lambda raw: pinning.submit(_pinned, restored(raw)).result()


def _pinned(piece: Batch) -> Batch:
    return {name: tensor.pin_memory() for name, tensor in piece.items()}
