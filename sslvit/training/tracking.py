"""Where numbers go: always `metrics.jsonl`, and Accelerate's trackers."""

import json
from pathlib import Path
from typing import Any, Self

from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from sslvit import storage
from sslvit.errors import require, suggestion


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
        self, accelerator: Accelerator, metrics: Path, start: int, settings: dict[str, Any]
    ) -> None:
        self.accelerator, self.metrics = accelerator, metrics
        if not accelerator.is_main_process:
            return
        storage.write_text(metrics, "".join(_lines_up_to(metrics, start)))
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
        if not self.accelerator.is_main_process:
            return
        storage.append_line(self.metrics, json.dumps({"step": step, **values}))
        self.accelerator.log({k: v for k, v in values.items() if v is not None}, step=step)


def _lines_up_to(metrics: Path, step: int) -> list[str]:
    kept = []
    for line in metrics.read_bytes().splitlines() if metrics.exists() else []:
        try:
            if json.loads(line)["step"] <= step:
                kept.append(line.decode() + "\n")
        except ValueError:  # cut short by a kill
            continue
    return kept
