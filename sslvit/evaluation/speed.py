"""How fast a frozen model embeds images on this machine."""

import math
import time

import torch

from sslvit.backbones.base import Backbone
from sslvit.data.sources.source import Source
from sslvit.evaluation.features import Extractor
from sslvit.runtime import distributed

_SECONDS = 0.2


def images_per_second(backbone: Backbone, source: Source, extractor: Extractor) -> float:
    """Of the network alone, on one device. Every rank gets the slowest one's figure."""
    work = extractor.through(backbone, source, backbone.pooled)
    device = extractor.world.device
    count = math.ceil(work.batch_size / 2) if device.type == "cpu" else work.batch_size
    blank = torch.zeros(count, *backbone.spec.input_size, device=device)
    passes: list[float] = []
    while len(passes) < 2 or sum(passes) < _SECONDS:  # the first one warms the device up
        began = time.perf_counter()
        work.run(blank).sum().item()
        passes.append(time.perf_counter() - began)
    return count / distributed.slowest(min(passes))
