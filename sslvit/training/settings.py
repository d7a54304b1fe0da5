"""The `train` section of a config."""

import math
from dataclasses import dataclass, field
from typing import Literal

from sslvit.errors import require
from sslvit.hardware import Precision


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
    threads: int | None = None
    checkpoint_every: int = 1000
    keep_checkpoints: int = 2
    log_every: int = 20
    trackers: list[str] = field(default_factory=lambda: ["tensorboard"])

    def __post_init__(self) -> None:
        require(0 < self.epochs < math.inf, "train.epochs must be above 0.")
        counts = ("steps", "batch_size", "micro_batch_size", "threads")
        for key in (*counts, "checkpoint_every", "keep_checkpoints", "log_every"):
            value = getattr(self, key)
            require(value is None or value > 0, f"train.{key} must be at least 1.")

    def total_steps(self, samples: int) -> int:
        return self.steps or math.ceil(self.epochs * samples / self.batch_size)
