"""The layout of a run folder, and finding and verifying its checkpoints."""

import json
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from sslvit.errors import InputError, require, some_of
from sslvit.runtime import storage
from sslvit.runtime.console import warn
from sslvit.runtime.storage import Json

RUN = storage.Format("sslvit-run", 1)
CHECKPOINT = storage.Format("sslvit-checkpoint", 1)
CHECKPOINT_STATE = "checkpoint.json"
CHECKPOINT_BACKBONE = "backbone"
CHECKPOINT_OBJECTIVE = "objective.safetensors"
# Seconds. A killed run holds its lock until the system has freed its memory.
LOCK_TIMEOUT = 8.0


class Best(NamedTuple):
    folder: Path
    step: int
    score: Json  # see `tasks.read_score`

    @property
    def merit(self) -> float:
        value = self.score["score" if "metric" in self.score else "top1"]
        return -value if self.score.get("lower_is_better") else value


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.marker = path / "run.json"
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.checks = path / "checks.jsonl"  # the log of online evaluation
        self.sample = path / "sample.json"
        self.ledger = path / "streamed-tars"  # the sample counts of streamed tars
        self.gallery = path / "gallery.npz"
        self.mistakes = path / "mistakes.json"  # with their pictures
        self.report = path / "report.html"
        self.knn_score = path / "knn.json"
        self.val_score = path / "val.json"
        self.tensorboard = path / "tensorboard"
        self.checkpoints = path / "checkpoints"
        self.best = self.checkpoints / "best"  # links
        self.last = self.checkpoints / "last"

    @property
    def parts(self) -> list[Path]:
        """The files and folders that a run writes and replaces."""
        logs = [self.config, self.metrics, self.checks, self.sample, self.ledger, self.gallery]
        return [*logs, self.report, self.checkpoints, self.knn_score, self.val_score, self.mistakes]

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}"

    def saved_checkpoints(self) -> list[Path]:
        """List the checkpoints, oldest first. A checkpoint gets its name only once it is whole."""
        named = [p for p in self.checkpoints.glob("step-*") if re.fullmatch(r"step-\d+", p.name)]
        return sorted(named, key=lambda path: int(path.name.removeprefix("step-")))

    def latest_checkpoint(self, part: str = "", set_aside: bool = False) -> Path | None:
        """Return the newest checkpoint that is intact under its subfolder `part`, or None.

        If `set_aside`, newer ones that are damaged are renamed to `damaged-step-...`.
        """
        if not self.marker.exists():
            return None
        RUN.read(self.marker)
        damaged: list[Path] = []
        for folder in reversed(self.saved_checkpoints()):
            if (fault := damage(folder, part)) is None:
                for newer in damaged if set_aside else ():
                    aside = newer.with_name(f"damaged-{newer.name}")
                    shutil.rmtree(aside, ignore_errors=True)
                    newer.replace(aside)
                return folder
            warn(f"The checkpoint {folder} is damaged: {fault}. Trying the one before it.")
            damaged.append(folder)
        require(
            not damaged,
            f"Every checkpoint of {self.path} is damaged. Restore one, or use another output_dir.",
        )
        return None

    def scored_checkpoints(self) -> dict[Path, Json]:
        """Return the state of each checkpoint that has a score, oldest first."""
        states = {}
        for folder in self.saved_checkpoints():
            with suppress(InputError):  # an old checkpoint that is damaged must not stop the run
                states[folder] = read_state(folder)
        return {folder: state for folder, state in states.items() if state["score"]}

    def best_checkpoint(self) -> Best | None:
        """Return the earliest best checkpoint of those scored on the same data as the newest."""
        # The `best` link is not read: a kill may leave it stale, and a copy may lose it.
        states = self.scored_checkpoints()
        if not states:
            return None
        data = states[next(reversed(states))]["val_data"]
        candidates = [
            Best(folder, state["step"], state["score"])
            for folder, state in states.items()
            if state["val_data"] == data
        ]
        return max(candidates, key=lambda candidate: candidate.merit)

    def update_links(self) -> None:
        if (best := self.best_checkpoint()) and not _is_same_checkpoint(self.best, best.folder):
            storage.link(self.best, best.folder.name, or_copy=True)
        if saved := self.saved_checkpoints():
            storage.link(self.last, saved[-1].name, or_copy=False)  # a copy per save is slow

    def check_no_foreign_files(self) -> None:
        """Refuse a folder that is no run, but has files that a run would replace."""
        for path in () if self.marker.exists() else self.parts:
            require(
                not path.exists(),
                f"{path} was not written by sslvit, and the run would replace it. "
                "Choose another output_dir.",
            )

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Make this a run folder, and lock other runs out of it."""
        self.check_no_foreign_files()
        storage.make_folder(self.path)
        busy = f"Another run is using {self.path}. Stop it, or choose another output_dir."
        with storage.exclusive(self.path / ".lock", busy, LOCK_TIMEOUT):
            for part in (self.marker, *self.parts):
                storage.remove_leftovers(self.path, part.name)
            storage.remove_leftovers(self.checkpoints)
            if not self.marker.exists():
                RUN.write(self.marker, {})
            yield


def _is_same_checkpoint(best: Path, folder: Path) -> bool:
    """Return whether `best` is a link to `folder`, or a copy of it."""
    try:
        return (best / CHECKPOINT_STATE).read_bytes() == (folder / CHECKPOINT_STATE).read_bytes()
    except OSError:
        return False


def read_state(checkpoint: Path) -> Json:
    return CHECKPOINT.read(checkpoint / CHECKPOINT_STATE)


def read_log(path: Path) -> list[Json]:
    lines = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):  # cut short by a kill, or still being written
            lines.append(json.loads(line))
    return lines


def checksums(folder: Path, part: str = "") -> dict[str, int]:
    crcs = {}
    for path in sorted((folder / part).rglob("*")):
        if path.is_file() and path.name != CHECKPOINT_STATE:
            crc = 0
            with path.open("rb") as stream:
                while chunk := stream.read(1 << 22):
                    crc = zlib.crc32(chunk, crc)
            crcs[path.relative_to(folder).as_posix()] = crc
    return crcs


def damage(checkpoint: Path, part: str = "") -> str | None:
    """Say what is wrong with a checkpoint's files under `part`, or return None if nothing is."""
    try:
        state = storage.read_json(checkpoint / CHECKPOINT_STATE)
        crcs = checksums(checkpoint, part)
    except (InputError, OSError):
        return f"its {CHECKPOINT_STATE} or another file cannot be read"
    CHECKPOINT.check(state, checkpoint / CHECKPOINT_STATE)
    written = {name: crc for name, crc in state["crc32"].items() if name.startswith(part)}
    changed = [name for name, crc in written.items() if crcs.get(name) != crc]
    return f"{some_of(changed)} changed or went missing" if changed else None
