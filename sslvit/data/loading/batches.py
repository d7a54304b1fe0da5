"""Batches for one rank: shuffled and seeded for training, each sample once for evaluation."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sslvit.data.images.decoder import Decoder, Pixels
from sslvit.data.images.reading import UnreadableImage
from sslvit.data.loading.loader import Batch, Batches, Example, Piece, collate, load
from sslvit.data.loading.order import Ints, Order
from sslvit.data.loading.stream_order import WindowOrder
from sslvit.data.sources.source import Source
from sslvit.data.targets import Targets
from sslvit.errors import InputError
from sslvit.runtime import seeds
from sslvit.runtime.schedules import Step

Transform = Callable[..., Batch]  # of `Pixels`, and of any extra_input
ExtraInput = Callable[[int, bytes], Any]  # from a sample's number and file to what goes with it
SampleReader = Callable[[int, bytes], Any]  # from the same to what the transform takes

_MAX_REPLACEMENTS = 100  # samples tried in place of an unreadable one
_MAX_REPORTED = 20  # unreadable images that one process warns of
# So many loss batches mix the lanes of one stretch of the batch, as a node's eight GPUs would.
# A node that takes whole stretches needs only its part of the shards.
LOSS_BATCHES_PER_STRETCH = 8


@dataclass(frozen=True)
class Split:
    """A global batch dealt to ranks and micro-batches, as evenly as its size allows."""

    batch_size: int
    rank: int = 0
    ranks: int = 1
    accumulation: int = 1
    node: range | None = None  # the ranks on this machine, if there are several

    def part(self, positions: Ints, micro: int) -> Ints:
        """Return the positions of this rank's micro-batch, from those of the global batch."""
        # A node takes one stretch, to need few shards, and deals it out in turn, to mix them.
        node = self.node or range(self.rank, self.rank + 1)
        ours = np.concatenate(np.array_split(positions, self.ranks)[node.start : node.stop])
        return ours[node.index(self.rank) :: len(node)][micro :: self.accumulation]

    @property
    def micro_batch_size(self) -> int:
        return math.ceil(self.batch_size / (self.ranks * self.accumulation))

    def counts(self, micro: int) -> bool:
        """Return whether this rank's micro-batch adds to the loss."""
        return True

    def seed(self, micro: int) -> tuple[int, int]:
        """Return the numbers that give a micro-batch random draws of its own."""
        return self.rank, micro


@dataclass(frozen=True)
class LossBatchSplit(Split):
    """A global batch cut into the same micro-batches for any number of ranks.

    Each is one loss batch. A rank that has run out repeats one, which does not count, so that all
    ranks take equally many forward passes.
    """

    loss_batches: int = 1

    def part(self, positions: Ints, micro: int) -> Ints:
        stretch, turn = divmod(self._number(micro), LOSS_BATCHES_PER_STRETCH)
        first = stretch * LOSS_BATCHES_PER_STRETCH
        parts = np.array_split(positions, self.loss_batches)[first:][:LOSS_BATCHES_PER_STRETCH]
        return np.concatenate(parts)[turn :: len(parts)]

    @property
    def micro_batch_size(self) -> int:
        return math.ceil(self.batch_size / self.loss_batches)

    def counts(self, micro: int) -> bool:
        return micro < len(self._ours())

    def seed(self, micro: int) -> tuple[int, int]:
        return 0, self._number(micro)

    def _ours(self) -> range:
        return share_of(self.loss_batches, self.rank, self.ranks)

    def _number(self, micro: int) -> int:
        return min(self._ours().start + micro, self._ours().stop - 1)


def share_of(count: int, rank: int, ranks: int) -> range:
    """Return a rank's items when `count` are dealt out evenly. The first ranks get any more."""
    each, rest = divmod(count, ranks)
    return range(rank * each + min(rank, rest), (rank + 1) * each + min(rank + 1, rest))


@dataclass(frozen=True)
class Length:
    order: Order | WindowOrder
    batch_size: int
    steps_for: Callable[[int], int]  # given the samples in an epoch

    def steps(self, done: int) -> int:
        """Return the run's steps. In a stream's first epoch, estimate them from those `done`."""
        return max(done, self.steps_for(self.order.epoch_size(done * self.batch_size)))


class Phase(NamedTuple):
    """The decoder and transform that turn a file into its views, for one part of the run."""

    decoder: Decoder
    transform: Transform


