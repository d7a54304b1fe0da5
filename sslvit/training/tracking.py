"""Where numbers go: always the run's own logs, and Accelerate's trackers."""

import json
from pathlib import Path
from typing import Any, Self

from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from sslvit import storage
from sslvit.errors import require, suggestion
from sslvit.run_folder import RunFolder, read_log


def check_trackers(names: list[str]) -> None:
    """Accelerate would drop a tracker that is not installed without a word."""
    installed = {str(tracker) for tracker in get_available_trackers()}
    for name in names:
        require(
            name in LOGGER_TYPE_TO_CLASS,
            f"Unknown tracker {name} in train.trackers.{suggestion(name, LOGGER_TYPE_TO_CLASS)} "
            f"Accelerate knows {', '.join(LOGGER_TYPE_TO_CLASS)}.",
        )
        require(name in installed, f"train.trackers has {name}: install it with pip first.")


class Tracker:
    """Records from step `start` on. What a killed run logged past that step is dropped."""

    def __init__(
        self, accelerator: Accelerator, run: RunFolder, start: int, settings: dict[str, Any]
    ) -> None:
        self.accelerator, self.run = accelerator, run
        self.earlier: list[dict[str, Any]] = []
        if not accelerator.is_main_process:
            return
        for path in (run.checks, run.metrics):
            kept = [line for line in read_log(path) if line["step"] <= start]
            storage.write_text(path, "".join(f"{json.dumps(line)}\n" for line in kept))
            self.earlier += kept
        accelerator.init_trackers("sslvit", init_kwargs={"tensorboard": {"purge_step": start + 1}})
        for tracker in accelerator.trackers:
            if tracker.name != "tensorboard":  # there it would show as a second, empty run
                tracker.store_init_configuration(settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for tracker in self.accelerator.trackers:
            tracker.finish()

    def log(self, step: int, values: dict[str, float | None]) -> None:
        self._write(self.run.metrics, step, values, "")

    def log_check(self, step: int, values: dict[str, float]) -> None:
        self._write(self.run.checks, step, values, "check/")

    def _write(self, path: Path, step: int, values: dict[str, Any], prefix: str) -> None:
        if self.accelerator.is_main_process:
            storage.append_line(path, json.dumps({"step": step, **values}))
            known = {prefix + key: value for key, value in values.items() if value is not None}
            self.accelerator.log(known, step=step)
