"""The `optim` and `train` sections of a config."""

import math
from dataclasses import dataclass, field
from statistics import fmean
from typing import Annotated, Literal

from sslvit.runtime.hardware import Precision
from sslvit.runtime.ranges import (
    BelowOne,
    Count,
    Form,
    Fraction,
    NonNegative,
    PartOfRun,
    Positive,
    PositiveFraction,
    ProperFraction,
    length,
)

Betas = Annotated[BelowOne[list[float]], length(2, "two numbers")]
Sides = Annotated[
    Count[list[int] | None],
    Form("sides in pixels, from small to large", lambda sides: sides == sorted(sides)),
]


@dataclass
class OptimConfig:
    """The optimizer. Its learning rate warms up linearly, and then follows a cosine.

    Attributes:
        name: `adamw`, `muon`, `sgd` or `lars`. Muon takes the blocks' matrices, and AdamW the rest.
        lr: The base learning rate. The peak is `lr` * `train.batch_size` / `lr_batch_size`.
        lr_batch_size: With `null`, `lr` is the peak itself.
        lr_scaling: With `sqrt`, the peak follows the root of that ratio.
        min_lr: The last learning rate, which is not scaled.
        warmup: Its share of the run.
        warmup_from: Its first learning rate, as a share of the peak.
        lr_drops: In place of the cosine, divide by 10 at these shares of the run.
        layer_decay: Each block gets this factor times the next one's learning rate.
        stem_lr_scale: A further factor for the patch embedding.
        head_lr_scale: The factor for heads and decoders.
        freeze_backbone: The share of the run in which only heads train: 0.1 when pretraining from
            weights with fresh heads, and else 0.
        weight_decay: Biases and norms are exempt, and whatever else the paper exempts.
        final_weight_decay: The weight decay moves to this value, on a cosine.
        betas: AdamW's. The first is the momentum of SGD and LARS.
        clip_norm: The largest norm of the gradient.
        clip_over: Clip `all` parameters together, each `network` or each `tensor`.
    """

    name: Literal["adamw", "muon", "sgd", "lars"] = "adamw"
    lr: Positive[float] = 1.5e-4
    lr_batch_size: Count[int | None] = 256
    lr_scaling: Literal["linear", "sqrt"] = "linear"
    min_lr: NonNegative[float] = 0.0
    warmup: PartOfRun[float] = 0.05
    warmup_from: Fraction[float] = 0.0
    lr_drops: ProperFraction[list[float] | None] = None
    layer_decay: PositiveFraction[float] = 1.0
    stem_lr_scale: NonNegative[float] = 1.0
    head_lr_scale: Positive[float] = 1.0
    freeze_backbone: PartOfRun[float | None] = None
    weight_decay: NonNegative[float] = 0.05
    final_weight_decay: NonNegative[float | None] = None
    betas: Betas = field(default_factory=lambda: [0.9, 0.95])
    clip_norm: Positive[float | None] = None
    clip_over: Literal["all", "network", "tensor"] = "all"

    def peak_lr(self, batch_size: int) -> float:
        ratio = batch_size / (self.lr_batch_size or batch_size)
        return self.lr * (math.sqrt(ratio) if self.lr_scaling == "sqrt" else ratio)


@dataclass
class TrainConfig:
    """The length of a run, its batches and its records.

    Attributes:
        epochs: Rounded up to whole steps.
        steps: Overrides `epochs`.
        minutes: A time budget, which overrides both.
        batch_size: The global batch, over all processes and gradient accumulation.
        loss_batch_size: The most images that a loss, BatchNorm or Mixup sees together.
        resolutions: The views' sides for equal shares of the steps, such as `[96,160,224]`.
        precision: `bf16`, `fp16` (on a GPU) or `fp32`. `auto` follows Accelerate, or else the
            hardware.
        micro_batch_size: The most images in a forward pass. By default, as many as fit.
        compile: Whether to use `torch.compile`. With `auto`, if the run is long enough to repay it.
        gradient_checkpointing: Recompute activations, to save memory.
        fsdp: Shard the model over the processes.
        threads: CPU threads for each process. By default, its share of the cores.
        checkpoint_every: In steps. The last step is always saved.
        keep_checkpoints: How many recent ones stay.
        log_every: In steps.
        validate_every: In steps. By default an epoch, or a twentieth of the run if that is longer.
        monitor_every: The steps between checks. By default, checks get 3% of the work.
        monitor_images: The images in a check, or 0 for no checks. A run that keeps a best
            checkpoint by them cannot change it.
        report: Keep sample images, and write `report.html`.
        trackers: Any of Accelerate's. `wandb`, `mlflow` and `trackio` are extras.
    """

    # What is computed.
    epochs: Positive[float] = 100
    steps: Count[int | None] = None
    minutes: Positive[float | None] = None
    batch_size: Count[int] = 256
    loss_batch_size: Count[int | None] = None
    resolutions: Sides = None
    precision: Precision = "auto"
    # How it is computed and recorded: these may change when a run resumes.
    micro_batch_size: Count[int | None] = None
    compile: Literal["auto", True, False] = "auto"
    gradient_checkpointing: bool = False
    fsdp: bool = False
    threads: Count[int | None] = None
    checkpoint_every: Count[int] = 1000
    keep_checkpoints: Count[int] = 2
    log_every: Count[int] = 20
    validate_every: Count[int | None] = None
    monitor_every: Count[int | None] = None
    monitor_images: NonNegative[int | None] = None
    report: bool = True
    trackers: list[str] = field(default_factory=lambda: ["tensorboard"])

    def total_steps(self, samples: int) -> int:
        return self.steps or math.ceil(self.epochs * samples / self.batch_size)

    def loss_batches(self) -> int:
        """Count the nearly equal parts of a batch within which a loss compares images."""
        return math.ceil(self.batch_size / (self.loss_batch_size or self.batch_size))

    def share_of_pixels(self) -> float:
        """Return the pixels of an average step's views, as a fraction of the full size's."""
        sides = self.resolutions or [1]
        return fmean((side / sides[-1]) ** 2 for side in sides)

    def steps_between_validations(self, samples: int) -> int:
        epoch, twentieth = samples / self.batch_size, self.total_steps(samples) / 20
        return self.validate_every or math.ceil(max(epoch, twentieth))
