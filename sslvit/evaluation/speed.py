"""How fast this machine decodes images, and a frozen model embeds them."""

import math
import statistics
import time
from contextlib import suppress

import torch

from sslvit.backbones.base import Backbone
from sslvit.data.images.decoder import Decoder
from sslvit.data.images.reading import UnreadableImage
from sslvit.data.sources.source import Source
from sslvit.evaluation.features import Extractor
from sslvit.runtime import distributed

_SECONDS = 0.2
_DECODED = 8  # images


def images_per_second(
    backbone: Backbone, source: Source, extractor: Extractor, count: int | None = None
) -> float:
    """Of the network alone, on one device, `count` at a time. The slowest rank's figure."""
    work = extractor.through(backbone, source, backbone.pooled)
    device = extractor.world.device
    count = count or math.ceil(work.batch_size / (2 if device.type == "cpu" else 1))
    blank = torch.zeros(count, *backbone.spec.input_size, device=device)
    passes: list[float] = []
    with work.readied():
        while len(passes) < 2 or sum(passes) < _SECONDS:  # the first one warms the device up
            began = time.perf_counter()
            work.run(blank).sum().item()
            passes.append(time.perf_counter() - began)
    return count / distributed.slowest(min(passes))


def decoded_per_second(source: Source, decoder: Decoder) -> float:
    """On one core, by the median image. The slowest rank's figure."""
    times = []
    for data, _ in source.iterate(source.spread(_DECODED)):
        began = time.perf_counter()
        with suppress(UnreadableImage):
            decoder(data)
        times.append(time.perf_counter() - began)
    return 1 / distributed.slowest(statistics.median(times))
