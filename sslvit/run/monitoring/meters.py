"""Running sums over the steps since the last log line, kept on the device until they are read."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from sslvit.data.loading.loader import Batch
from sslvit.errors import InputError, RunError
from sslvit.training.trainer import Outcome

_MOST_SKIPPED = 25  # in a row
_ENOUGH_IMAGES = 200  # to judge the fraction of unreadable ones


class Meters:
    def __init__(self, batch_size: int, steps: int, max_unreadable: float) -> None:
        self.batch_size, self.max_unreadable = batch_size, max_unreadable
        self.most_skipped = min(_MOST_SKIPPED, max(2, steps // 2))
        self.skipped_in_a_row = 0  # as of the last line
        self._streak: Tensor | int = 0
        self._images = self._unreadable = 0
        self.reset()

    def reset(self) -> None:
        self.steps, self._began, self._waited = 0, time.perf_counter(), 0.0
        self._sums: dict[str, Tensor] = {}

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._began += time.perf_counter() - began

    def timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        began = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - began
            yield batch
            began = time.perf_counter()

    def add(self, outcome: Outcome) -> None:
        finite = outcome.applied | outcome.overflowed  # its loss, at least
        values = {name: value.where(finite, 0) for name, value in outcome.scalars.items()}
        values["grad_norm"] = values["grad_norm"].where(outcome.applied, 0)
        values |= {"applied": outcome.applied.float(), "finite": finite.float()}
        values["unreadable"] = outcome.unreadable
        self._sums = {name: self._sums.get(name, 0) + value for name, value in values.items()}
        self._streak = torch.where(outcome.applied, 0, self._streak + ~finite)
        self.steps += 1

    def read(self) -> dict[str, float | None]:
        """Return the means over finite steps and the counts of what went wrong, and reset."""
        assert isinstance(self._streak, Tensor)
        *numbers, streak = torch.stack([*self._sums.values(), self._streak.float()]).tolist()
        sums = dict(zip(self._sums, numbers, strict=True))
        applied, finite = round(sums.pop("applied")), round(sums.pop("finite"))
        counts = {
            "skipped_steps": self.steps - finite,
            "overflowed_steps": finite - applied,
            "unreadable_images": round(sums.pop("unreadable")),
        }
        values = {name: total / finite if finite else None for name, total in sums.items()}
        values["grad_norm"] = sums["grad_norm"] / applied if applied else None
        images, seconds = self.steps * self.batch_size, time.perf_counter() - self._began
        values |= {"images_per_second": images / seconds, "data_wait": self._waited / seconds}

        self.skipped_in_a_row = int(streak)
        self._images += images
        self._unreadable += counts["unreadable_images"]
        self.reset()
        return values | {name: count for name, count in counts.items() if count}

    def check_limits(self, done: int, last: bool) -> None:
        """Raise if too many steps in a row were skipped, or too many images were unreadable."""
        if self.skipped_in_a_row >= self.most_skipped:
            raise RunError(
                f"Training diverged: the {self.skipped_in_a_row} steps up to {done:,} had a NaN or "
                "infinite loss or gradient. Earlier checkpoints are kept. Start a new run with a "
                "lower learning rate (optim.lr), or set optim.clip_norm."
            )
        judged = last or self._images >= _ENOUGH_IMAGES
        if judged and self._unreadable > self.max_unreadable * self._images:
            raise InputError(
                f"{self._unreadable:,} of {self._images:,} images could not be read, more than "
                f"data.max_unreadable ({self.max_unreadable:g}) allows. Raise that to go on, or "
                "start a new run on a pack of the data, which leaves such files out."
            )
