"""What the steps since the last log line add up to. It stays on the device until it is read."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from sslvit.data.loading.batches import Batch
from sslvit.errors import InputError, RunError

_MOST_SKIPPED = 25  # in a row
_ENOUGH_IMAGES = 200  # to judge the share of unreadable ones


class Outcome(NamedTuple):
    scalars: dict[str, Tensor]  # means over the global batch
    applied: Tensor  # false if the step was skipped
    overflowed: Tensor  # true if that was only because fp16's loss scale was too high
    unreadable: Tensor  # images in the global batch


class Tally:
    def __init__(self, batch_size: int, steps: int, max_unreadable: float) -> None:
        self.batch_size, self.max_unreadable = batch_size, max_unreadable
        self.most_skipped = min(_MOST_SKIPPED, max(2, steps // 2))
        self.skipped_in_a_row = 0  # as of the last line
        self._streak: Tensor | int = 0
        self._images = self._unreadable = 0
        self._open()

    def _open(self) -> None:
        self.steps, self._opened, self._waited = 0, time.perf_counter(), 0.0
        self._sums: dict[str, Tensor] = {}

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._opened += time.perf_counter() - began

    def timing(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        began = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - began
            yield batch
            began = time.perf_counter()

    def add(self, outcome: Outcome) -> None:
        sound = outcome.applied | outcome.overflowed
        values = {name: value.where(sound, 0) for name, value in outcome.scalars.items()}
        values["grad_norm"] = values["grad_norm"].where(outcome.applied, 0)
        values |= {"applied": outcome.applied.float(), "sound": sound.float()}
        values["unreadable"] = outcome.unreadable
        self._sums = {name: self._sums.get(name, 0) + value for name, value in values.items()}
        self._streak = (self._streak + ~sound) * ~outcome.applied
        self.steps += 1

    def close(self) -> dict[str, float | None]:
        """Means over the steps that were finite, and counts of what went wrong."""
        assert isinstance(self._streak, Tensor)
        *numbers, streak = torch.stack([*self._sums.values(), self._streak.float()]).tolist()
        sums = dict(zip(self._sums, numbers, strict=True))
        applied, sound, unreadable = (
            round(sums.pop(n)) for n in ("applied", "sound", "unreadable")
        )
        values = {name: total / sound if sound else None for name, total in sums.items()}
        values["grad_norm"] = sums["grad_norm"] / applied if applied else None
        images = self.steps * self.batch_size
        seconds = time.perf_counter() - self._opened
        values |= {"images_per_second": images / seconds, "data_wait": self._waited / seconds}
        counts = {"skipped_steps": self.steps - sound, "overflowed_steps": sound - applied}
        counts["unreadable_images"] = unreadable
        self.skipped_in_a_row = int(streak)
        self._images += images
        self._unreadable += unreadable
        self._open()
        return values | {name: count for name, count in counts.items() if count}

    def check(self, done: int, last: bool) -> None:
        if self.skipped_in_a_row >= self.most_skipped:
            raise RunError(
                f"Training diverged: the {self.skipped_in_a_row} steps up to {done:,} had a loss "
                "or gradient that was not finite. Earlier checkpoints are kept. Start a new run "
                "with a lower optim.lr, or set optim.clip_norm."
            )
        judged = last or self._images >= _ENOUGH_IMAGES
        if judged and self._unreadable > self.max_unreadable * self._images:
            raise InputError(
                f"{self._unreadable:,} of {self._images:,} images could not be read, more than "
                f"data.max_unreadable ({self.max_unreadable:g}) allows. Raise that to go on, or "
                "start a new run on a pack of the data, which leaves such files out."
            )
