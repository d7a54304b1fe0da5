"""From worker processes to the device, with a bounded number of bytes on the way.

A worker makes a piece of a batch at a time, and the pieces are joined on the device. So the
memory in flight grows neither with the batch nor with the number of workers.
"""

import itertools
import math
import signal
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from sslvit.errors import InputError, RunError
from sslvit.runtime import hardware, interrupts, torch_internals

Batch = dict[str, Tensor]
Batches = closing[Generator[Batch, None, None]]

BYTES_IN_FLIGHT = 512 << 20  # for each training or scoring process
_PIECE_BYTES = 16 << 20
_KEPT_BY_A_WORKER = 128 << 20  # bytes of freed memory


class Piece(NamedTuple):
    batch: int
    number: int = 0
    pieces: int = 1

    def of(self, whole: Sequence[int]) -> Sequence[int]:
        start, stop = (len(whole) * n // self.pieces for n in (self.number, self.number + 1))
        return whole[start:stop]


class BatchMaker(Protocol):
    @property
    def batch_size(self) -> int: ...

    def blank(self) -> dict[str, Any]:
        """A sample of the usual shapes."""

    def make(self, piece: Piece) -> Batch:
        """Empty if the piece has no samples."""


def load(
    maker: BatchMaker, numbers: Sequence[int], workers: int | None, device: torch.device
) -> Batches:
    """The numbered batches on the device, in order. Leaving the context stops the workers."""
    workers = hardware.default_workers(device) if workers is None else workers
    pieces, queued = _pieces_and_queue(maker, workers) if workers else (1, None)
    # Elsewhere a copy that does not block may read its source after that has been freed.
    pinned = device.type == "cuda"

    def on_device() -> Generator[Batch, None, None]:
        loader = DataLoader(
            _ErrorsAsValues(maker),
            batch_size=None,
            sampler=(Piece(i, n, pieces) for i in numbers for n in range(pieces)),
            num_workers=min(workers, len(numbers) * pieces),
            prefetch_factor=queued if numbers else None,
            worker_init_fn=_start_worker,
            pin_memory=pinned,
            generator=torch.Generator(),  # or starting would draw from the global one
        )
        with ExitStack() as cleanup:
            with interrupts.signals_postponed(blocked_in_children=interrupts.STOP_SIGNALS):
                running = iter(loader)
                if loader.num_workers:
                    cleanup.callback(_end_workers, running)
            made = _from_workers(running) if loader.num_workers else running
            arriving = _moved(made, device, non_blocking=pinned)
            for _ in numbers:
                yield _joined([piece for piece in itertools.islice(arriving, pieces) if piece])

    return closing(on_device())


def collate(samples: list[dict[str, Any]]) -> Batch:
    return _gathered(samples, default_collate)


def _joined(pieces: list[Batch]) -> Batch:
    return pieces[0] if len(pieces) == 1 else _gathered(pieces, torch.cat)


def _gathered(parts: list[dict[str, Any]], gather: Callable[[list[Any]], Tensor]) -> Batch:
    """Images stay interleaved, as they were decoded: the device separates channels faster."""

    def column(values: list[Any]) -> Tensor:
        if isinstance(first := values[0], Tensor) and first.ndim > 2 and first.stride(-3) == 1:
            return gather([value.movedim(-3, -1) for value in values]).movedim(-1, -3)
        return gather(values)

    if not parts:
        return {}
    return {name: column([part[name] for part in parts]) for name in parts[0]}


def _pieces_and_queue(maker: BatchMaker, workers: int) -> tuple[int, int]:
    """The pieces in a batch, and how many each worker may have made ahead."""
    sample_bytes = sum(tensor.nbytes for tensor in collate([maker.blank()]).values())
    piece_bytes = min(_PIECE_BYTES, BYTES_IN_FLIGHT // (2 * workers))
    piece_size = min(max(piece_bytes // sample_bytes, 1), maker.batch_size)
    pieces = math.ceil(maker.batch_size / piece_size)
    wanted = max(2, math.ceil(2 * pieces / workers))  # two batches, so that a step finds its own
    fitting = BYTES_IN_FLIGHT // (workers * piece_size * sample_bytes)
    return pieces, max(1, min(wanted, fitting))


def _from_workers(pieces: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from pieces
    except (ConnectionError, EOFError) as error:  # torch's own word comes only once it is reaped
        raise RuntimeError(f"DataLoader worker (pid unknown) broke off: {error!r}") from None


def _moved(pieces: Iterator[Any], device: torch.device, non_blocking: bool) -> Iterator[Batch]:
    for piece in pieces:
        if isinstance(piece, Exception):
            raise piece
        yield {name: tensor.to(device, non_blocking=non_blocking) for name, tensor in piece.items()}


def _start_worker(_: int) -> None:
    hardware.keep_freed_memory(_KEPT_BY_A_WORKER)
    # A signal to the whole job reaches workers too, and their death would break the last save.
    for number in interrupts.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _end_workers(running: Iterator[Any]) -> None:
    """They ignore SIGTERM, so Python's exit would wait for ever."""
    with interrupts.signals_postponed():
        torch_internals.kill_workers(running)


@dataclass(frozen=True)
class _ErrorsAsValues(Dataset[Any]):
    """An error raised in a worker would come back with a traceback pasted into its message."""

    maker: BatchMaker

    def __getitem__(self, piece: Piece) -> Batch | Exception:
        try:
            return self.maker.make(piece)
        except (InputError, RunError) as error:
            return error
