"""Batches for one rank: shuffled and seeded for training, each sample once for evaluation."""

import math
import signal
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from sslvit import hardware, seeds
from sslvit.data.images import Decoder, UnreadableImage
from sslvit.data.order import Ints, Order
from sslvit.data.source import Source
from sslvit.errors import InputError, RunError

Batch = dict[str, Tensor]
Transform = Callable[[Image.Image], Batch]

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_STAND_INS = 100  # samples tried in place of an unreadable one
_NAMED = 20  # unreadable images that one process names


@dataclass(frozen=True)
class Split:
    """A global batch dealt to ranks and micro-batches, as evenly as its size allows."""

    batch_size: int
    rank: int = 0
    ranks: int = 1
    accumulation: int = 1
    node: range | None = None  # the ranks on this machine, if there are several

    def part(self, positions: Ints, micro: int) -> Ints:
        """A node takes one stretch, to need few shards, and deals it out in turn, to mix them."""
        node = self.node or range(self.rank, self.rank + 1)
        ours = np.concatenate(np.array_split(positions, self.ranks)[node.start : node.stop])
        return ours[node.index(self.rank) :: len(node)][micro :: self.accumulation]

    @property
    def micro_batch_size(self) -> int:
        return math.ceil(self.batch_size / (self.ranks * self.accumulation))


@dataclass(frozen=True)
class TrainingBatches(Dataset[Batch]):
    """Micro-batch `i` of this rank. It depends on nothing before it: any worker can make it."""

    source: Source
    transform: Transform
    order: Order
    split: Split
    decoder: Decoder = field(default_factory=Decoder)
    _named: set[int] = field(default_factory=set)

    def __getitem__(self, i: int) -> Batch:
        step, micro = divmod(i, self.split.accumulation)
        positions = self._positions(step, micro)
        samples = self.order.samples_at(positions).tolist()
        if self.source.is_fetched:
            self.source.expect(samples)  # so that several shards come at once
        contents = self.source.read(samples)
        if self.source.is_fetched:  # half a shard ahead in each lane
            ahead = self.order.lanes * int(self.order.sizes.mean()) // (2 * self.split.batch_size)
            self.source.expect(self.order.samples_at(self._positions(step + ahead, micro)).tolist())

        views = []
        for position, sample, content in zip(positions.tolist(), samples, contents, strict=True):
            image, label, replaced = self._readable(sample, *content)
            seeds.seed_host(self.order.seed, "view", position)
            views.append({**self.transform(image), "labels": label, "unreadable": replaced})
        return collate(views)

    def _positions(self, step: int, micro: int) -> Ints:
        return self.split.part(self.order.batch(step, self.split.batch_size), micro)

    def _readable(self, sample: int, data: bytes, label: int) -> tuple[Image.Image, int, bool]:
        """In place of an unreadable image comes the next readable one as stored, with its label."""
        for skipped in range(_STAND_INS):
            try:
                return self.decoder(data), label, skipped > 0
            except UnreadableImage as error:
                if sample not in self._named and len(self._named) < _NAMED:
                    self._named.add(sample)
                    key = self.source.key(sample)
                    print(f"Warning: Cannot read {key} ({error}): replaced.", file=sys.stderr)
            sample = (sample + 1) % len(self.source)
            ((data, label),) = self.source.read([sample])
        raise InputError(
            f"{_STAND_INS} images in a row cannot be read in {self.source.name}, up to "
            f"{self.source.key(sample)}. Check that data."
        )

    def steps(self, start: int, stop: int, workers: int | None, device: torch.device) -> "Batches":
        each = self.split.accumulation
        return load(self, range(start * each, stop * each), workers, device)


@dataclass(frozen=True)
class EvaluationBatches(Dataset[Batch]):
    """Batch `i` of the samples, in their order. The last one may be short; none is padded."""

    source: Source
    decoder: Decoder
    view: Callable[[Image.Image], Tensor]
    batch_size: int

    def __len__(self) -> int:
        return math.ceil(len(self.source) / self.batch_size)

    def __getitem__(self, i: int) -> Batch:
        everything, start = range(len(self.source)), i * self.batch_size
        contents = self.source.read(everything[start : start + self.batch_size])
        if self.source.is_fetched:
            self.source.expect(everything[start + max(self.source.shard_sizes) :][:1])
        return collate([self._view(data) for data, _ in contents])

    def _view(self, data: bytes) -> dict[str, Any]:
        try:
            return {"images": self.view(self.decoder(data)), "unreadable": False}
        except UnreadableImage:
            blank = self.decoder.convert(Image.new("L", (1, 1)))
            return {"images": self.view(blank), "unreadable": True}


def collate(samples: list[dict[str, Any]]) -> Batch:
    """Images stay interleaved, as they were decoded: the device separates channels faster."""

    def stack(values: list[Any]) -> Tensor:
        if isinstance(first := values[0], Tensor) and first.ndim > 2 and first.stride(-3) == 1:
            return default_collate([each.movedim(-3, -1) for each in values]).movedim(-1, -3)
        return default_collate(values)

    return {name: stack([sample[name] for sample in samples]) for name in samples[0]}


Batches = closing[Generator[Batch, None, None]]


def load(
    batches: Dataset[Batch], numbers: Sequence[int], workers: int | None, device: torch.device
) -> Batches:
    """The numbered batches on the device, in order. Leaving the context stops the workers."""

    def on_device() -> Generator[Batch, None, None]:
        loader = DataLoader(
            _ErrorsAsValues(batches),
            batch_size=None,
            sampler=numbers,
            num_workers=hardware.default_workers(device) if workers is None else workers,
            worker_init_fn=_start_worker,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # or starting would draw from the global one
        )
        running: Any = iter(loader)
        try:
            for batch in running:
                if isinstance(batch, Exception):
                    raise batch
                yield {name: each.to(device, non_blocking=True) for name, each in batch.items()}
        finally:
            if loader.num_workers:  # they ignore SIGTERM, so Python's exit would wait for ever
                running._shutdown_workers()
                for worker in running._workers:
                    worker.kill()

    return closing(on_device())


def _start_worker(_: int) -> None:
    hardware.keep_freed_memory()
    # A signal to the whole job reaches workers too, and their death would break the last save.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@dataclass(frozen=True)
class _ErrorsAsValues(Dataset[Any]):
    """An error raised in a worker would come back with a traceback pasted into its message."""

    batches: Dataset[Batch]

    def __getitem__(self, i: int) -> Batch | Exception:
        try:
            return self.batches[i]
        except (InputError, RunError) as error:
            return error
