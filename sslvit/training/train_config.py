"""The `optim` and `train` sections of a config."""

import math
from dataclasses import dataclass, field
from typing import Literal

from sslvit.errors import require
from sslvit.runtime.hardware import Precision


@dataclass
class OptimConfig:
    name: Literal["adamw", "muon", "sgd", "lars"] = "adamw"
    lr: float = 1.5e-4
    lr_batch_size: int | None = 256
    lr_scaling: Literal["linear", "sqrt"] = "linear"
    min_lr: float = 0.0
    warmup: float = 0.05
    warmup_from: float = 0.0
    lr_drops: list[float] | None = None
    layer_decay: float = 1.0
    stem_lr_scale: float = 1.0
    head_lr_scale: float = 1.0
    freeze_backbone: float = 0.0
    weight_decay: float = 0.05
    final_weight_decay: float | None = None
    betas: list[float] = field(default_factory=lambda: [0.9, 0.95])
    clip_norm: float | None = None
    clip_over: Literal["all", "network", "tensor"] = "all"

    def __post_init__(self) -> None:
        for key in ("lr", "lr_batch_size", "head_lr_scale", "clip_norm"):
            value = getattr(self, key)
            require(value is None or 0 < value < math.inf, f"optim.{key} must be above 0.")
        for key in ("min_lr", "stem_lr_scale", "weight_decay", "final_weight_decay"):
            require(0 <= (getattr(self, key) or 0) < math.inf, f"optim.{key} must be 0 or more.")
        for key in ("warmup", "freeze_backbone"):
            value = getattr(self, key)
            require(0 <= value < 1, f"optim.{key} is a share of the run: at least 0, below 1.")
        require(0 <= self.warmup_from <= 1, "optim.warmup_from is a share of the peak: 0 to 1.")
        require(
            all(0 < share < 1 for share in self.lr_drops or ()),
            "optim.lr_drops are shares of the run, between 0 and 1.",
        )
        require(0 < self.layer_decay <= 1, "optim.layer_decay must be above 0 and at most 1.")
        require(
            len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas),
            "optim.betas must be two numbers, at least 0 and below 1.",
        )

    def peak_lr(self, batch_size: int) -> float:
        ratio = batch_size / (self.lr_batch_size or batch_size)
        return self.lr * (math.sqrt(ratio) if self.lr_scaling == "sqrt" else ratio)


@dataclass
class TrainConfig:
    # What is computed.
    epochs: float = 100
    steps: int | None = None
    batch_size: int = 256
    precision: Precision = "auto"
    # How it is computed and recorded: these may change when a run resumes.
    micro_batch_size: int | None = None
    compile: Literal["auto", True, False] = "auto"
    gradient_checkpointing: bool = False
    fsdp: bool = False
    threads: int | None = None
    checkpoint_every: int = 1000
    keep_checkpoints: int = 2
    log_every: int = 20
    validate_every: int | None = None
    monitor_every: int | None = None
    monitor_images: int | None = None
    report: bool = True
    trackers: list[str] = field(default_factory=lambda: ["tensorboard"])

    def __post_init__(self) -> None:
        require(0 < self.epochs < math.inf, "train.epochs must be above 0.")
        counts = ("steps", "batch_size", "micro_batch_size", "threads", "monitor_every")
        for key in (*counts, "checkpoint_every", "keep_checkpoints", "log_every", "validate_every"):
            value = getattr(self, key)
            require(value is None or value > 0, f"train.{key} must be at least 1.")
        require((self.monitor_images or 0) >= 0, "train.monitor_images must be 0 or more.")

    def total_steps(self, samples: int) -> int:
        return self.steps or math.ceil(self.epochs * samples / self.batch_size)

    def steps_between_validations(self, samples: int) -> int:
        epoch, twentieth = samples / self.batch_size, self.total_steps(samples) / 20
        return self.validate_every or math.ceil(max(epoch, twentieth))
