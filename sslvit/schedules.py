"""Schedules are pure functions of the optimizer step."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    index: int  # optimizer steps already taken
    total: int

    @property
    def progress(self) -> float:
        return self.index / self.total


def cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def warmup_cosine(peak: float, end: float, warmup: float, progress: float) -> float:
    """Rises linearly from 0 over the first `warmup` share of the run, then falls to `end`."""
    if progress < warmup:
        return peak * progress / warmup
    return cosine(peak, end, (progress - warmup) / (1 - warmup))
