"""A frozen model's output for every sample, exactly once and in order, on any ranks."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.backbones.layers.linear import linear_layers_in, use_onednn
from sslvit.backbones.preprocessing import evaluation_view
from sslvit.data import contrast
from sslvit.data.images.decoder import Decoder, Pixels
from sslvit.data.images.formats.base import Resolution
from sslvit.data.loading import loader
from sslvit.data.loading.batches import EvaluationBatches
from sslvit.data.loading.order import Ints
from sslvit.data.sources.source import Source, Subset
from sslvit.errors import RunError, require, some_of
from sslvit.runtime import distributed, faults, hardware
from sslvit.runtime.console import Progress, is_main, say, warn
from sslvit.runtime.threads import side_by_side

SMALLER_JOB = "Use a smaller image size, half precision or fewer images."
_MAX_PARALLEL_BATCHES = 8  # each has activations of its own
_TOKENS_PER_BATCH = {"cpu": 4096, "cuda": 65536}
_TOKEN_WIDTH = 768  # ViT-B's
_OVERFLOW_IMAGES = 8  # tried, to see whether a model overflows
_BYTES_PER_DOWNLOAD = 64 << 20  # each one makes the host wait for the device

Compute = Callable[[Tensor], Tensor]  # from a batch of images to its outputs
Sink = Callable[[slice, Tensor], None]  # takes samples' rows, of NaN where they are unreadable


class Extracted(NamedTuple):
    values: Tensor  # [N, width] in fp32, on the host of every rank
    samples: Ints  # those that could be read
    unreadable: list[str]  # the keys of the others


class Pass(NamedTuple):
    """The steps from an image file to a row of `width` outputs."""

    decoder: Decoder
    view: Callable[[Pixels], Tensor]
    batch_size: int
    run: Compute
    width: int
    prepared: Callable[[], AbstractContextManager[int]] = lambda: nullcontext(1)  # see ForwardPass
    in_fp32: Compute | None = None  # in place of `run`, where that overflows


@dataclass(frozen=True)
class Extractor:
    """The settings with which frozen models run over datasets."""

    world: PartialState
    precision: str
    workers: int | None = None
    quiet: bool = False
    resolution: Resolution | None = None  # without one, the pixels are exactly the library's
    cached: bool = False  # whether features are kept for the next command
    zero_nonfinite: bool = False  # whether outputs that are not finite count as zeros
    whole: bool = False  # whether every model sees the whole image, whatever its own view
    falls_back: bool = False  # whether fp32 may stand in for an fp16 that overflows

    def with_safe_precision(self, backbones: Iterable[Backbone], source: Source) -> "Extractor":
        """Return a copy in fp32 if it may fall back and a model overflows on a few images."""
        if not self.falls_back:
            return self
        subset, device = Subset(source, np.sort(source.spread(_OVERFLOW_IMAGES))), self.world.device
        for backbone in backbones:
            work = replace(self, quiet=True).build_pass(backbone, source, backbone.pooled)
            batch = EvaluationBatches(subset, work.decoder, work.view, _OVERFLOW_IMAGES).make(
                loader.Piece(0)
            )
            finite = work.run(batch["images"].to(device)).isfinite().all()
            backbone.cpu()
            if distributed.any_rank(not finite):
                say("The model overflows in fp16, so it runs in fp32.")
                return replace(self, precision="fp32", falls_back=False)
        return self

    def outputs(self, backbone: Backbone, source: Source, compute: Compute) -> Extracted:
        """Return `compute` of each normalised image, uncached."""
        work = self.build_pass(backbone, source, compute)
        rows = torch.empty(len(source), work.width)
        self.run(work, source, rows.__setitem__)
        return self.readable(rows, source)

    @faults.explained(SMALLER_JOB)
    def build_pass(
        self, backbone: Backbone, source: Source, compute: Compute, whole: bool = False
    ) -> Pass:
        """Build the pass for `compute`. `whole` stretches images to the model's size, uncropped."""
        device, decoder = self.world.device, decoder_for(backbone, source, self.resolution)
        backbone.to(device).eval()
        if is_main() and not self.quiet:
            contrast.check_contrast(source, decoder)

        run = ForwardPass(backbone, compute, device, self.precision, self.zero_nonfinite)
        view = evaluation_view(backbone.spec.seen_whole() if whole or self.whole else backbone.spec)
        width = run(torch.zeros(1, *backbone.spec.input_size, device=device)).shape[1]
        in_fp32 = replace(run, precision="fp32") if self.falls_back else None
        return Pass(decoder, view, batch_size(backbone, device), run, width, run.prepared, in_fp32)

    @faults.explained(SMALLER_JOB)
    def run(self, work: Pass, source: Source, sink: Sink) -> None:
        """Give every row to every rank's `sink`. One that overflowed comes again, from fp32."""
        overflowed = self._run(work, source, sink)
        if len(overflowed) and work.in_fp32:
            again = work._replace(run=work.in_fp32, prepared=lambda: nullcontext(1), in_fp32=None)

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
            work.prepared() as most,
            side_by_side(rows_of, loaded, min(most, len(mine))) as finished,
            Progress("Embedding", len(source), quiet=self.quiet) as progress,
        ):
            for start in range(0, len(source), at_once):
                stop = min(start + at_once, len(source))
                turns = math.ceil((stop - start) / (size * ranks))
                parts = torch.zeros(turns, size, width + 1, device=device)  # one shape, to gather
                for part, batch_rows in zip(parts, finished, strict=False):
                    part[: len(batch_rows)] = batch_rows
                    progress.advance(min(len(batch_rows) * ranks, progress.total - progress.done))
                distributed.barrier()
                rows = gather(parts[None]).transpose(0, 1).flatten(0, 2)[: stop - start].cpu()
                failed[start:stop] = ~rows.isfinite().all(dim=1)
                if failed[start:stop].any() and not work.in_fp32:
                    cure = "" if self.precision == "fp32" else " Try --precision fp32."
                    raise RunError(f"The model's outputs are not finite in {self.precision}.{cure}")
                missing = (rows[:, -1:] > 0) | failed[start:stop, None]
                sink(slice(start, stop), rows[:, :-1].masked_fill(missing, torch.nan))
        return np.flatnonzero(failed)

    def readable(self, rows: Tensor, source: Source) -> Extracted:
        """Drop the rows of NaN, which mark unreadable images, and warn of those."""
        bad = rows[:, 0].isnan().numpy()
        if not bad.any():
            return Extracted(rows, np.arange(len(source)), [])
        require(not bad.all(), f"None of the images in {source.name} can be read.")
        keys = list(itertools.compress(source.keys(), bad))
        if not self.quiet:
            warn(f"Unreadable in {source.name}, and left out: {some_of(keys)}.")
        return Extracted(rows[~bad], np.flatnonzero(~bad), keys)


