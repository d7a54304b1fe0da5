"""A frozen model's output for every sample, exactly once and in order, on any ranks."""

import itertools
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.backbones.preprocessing import evaluation_view
from sslvit.data import contrast
from sslvit.data.images.decoder import Decoder, Pixels
from sslvit.data.images.formats.base import Resolution
from sslvit.data.loading import loader
from sslvit.data.loading.batches import EvaluationBatches
from sslvit.data.loading.order import Ints
from sslvit.data.sources.source import Source
from sslvit.data.sources.subset import Subset
from sslvit.errors import RunError, require, some_of
from sslvit.evaluation.forward_pass import ForwardPass
from sslvit.evaluation.side_by_side import side_by_side
from sslvit.runtime import distributed, faults
from sslvit.runtime.console import Progress, is_main, say, warn

SMALLER_JOB = "Use a smaller image size, half precision or fewer images."
_TOKENS_PER_BATCH = {"cpu": 4096, "cuda": 65536}
_TOKEN_WIDTH = 768  # ViT-B's
_TRIED = 8  # images, to see whether a model overflows
_BYTES_PER_DOWNLOAD = 64 << 20  # each one makes the host wait for the device


class Extracted(NamedTuple):
    values: Tensor  # [N, width] in fp32, on the host of every rank
    samples: Ints  # those that could be read
    unreadable: list[str]  # the keys of the others


class Pass(NamedTuple):
    """From a file to a row of outputs."""

    decoder: Decoder
    view: Callable[[Pixels], Tensor]
    batch_size: int
    run: Callable[[Tensor], Tensor]
    width: int
    readied: Callable[[], AbstractContextManager[int]] = lambda: nullcontext(1)  # see ForwardPass
    in_fp32: Callable[[Tensor], Tensor] | None = None  # in place of `run`, where that overflows


Sink = Callable[[slice, Tensor], None]  # takes samples' rows, of NaN where they are unreadable


def decoder_for(
    backbone: Backbone, source: Source, resolution: Resolution | None = None
) -> Decoder:
    """A packed dataset's own value range serves a model that has no scale by band."""
    decoder = Decoder(**backbone.spec.decoding(), resolution=resolution)
    if source.value_range and not decoder.band_ranges:
        as_stored = source.eight_bit or backbone.spec.eight_bit
        ranges = None if as_stored else (source.value_range,) * decoder.channels
        return replace(decoder, value_range=source.value_range, band_ranges=ranges)
    return decoder


