"""Writes a run's numbers to its own logs, and to any of Accelerate's trackers."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from sslvit.errors import RunError, require, suggestion
from sslvit.runtime import storage
from sslvit.runtime.console import is_main
from sslvit.runtime.run_folder import RUN, RunFolder, read_log
from sslvit.runtime.yaml_config import Settings

_PROJECT = "sslvit"
_ID_ATTRIBUTES = {"wandb": "id", "trackio": "name", "mlflow": "info.run_id"}


def check_trackers(names: list[str]) -> None:
    """Refuse a tracker that is unknown or not installed, which Accelerate would drop silently."""
    installed = {str(tracker) for tracker in get_available_trackers()}
    for name in names:
        require(
            name in LOGGER_TYPE_TO_CLASS,
            f"Unknown tracker {name} in train.trackers.{suggestion(name, LOGGER_TYPE_TO_CLASS)} "
            f"Accelerate knows {', '.join(LOGGER_TYPE_TO_CLASS)}.",
        )
        require(name in installed, f"train.trackers has {name}: install it with pip first.")


class Tracker:
    """Logs from step `start` on, after dropping what a killed run logged past that step."""

    def __init__(self, names: list[str], run: RunFolder, start: int, settings: Settings) -> None:
        self.run = run
        self.trackers: list[Any] = []
        self.earlier_evals = _truncate(run.checks, start)
        self.earlier_metrics = _truncate(run.metrics, start)
        if is_main():
            with self._writing():
                self.trackers = [_start(n, run, start, settings) for n in dict.fromkeys(names)]

    def __enter__(self) -> Self:
        self._excepthook, threading.excepthook = threading.excepthook, self._on_thread_error
        return self

    def __exit__(self, *_: object) -> None:
        for tracker in self.trackers:
            with suppress(OSError):  # the run's own logs and checkpoints are whole
                tracker.finish()
        threading.excepthook = self._excepthook

    def log(self, step: int, values: dict[str, float | None]) -> None:
        self._write(self.run.metrics, step, values, "")

    def log_eval(self, step: int, values: storage.Json) -> None:
        self._write(self.run.checks, step, values, "check/")

    def _write(self, path: Path, step: int, values: storage.Json, prefix: str) -> None:
        if is_main():
            storage.append_line(path, json.dumps({"step": step, **values}))
            numbers = {prefix + k: v for k, v in values.items() if isinstance(v, int | float)}
            with self._writing():
                for tracker in self.trackers:
                    tracker.log(numbers, step=step)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"A tracker could not write its log of {self.run.path}: {error.strerror or error}. "
                "Fix that, or set train.trackers=[], and run again."
            ) from None

    def _on_thread_error(self, failure: threading.ExceptHookArgs) -> None:
        """Hide the traceback of TensorBoard's thread, since its next call raises the error."""
        theirs = type(failure.thread).__module__.startswith("tensorboard.")
        if not (theirs and isinstance(failure.exc_value, OSError)):
            self._excepthook(failure)


def _truncate(log: Path, step: int) -> list[storage.Json]:
    """Drop the log's lines after `step` and return the others, or none off the main process."""
    if not is_main():
        return []
    kept = [line for line in read_log(log) if line["step"] <= step]
    storage.write_text(log, "".join(f"{json.dumps(line)}\n" for line in kept))
    return kept


def _start(name: str, run: RunFolder, start: int, settings: Settings) -> Any:
    """Start a tracker. A resumed run continues the tracker's run that it began."""
    marker = RUN.read(run.marker)
    ids = marker.get("tracker_ids", {})
    project, options = _PROJECT, dict[str, Any]()
    earlier = ids.get(name) if start >= 0 else None
    if name == "tensorboard":
        options = {"purge_step": start + 1}
    elif name == "wandb":
        project = os.environ.get("WANDB_PROJECT") or _PROJECT
        options = {"id": earlier, "resume": "allow"} if earlier else {}
    elif name == "trackio" and earlier:
        options = {"name": earlier, "resume": "allow"}
    elif name == "mlflow":
        options = {"run_id": earlier}

    kind = LOGGER_TYPE_TO_CLASS[name]
    folder = [run.tensorboard] if kind.requires_logging_directory else []
    tracker = kind(project, *folder, **options)
    tracker.start()
    if name in _ID_ATTRIBUTES:
        run_id = attrgetter(_ID_ATTRIBUTES[name])(tracker.tracker)
        RUN.write(run.marker, marker | {"tracker_ids": ids | {name: run_id}})
    # TensorBoard would show them as a second, empty run, and MLflow lets none change.
    if name != "tensorboard" and not (name == "mlflow" and earlier):
        tracker.store_init_configuration(settings)
    return tracker