@dataclass(frozen=True)
class TrainingBatches:
    """This rank's micro-batches. One depends on nothing before it: any worker can make it."""

    source: Source
    transform: Transform
    order: Order | WindowOrder
    split: Split
    decoder: Decoder = field(default_factory=Decoder)
    length: Length | None = None  # of the run, past which nothing is fetched
    extra_input: ExtraInput | None = None
    earlier: Sequence[Phase] = ()  # before that of `decoder` and `transform`; they need `length`
    targets: Targets | None = None  # of `source`, in place of its stored labels
    reader: SampleReader | None = None  # in place of `decoder`
    _reported: set[int] = field(default_factory=set)

    @property
    def batch_size(self) -> int:
        return self.split.micro_batch_size

    @property
    def phases(self) -> list[Phase]:
        return [*self.earlier, Phase(self.decoder, self.transform)]

    def __getitem__(self, i: int) -> Batch:
        return self.make(Piece(i))

    def make(self, piece: Piece) -> Batch:
        step, micro = divmod(piece.batch, self.split.accumulation)
        total = self.length.steps(step) if self.length else sys.maxsize
        if step >= total:  # workers run ahead
            return {}
        positions = piece.of(self._positions(step, micro).tolist())
        samples = self.order.samples_at(np.array(positions, dtype=np.int64)).tolist()
        if self.source.is_fetched:
            self.source.prefetch(samples)  # so that several shards come at once

        decoder, transform = Step(step, total).pick(self.phases)
        views, used = [], []
        files = self.source.iterate(samples)
        for position, sample, data in zip(positions, samples, files, strict=True):
            inputs, readable = self._decode(decoder, sample, data)
            seeds.seed_host(self.order.seed, "view", position)
            views.append({**transform(*inputs), "unreadable": readable != sample})
            used.append(readable)
        labels = self.targets.values[used] if self.targets else self.source.labels(used)
        if self.source.is_fetched and piece.number == 0:
            self._fetch_ahead(step, micro, total)
        return collate(views) | {"labels": torch.from_numpy(labels)} if views else {}

    def blank(self) -> Example:
        return blank_sample(self.transform, self.decoder)

    def _fetch_ahead(self, step: int, micro: int, total: int) -> None:
        size = self.split.batch_size
        later = self.order.look_ahead(step * size, end=total * size)
        if later is not None:
            samples = self.order.samples_at(self._positions(later // size, micro))
            self.source.prefetch(samples.tolist())

    def _positions(self, step: int, micro: int) -> Ints:
        return self.split.part(self.order.batch(step, self.split.batch_size), micro)

    def _decode(self, decoder: Decoder, sample: int, data: bytes) -> tuple[list[Any], int]:
        """Return the transform's arguments and their sample, a neighbour if this is unreadable."""
        for _ in range(_MAX_REPLACEMENTS):
            try:
                image = self.reader(sample, data) if self.reader else decoder(data)
                inputs = [image, self.extra_input(sample, data)] if self.extra_input else [image]
                return inputs, sample
            except UnreadableImage as error:
                if sample not in self._reported and len(self._reported) < _MAX_REPORTED:
                    self._reported.add(sample)
                    key = self.source.key(sample)
                    print(f"Warning: Cannot read {key} ({error}): replaced.", file=sys.stderr)
            sample = self.source.replacement_for(sample)
            data = self.source.read(sample)
        raise InputError(
            f"{_MAX_REPLACEMENTS} images in a row cannot be read in {self.source.name}, up to "
            f"{self.source.key(sample)}. Check that data."
        )

    def steps(
        self, start: int, stop: int | None, workers: int | None, device: torch.device
    ) -> Batches:
        """Load the micro-batches of steps `start` to `stop`, or without end if it is None."""
        per_step = self.split.accumulation
        micro_batches = range(start * per_step, stop * per_step if stop else 2**40)
        return load(self, micro_batches, workers, device)


@dataclass(frozen=True)
class EvaluationBatches:
    """Batches of the samples in their order. The last may be short; none is padded."""

    source: Source
    decoder: Decoder
    view: Callable[[Pixels], Tensor]
    batch_size: int

    def __len__(self) -> int:
        return math.ceil(len(self.source) / self.batch_size)

    def make(self, piece: Piece) -> Batch:
        rest = range(len(self.source))[piece.batch * self.batch_size :]
        samples = piece.of(rest[: self.batch_size])
        views = [self._view(data) for data in self.source.iterate(samples)]
        if self.source.is_fetched:
            self.source.prefetch(rest[max(self.source.shard_sizes) :][:1])
        return collate(views)

    def blank(self) -> Example:
        return {"images": self.view(self.decoder.blank(1)), "unreadable": True}

    def _view(self, data: bytes) -> Example:
        try:
            return {"images": self.view(self.decoder(data)), "unreadable": False}
        except UnreadableImage:
            return self.blank()


def blank_sample(transform: Transform, decoder: Decoder, label: object = 0) -> Example:
    return {**transform(decoder.blank(256)), "labels": label, "unreadable": False}
