"""A frozen model's output for every sample, exactly once and in order, on any ranks."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from torch import Tensor

from sslvit import hardware
from sslvit.backbones.base import Backbone
from sslvit.backbones.view import evaluation_view
from sslvit.console import Progress
from sslvit.data import stream
from sslvit.data.source import Source
from sslvit.errors import RunError

_TOKENS_PER_BATCH = {"cpu": 4096, "cuda": 65536}


@dataclass(frozen=True)
class Extractor:
    accelerator: Accelerator
    precision: str
    workers: int | None = None
    quiet: bool = False

    def features(self, backbone: Backbone, source: Source) -> Tensor:  # [N, D]
        return self.outputs(backbone, source, lambda images: backbone(images).pooled)

    @torch.no_grad()
    def outputs(
        self, backbone: Backbone, source: Source, compute: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """`compute` of each normalised image: [N, width] in fp32, on the host of every rank."""
        accelerator, view = self.accelerator, backbone.spec.preprocessing()
        device, ranks = accelerator.device, accelerator.num_processes
        backbone.to(device).eval()
        tokens = math.prod(backbone.image_size) // backbone.patch_size**2
        size = max(1, _TOKENS_PER_BATCH.get(device.type, 8192) // tokens)
        batches = stream.EvaluationBatches(source, evaluation_view(backbone.spec), size)

        def run(images: Tensor) -> Tensor:
            # One pass would not repay compiling.
            with (
                hardware.autocast(device, self.precision),
                torch.compiler.set_stance("force_eager"),
            ):
                return compute(backbone.normalize(images))

        width = run(torch.zeros(1, *view["input_size"], device=device)).shape[1]
        found = torch.empty(len(source), width)
        # Ranks take whole batches in turn, so a sample's output does not depend on their number.
        mine = range(accelerator.process_index, len(batches), ranks)
        with (
            stream.load(batches, mine, self.workers, device) as loaded,
            Progress("Embedding", len(source), quiet=self.quiet) as progress,
        ):
            for rows in found.split(size * ranks):
                part = torch.zeros(size, width, device=device)  # gathering needs one shape
                if (batch := next(loaded, None)) is not None:
                    part[: len(batch["images"])] = run(batch["images"])
                rows.copy_(accelerator.gather(part)[: len(rows)])
                if not rows.isfinite().all():
                    raise RunError(f"The model's outputs are not finite in {self.precision}.")
                progress.advance(len(rows))
        return found
