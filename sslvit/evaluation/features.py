"""A frozen model's output for every sample, exactly once and in order, on any ranks."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from torchvision.transforms import Compose, PILToTensor, Resize

from sslvit import faults, hardware
from sslvit.backbones.base import Backbone
from sslvit.backbones.view import evaluation_view
from sslvit.console import Progress, is_main, warn
from sslvit.data import contrast, stream
from sslvit.data.images import Decoder
from sslvit.data.order import Ints
from sslvit.data.source import Source
from sslvit.errors import RunError, require, some_of

_TOKENS_PER_BATCH = {"cpu": 4096, "cuda": 65536}


class Extracted(NamedTuple):
    values: Tensor  # [N, width] in fp32, on the host of every rank
    samples: Ints  # those that could be read
    unreadable: list[str]  # the keys of the others


def counts(train: Extracted, val: Extracted) -> dict[str, object]:
    unreadable = {"train": train.unreadable, "val": val.unreadable}
    return {"train_samples": len(train.samples), "unreadable": unreadable}


def decoder_for(backbone: Backbone, source: Source) -> Decoder:
    return Decoder(len(backbone.spec.mean), source.value_range or backbone.spec.value_range)


@dataclass(frozen=True)
class Extractor:
    accelerator: Accelerator
    precision: str
    workers: int | None = None
    quiet: bool = False

    def features(self, backbone: Backbone, source: Source) -> Extracted:
        return self.outputs(backbone, source, backbone.pooled)

    @faults.explained("Use a smaller image size, half precision or fewer images.")
    @torch.no_grad()
    def outputs(
        self, backbone: Backbone, source: Source, compute: Callable[[Tensor], Tensor]
    ) -> Extracted:
        """`compute` of each normalised image."""
        device = self.accelerator.device
        backbone.to(device).eval()
        tokens = math.prod(backbone.image_size) // backbone.patch_size**2
        size = max(1, _TOKENS_PER_BATCH.get(device.type, 8192) // tokens)
        decoder = decoder_for(backbone, source)
        if is_main() and not self.quiet:
            contrast.glance_at(source, decoder)
        batches = stream.EvaluationBatches(source, decoder, evaluation_view(backbone.spec), size)

        def run(images: Tensor) -> Tensor:
            # One pass would not repay compiling.
            with (
                hardware.autocast(device, self.precision),
                torch.compiler.set_stance("force_eager"),
            ):
                return compute(backbone.normalize(images))

        blank = torch.zeros(1, *backbone.spec.preprocessing()["input_size"], device=device)
        return self._collect(batches, run, width=run(blank).shape[1])

    def pixels(self, source: Source, decoder: Decoder, side: int) -> Extracted:
        """Each whole image shrunk to a square of that side, from 0 to 255."""
        view = Compose([Resize((side, side)), PILToTensor()])
        batches = stream.EvaluationBatches(source, decoder, view, 256)
        return self._collect(batches, lambda images: images.flatten(1), decoder.channels * side**2)

    def _collect(
        self, batches: stream.EvaluationBatches, run: Callable[[Tensor], Tensor], width: int
    ) -> Extracted:
        accelerator, source, size = self.accelerator, batches.source, batches.batch_size
        device, ranks = accelerator.device, accelerator.num_processes
        found, bad = torch.empty(len(source), width), torch.empty(len(source), dtype=torch.bool)
        # Ranks take whole batches in turn, so a sample's output does not depend on their number.
        mine = range(accelerator.process_index, len(batches), ranks)
        with (
            stream.load(batches, mine, self.workers, device) as loaded,
            Progress("Embedding", len(source), quiet=self.quiet) as progress,
        ):
            for rows, flags in zip(found.split(size * ranks), bad.split(size * ranks), strict=True):
                part = torch.zeros(size, width + 1, device=device)  # gathering needs one shape
                if (batch := next(loaded, None)) is not None:
                    count = len(batch["images"])
                    part[:count, :-1], part[:count, -1] = run(batch["images"]), batch["unreadable"]
                part = accelerator.gather(part)[: len(rows)].cpu()
                rows[:], flags[:] = part[:, :-1], part[:, -1] > 0
                if not rows.isfinite().all():
                    raise RunError(f"The model's outputs are not finite in {self.precision}.")
                progress.advance(len(rows))
        return _without(bad.numpy(), found, source, self.quiet)


def _without(bad: np.ndarray, found: Tensor, source: Source, quiet: bool) -> Extracted:
    if not bad.any():
        return Extracted(found, np.arange(len(source)), [])
    require(not bad.all(), f"None of the images in {source.name} can be read.")
    keys = list(itertools.compress(source.keys(), bad))
    if not quiet:
        warn(f"Unreadable in {source.name}, and left out: {some_of(keys)}.")
    return Extracted(found[~bad], np.flatnonzero(~bad), keys)
