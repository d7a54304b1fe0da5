"""Where things lie in a run folder."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sslvit import storage
from sslvit.errors import require

RUN = storage.Format("sslvit-run", 1)
CHECKPOINT = storage.Format("sslvit-checkpoint", 1)
CHECKPOINT_STATE = "checkpoint.json"
CHECKPOINT_BACKBONE = "backbone"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def marker(self) -> Path:
        return self.path / "run.json"

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def knn_score(self) -> Path:
        return self.path / "knn.json"

    @property
    def val_score(self) -> Path:
        return self.path / "val.json"

    @property
    def best(self) -> Path:
        """A link to the checkpoint with the best validation score."""
        return self.checkpoints / "best"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}"

    def saved_checkpoints(self) -> list[Path]:
        """Oldest first. A checkpoint gets its name only once it is whole."""
        found = self.checkpoints.glob("step-*")
        named = [path for path in found if re.fullmatch(r"step-\d+", path.name)]
        return sorted(named, key=lambda path: int(path.name.removeprefix("step-")))

    def latest_checkpoint(self) -> Path | None:
        if not self.marker.exists():
            return None
        RUN.read(self.marker)
        return next(reversed(self.saved_checkpoints()), None)

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Makes this a run folder, and keeps other runs out of it."""
        if not self.marker.exists():
            for path in (
                self.config,
                self.metrics,
                self.checkpoints,
                self.knn_score,
                self.val_score,
            ):
                require(
                    not path.exists(),
                    f"{path} was not written by sslvit, and the run would replace it. "
                    "Choose another output_dir.",
                )
        storage.make_folder(self.path)
        busy = f"Another run is using {self.path}. Stop it, or choose another output_dir."
        # The workers of a killed run hold its lock until they notice, within five seconds.
        with storage.exclusive(self.path / ".lock", busy, patience=8.0):
            if not self.marker.exists():
                RUN.write(self.marker, {})
            yield
