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
