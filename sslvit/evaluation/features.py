"""A frozen model's output for every sample, exactly once and in order, on any ranks."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather
from timm.data.transforms import MaybePILToTensor
from torch import Tensor
from torchvision.transforms import Compose, Resize

from sslvit.backbones.base import Backbone
from sslvit.backbones.preprocessing import evaluation_view
from sslvit.data import contrast
from sslvit.data.images.decoder import Decoder
from sslvit.data.images.formats.base import Resolution
from sslvit.data.loading import loader
from sslvit.data.loading.batches import EvaluationBatches
from sslvit.data.loading.order import Ints
from sslvit.data.sources.source import Source
from sslvit.errors import RunError, require, some_of
from sslvit.runtime import distributed, faults, hardware
from sslvit.runtime.console import Progress, is_main, warn

SMALLER_JOB = "Use a smaller image size, half precision or fewer images."
_TOKENS_PER_BATCH = {"cpu": 4096, "cuda": 65536}
_TOKEN_WIDTH = 768  # ViT-B's
_BYTES_PER_DOWNLOAD = 64 << 20  # each one makes the host wait for the device


class Extracted(NamedTuple):
    values: Tensor  # [N, width] in fp32, on the host of every rank
    samples: Ints  # those that could be read
    unreadable: list[str]  # the keys of the others


def counts(train: Extracted, val: Extracted) -> dict[str, object]:
    unreadable = {"train": train.unreadable, "val": val.unreadable}
    return {"train_samples": len(train.samples), "unreadable": unreadable}


def decoder_for(
    backbone: Backbone, source: Source, resolution: Resolution | None = None
) -> Decoder:
    """A packed dataset's own value range serves a model that has no scale by band."""
    decoder = Decoder(**backbone.spec.decoding(), resolution=resolution)
    if source.value_range and not decoder.band_ranges:
        return replace(decoder, value_range=source.value_range)
    return decoder


def batch_size(backbone: Backbone, device: torch.device) -> int:
    """A Swin starts with many tokens, but narrow ones, so they count by their width."""
    first = math.prod(backbone.image_size) // backbone.patch_size**2
    tokens = max(backbone.num_patches, first * backbone.stem_dim // _TOKEN_WIDTH)
    return max(1, _TOKENS_PER_BATCH.get(device.type, 8192) // tokens)


@dataclass(frozen=True)
class Extractor:
    world: PartialState
    precision: str
    workers: int | None = None
    quiet: bool = False
    resolution: Resolution | None = None  # without one, the pixels are exactly the library's

    def features(self, backbone: Backbone, source: Source) -> Extracted:
        return self.outputs(backbone, source, backbone.pooled)

    @faults.explained(SMALLER_JOB)
    @torch.no_grad()
    def outputs(
        self, backbone: Backbone, source: Source, compute: Callable[[Tensor], Tensor]
    ) -> Extracted:
        """`compute` of each normalised image."""
        device = self.world.device
        backbone.to(device).eval()
        size, decoder = batch_size(backbone, device), decoder_for(backbone, source, self.resolution)
        if is_main() and not self.quiet:
            contrast.glance_at(source, decoder)
        batches = EvaluationBatches(source, decoder, evaluation_view(backbone.spec), size)

        def run(images: Tensor) -> Tensor:
            # One pass would not repay compiling.
            with (
                hardware.autocast(device, self.precision),
                torch.compiler.set_stance("force_eager"),
            ):
                return compute(backbone.normalize(images))

        blank = torch.zeros(1, *backbone.spec.input_size, device=device)
        return self._collect(batches, run, width=run(blank).shape[1])

    def pixels(self, source: Source, decoder: Decoder, side: int) -> Extracted:
        """Each whole image shrunk to a square of that side, from 0 to 255."""
        view = Compose([Resize((side, side)), MaybePILToTensor()])
        batches = EvaluationBatches(source, decoder, view, 256)
        return self._collect(batches, lambda images: images.flatten(1), decoder.channels * side**2)

    def _collect(
        self, batches: EvaluationBatches, run: Callable[[Tensor], Tensor], width: int
    ) -> Extracted:
        world, source, size = self.world, batches.source, batches.batch_size
        device, ranks = world.device, world.num_processes
        found, bad = torch.empty(len(source), width), torch.empty(len(source), dtype=torch.bool)
        # Ranks take whole batches in turn, so a sample's output does not depend on their number.
        mine = range(world.process_index, len(batches), ranks)
        at_once = size * ranks * min(max(_BYTES_PER_DOWNLOAD // (4 * width * size * ranks), 1), 64)
        with (
            loader.load(batches, mine, self.workers, device) as loaded,
            Progress("Embedding", len(source), quiet=self.quiet) as progress,
        ):
            for rows, flags in zip(found.split(at_once), bad.split(at_once), strict=True):
                turns = math.ceil(len(rows) / (size * ranks))
                parts = torch.zeros(turns, size, width + 1, device=device)  # one shape, to gather
                for part, batch in zip(parts, loaded, strict=False):
                    count = len(batch["images"])
                    part[:count, :-1], part[:count, -1] = run(batch["images"]), batch["unreadable"]
                    progress.advance(min(count * ranks, progress.total - progress.done))
                distributed.meet()
                in_order = gather(parts[None]).transpose(0, 1).flatten(0, 2)[: len(rows)].cpu()
                rows[:], flags[:] = in_order[:, :-1], in_order[:, -1] > 0
                if not rows.isfinite().all():
                    raise RunError(f"The model's outputs are not finite in {self.precision}.")
        return _without(bad.numpy(), found, source, self.quiet)


def _without(bad: np.ndarray, found: Tensor, source: Source, quiet: bool) -> Extracted:
    if not bad.any():
        return Extracted(found, np.arange(len(source)), [])
    require(not bad.all(), f"None of the images in {source.name} can be read.")
    keys = list(itertools.compress(source.keys(), bad))
    if not quiet:
        warn(f"Unreadable in {source.name}, and left out: {some_of(keys)}.")
    return Extracted(found[~bad], np.flatnonzero(~bad), keys)
