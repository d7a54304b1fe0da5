"""How fast this machine decodes images, and a frozen model embeds them."""

import math
import statistics
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import torch
from accelerate import PartialState

from sslvit.backbones.base import Backbone
from sslvit.backbones.preprocessing import evaluation_view
from sslvit.backbones.spec import BackboneSpec, Size
from sslvit.data.images.reading import UnreadableImage, open_image
from sslvit.data.sources.source import Source
from sslvit.features import windows
from sslvit.features.extraction import Extractor, decoder_for
from sslvit.runtime import clock, distributed, hardware

_SECONDS = 0.15  # to time the network for
_DECODED, _OPENED = 8, 16  # images


@dataclass(frozen=True)
class Machine:
    """What one of a command's processes has to work with."""

    ranks: int
    cores: int
    on_cpu: bool
    workers: int  # of the loader, by default

    @classmethod
    def of(cls, world: PartialState) -> Self:
        workers = hardware.default_workers(world.device)
        return cls(world.num_processes, hardware.cores(), world.device.type == "cpu", workers)

    def seconds_per_image(self, network: float, decoding: float, workers: int | None) -> float:
        """Return the time that all ranks take for one more image.

        Args:
            network: The seconds that one device computes for it.
            decoding: The seconds that one core takes to load it.
        """
        workers = self.workers if workers is None else workers
        if not workers:
            return (network + decoding) / self.ranks
        shared = decoding / self.cores if self.on_cpu else 0  # workers take the model's cores
        return max(network + shared, decoding / workers) / self.ranks


def images_per_second(
    backbone: Backbone,
    source: Source,
    extractor: Extractor,
    count: int | None = None,
    with_head: bool = False,
) -> float:
    """Return the rate of the network alone on the slowest device, `count` images at a time."""
    compute = backbone.logits if with_head else backbone.pooled
    work = replace(extractor, quiet=True).build_pass(backbone, source, compute)
    device = extractor.world.device
    count = count or math.ceil(work.batch_size / (4 if device.type == "cpu" else 1))
    blank = torch.zeros(count, *backbone.spec.input_size, device=device)
    with work.prepared():
        seconds = clock.seconds_each(lambda: work.run(blank).sum().item(), _SECONDS)
    return count / distributed.max_seconds(seconds)


def passes_per_image(spec: BackboneSpec, source: Source) -> float:
    """Return how many forward passes an image takes: one, or as many as a decoder has windows."""
    if not spec.decoder:
        return 1
    return statistics.fmean([windows.count(spec, shape) for shape in shapes_of(source)] or [1])


def shapes_of(source: Source, samples: list[int] | None = None) -> list[Size]:
    """Return the height and width of those `samples` that are readable, by default of a few."""
    shapes = []
    for data in source.iterate(samples or source.spread(_OPENED)):
        with suppress(UnreadableImage):
            width, height = open_image(data)[0].size
            shapes.append((height, width))
    return shapes


def decoding_seconds(backbone: Backbone, source: Source, extractor: Extractor) -> float:
    """Return the time in which one core of the slowest rank makes a file into the model's input."""
    decoder = decoder_for(backbone, source, extractor.resolution)
    view, samples = evaluation_view(backbone.spec), source.spread(_DECODED)

    def load(samples: list[int]) -> None:
        for data in source.iterate(samples):
            with suppress(UnreadableImage):
                view(decoder(data))

    load(samples[:1])  # which may fetch a shard, or import a codec
    seconds = clock.seconds_each(lambda: load(samples), _SECONDS / 3, warm_up=False)
    return distributed.max_seconds(seconds) / len(samples)
