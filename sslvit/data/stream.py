"""Batches for one rank: shuffled and seeded for training, each sample once for evaluation."""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from sslvit import hardware, seeds
from sslvit.data.order import Ints, Order
from sslvit.data.source import Source
from sslvit.errors import InputError

Batch = dict[str, Tensor]
Transform = Callable[[Image.Image], Batch]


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
    """Micro-batch `i` of this rank. It has no state: any worker can make any of them."""

    source: Source
    transform: Transform
    order: Order
    split: Split

    def __getitem__(self, i: int) -> Batch:
        step, micro = divmod(i, self.split.accumulation)
        return self.at(self.split.part(self.order.batch(step, self.split.batch_size), micro))

    def at(self, positions: Ints) -> Batch:
        samples = self.order.samples_at(positions).tolist()
        views = []
        for position, sample, (data, label) in zip(
            positions.tolist(), samples, self.source.read(samples), strict=True
        ):
            image = self.source.decode(sample, data)
            seeds.seed_host(self.order.seed, "view", position)
            views.append({**self.transform(image), "labels": label})
        return default_collate(views)

    def steps(self, start: int, stop: int, workers: int | None, device: torch.device) -> "Batches":
        each = self.split.accumulation
        return load(self, range(start * each, stop * each), workers, device)


@dataclass(frozen=True)
class EvaluationBatches(Dataset[Batch]):
    """Batch `i` of the samples, in their order. The last one may be short; none is padded."""

    source: Source
    view: Callable[[Image.Image], Tensor]
    batch_size: int

    def __len__(self) -> int:
        return math.ceil(len(self.source) / self.batch_size)

    def __getitem__(self, i: int) -> Batch:
        samples = range(len(self.source))[i * self.batch_size : (i + 1) * self.batch_size]
        contents = zip(samples, self.source.read(samples), strict=True)
        views = [self.view(self.source.decode(sample, data)) for sample, (data, _) in contents]
        return {"images": default_collate(views)}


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
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # or starting would draw from the global one
        )
        for batch in loader:
            if isinstance(batch, InputError):
                raise batch
            yield {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}

    return closing(on_device())


@dataclass(frozen=True)
class _ErrorsAsValues(Dataset[Any]):
    """An error raised in a worker would come back with a traceback pasted into its message."""

    batches: Dataset[Batch]

    def __getitem__(self, i: int) -> Batch | InputError:
        try:
            return self.batches[i]
        except InputError as error:
            return error
