"""Schedules, which are pure functions of the optimizer step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Step:
    index: int  # optimizer steps already taken
    total: int
    applied: Any = True  # in `after_step`, a tensor: false if the step was skipped

    @property
    def progress(self) -> float:
        return self.index / self.total

    def pick(self, phases: Sequence[T]) -> T:
        """Return this step's phase. Each has an equal share, and any run ends in the last."""
        return phases[-1 - (self.total - 1 - self.index) * len(phases) // self.total]


def cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def ramp(
    start: float, end: float, share: float, progress: float, stairs: int | None = None
) -> float:
    """Go from `start` to `end` over the first `share` of the run, linearly or in equal `stairs`."""
    if progress >= share:
        return end
    done = progress / share
    if stairs is not None:
        done = min(math.floor(done * stairs + 1e-9) / (stairs - 1), 1)
    return start + (end - start) * done