def ample_resolution(backbone: Backbone) -> Resolution:
    """For features that need not be exactly the library's: large photos are not decoded whole."""
    return Resolution(0, 2 * max(backbone.image_size))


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
    cached: bool = False  # whether features are kept for the next command
    forgiving: bool = False  # whether outputs that are not finite count as zeros
    whole: bool = False  # whether every model sees the whole image, whatever its own view
    falls_back: bool = False  # whether fp32 may stand in for an fp16 that overflows

    def suited_to(self, backbones: Iterable[Backbone], source: Source) -> "Extractor":
        """Return one in fp32 if it may fall back, and a model overflows on the first images."""
        if not self.falls_back:
            return self
        some, device = Subset(source, np.sort(source.spread(_TRIED))), self.world.device
        for backbone in backbones:
            work = replace(self, quiet=True).through(backbone, source, backbone.pooled)
            batch = EvaluationBatches(some, work.decoder, work.view, _TRIED).make(loader.Piece(0))
            finite = work.run(batch["images"].to(device)).isfinite().all()
            backbone.cpu()
            if distributed.meet(not finite):
                say("The model overflows in fp16, so it runs in fp32.")
                return replace(self, precision="fp32", falls_back=False)
        return self

    def outputs(
        self, backbone: Backbone, source: Source, compute: Callable[[Tensor], Tensor]
    ) -> Extracted:
        """`compute` of each normalised image."""
        work = self.through(backbone, source, compute)
        found = torch.empty(len(source), work.width)
        self.run(work, source, found.__setitem__)
        return self.readable(found, source)

    @faults.explained(SMALLER_JOB)
    def through(
        self,
        backbone: Backbone,
        source: Source,
        compute: Callable[[Tensor], Tensor],
        whole: bool = False,
    ) -> Pass:
        """With `whole`, an image is stretched to the model's size, and nothing is cropped."""
        device, decoder = self.world.device, decoder_for(backbone, source, self.resolution)
        backbone.to(device).eval()
        if is_main() and not self.quiet:
            contrast.glance_at(source, decoder)

        run = ForwardPass(backbone, compute, device, self.precision, self.forgiving)
        view = evaluation_view(backbone.spec.seen_whole() if whole or self.whole else backbone.spec)
        width = run(torch.zeros(1, *backbone.spec.input_size, device=device)).shape[1]
        in_fp32 = replace(run, precision="fp32") if self.falls_back else None
        return Pass(decoder, view, batch_size(backbone, device), run, width, run.readied, in_fp32)

    @faults.explained(SMALLER_JOB)
    def run(self, work: Pass, source: Source, sink: Sink) -> None:
        """Give every row to every rank's `sink`. One that overflowed comes again, from fp32."""
        overflowed = self._run(work, source, sink)
        if len(overflowed) and work.in_fp32:
            again = work._replace(run=work.in_fp32, readied=lambda: nullcontext(1), in_fp32=None)

            def one_by_one(part: slice, rows: Tensor) -> None:
                for sample, row in zip(overflowed[part].tolist(), rows, strict=True):
                    sink(slice(sample, sample + 1), row[None])

            replace(self, precision="fp32").run(again, Subset(source, overflowed), one_by_one)

    def _run(self, work: Pass, source: Source, sink: Sink) -> Ints:
        """Return the samples whose outputs were not finite, if those can be computed again."""
        world, size, width = self.world, work.batch_size, work.width
        batches = EvaluationBatches(source, work.decoder, work.view, size)
        device, ranks = world.device, world.num_processes
        # Ranks take whole batches in turn, so a sample's output does not depend on their number.
        mine = range(world.process_index, len(batches), ranks)
        at_once = size * ranks * min(max(_BYTES_PER_DOWNLOAD // (4 * width * size * ranks), 1), 64)

        failed = torch.zeros(len(source), dtype=torch.bool)

        def rows_of(batch: loader.Batch) -> Tensor:
            return torch.cat([work.run(batch["images"]).float(), batch["unreadable"][:, None]], 1)

        with (
            loader.load(batches, mine, self.workers, device) as loaded,
            work.readied() as most,
            side_by_side(rows_of, loaded, min(most, len(mine))) as finished,
            Progress("Embedding", len(source), quiet=self.quiet) as progress,
        ):
            for start in range(0, len(source), at_once):
                stop = min(start + at_once, len(source))
                turns = math.ceil((stop - start) / (size * ranks))
                parts = torch.zeros(turns, size, width + 1, device=device)  # one shape, to gather
                for part, found in zip(parts, finished, strict=False):
                    part[: len(found)] = found
                    progress.advance(min(len(found) * ranks, progress.total - progress.done))
                distributed.meet()
                rows = gather(parts[None]).transpose(0, 1).flatten(0, 2)[: stop - start].cpu()
                failed[start:stop] = ~rows.isfinite().all(dim=1)
                if failed[start:stop].any() and not work.in_fp32:
                    cure = "" if self.precision == "fp32" else " Try --precision fp32."
                    raise RunError(f"The model's outputs are not finite in {self.precision}.{cure}")
                missing = (rows[:, -1:] > 0) | failed[start:stop, None]
                sink(slice(start, stop), rows[:, :-1].masked_fill(missing, torch.nan))
        return np.flatnonzero(failed)

    def readable(self, found: Tensor, source: Source) -> Extracted:
        """Without the rows of NaN."""
        bad = found[:, 0].isnan().numpy()
        if not bad.any():
            return Extracted(found, np.arange(len(source)), [])
        require(not bad.all(), f"None of the images in {source.name} can be read.")
        keys = list(itertools.compress(source.keys(), bad))
        if not self.quiet:
            warn(f"Unreadable in {source.name}, and left out: {some_of(keys)}.")
        return Extracted(found[~bad], np.flatnonzero(~bad), keys)
