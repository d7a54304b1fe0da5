"""A frozen backbone's output for every sample, exactly once and in order, on any ranks."""

import math
from dataclasses import dataclass

import numpy as np
import timm.data
import torch
from accelerate import Accelerator
from torch import Tensor

from sslvit import hardware
from sslvit.backbones.base import Backbone
from sslvit.console import Progress
from sslvit.data import stream
from sslvit.data.order import Ints
from sslvit.data.source import Source
from sslvit.errors import RunError

_TOKENS_PER_BATCH = {"cpu": 4096, "cuda": 65536}


@dataclass(frozen=True)
class Extractor:
    accelerator: Accelerator
    precision: str
    workers: int | None = None

    @torch.no_grad()
    def features(self, backbone: Backbone, source: Source, samples: Ints | None = None) -> Tensor:
        """Pooled, [N, D] in fp32, on the host of every rank."""
        accelerator = self.accelerator
        device, ranks = accelerator.device, accelerator.num_processes
        backbone.to(device).eval()
        samples = np.arange(len(source)) if samples is None else samples
        tokens = math.prod(backbone.image_size) // backbone.patch_size**2
        size = max(1, _TOKENS_PER_BATCH.get(device.type, 8192) // tokens)
        view = timm.data.create_transform(**backbone.spec.preprocessing(), normalize=False)
        batches = stream.EvaluationBatches(source, view, samples, size)

        # Ranks take whole batches in turn, so a sample's features do not depend on their number.
        features = torch.empty(len(samples), backbone.dim)
        mine = range(accelerator.process_index, len(batches), ranks)
        with (
            stream.load(batches, mine, self.workers, device) as loaded,
            Progress("Embedding", len(samples)) as progress,
        ):
            for rows in features.split(size * ranks):
                pooled = torch.zeros(size, backbone.dim, device=device)  # gathering needs one shape
                if (batch := next(loaded, None)) is not None:
                    with hardware.autocast(device, self.precision):
                        images = backbone.normalize(batch["images"])
                        pooled[: len(images)] = backbone(images).pooled
                rows.copy_(accelerator.gather(pooled)[: len(rows)])
                if not rows.isfinite().all():
                    raise RunError(f"The model's features are not finite in {self.precision}.")
                progress.advance(len(rows))
        return features