def decoder_for(
    backbone: Backbone, source: Source, resolution: Resolution | None = None
) -> Decoder:
    """Return the model's decoder. Without a scale by band, it takes a pack's own value range."""
    decoder = Decoder(**backbone.spec.decoding(), resolution=resolution)
    if source.value_range and not decoder.band_ranges:
        as_stored = source.eight_bit or backbone.spec.eight_bit
        ranges = None if as_stored else (source.value_range,) * decoder.channels
        return replace(decoder, value_range=source.value_range, band_ranges=ranges)
    return decoder


def ample_resolution(backbone: Backbone) -> Resolution:
    """Return a resolution that decodes large photos faster, if not exactly as the library does."""
    return Resolution(0, 2 * max(backbone.image_size))


def batch_size(backbone: Backbone, device: torch.device) -> int:
    """Return the images in a batch. A Swin's many narrow first tokens count by their width."""
    first = math.prod(backbone.image_size) // backbone.patch_size**2
    tokens = max(backbone.num_patches, first * backbone.stem_dim // _TOKEN_WIDTH)
    return max(1, _TOKENS_PER_BATCH.get(device.type, 8192) // tokens)


@dataclass(frozen=True)
class ForwardPass:
    backbone: Backbone
    compute: Compute  # of normalised images
    device: torch.device
    precision: str
    zero_nonfinite: bool  # whether outputs that are not finite count as zeros

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:  # [B, width]
        with hardware.autocast(self.device, self.precision), _uncompiled():
            outputs = self.compute(self.backbone.normalize(images)).flatten(1)
        return outputs.nan_to_num(0, 0, 0) if self.zero_nonfinite else outputs

    @contextmanager
    def prepared(self) -> Iterator[int]:
        """Yield how many batches may run at once. Afterwards the backbone can go on training."""
        # For other models we know neither what must stay in fp32 nor whether a pass has state.
        known = self.backbone.pretrains
        with ExitStack() as stack:
            stack.enter_context(_uncompiled())  # or one thread's pass would end it for the others
            if known and self.precision != "fp32":
                use_onednn(self.backbone)
                dtype = hardware.DTYPES[self.precision]
                stack.enter_context(linear_layers_in(dtype, self.backbone.blocks()))
            yield _MAX_PARALLEL_BATCHES if known and self.device.type == "cpu" else 1


def _uncompiled() -> AbstractContextManager:
    """Run eagerly: online evaluation finds a run's blocks compiled for other shapes."""
    return torch.compiler.set_stance("force_eager")
