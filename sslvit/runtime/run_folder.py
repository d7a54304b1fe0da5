"""Where things lie in a run folder."""

import json
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from sslvit.errors import InputError, require, some_of
from sslvit.runtime import storage
from sslvit.runtime.console import warn

RUN = storage.Format("sslvit-run", 1)
CHECKPOINT = storage.Format("sslvit-checkpoint", 1)
CHECKPOINT_STATE = "checkpoint.json"
CHECKPOINT_BACKBONE = "backbone"
CHECKPOINT_OBJECTIVE = "objective.safetensors"
# Seconds. A killed run holds its lock until the system has freed its memory.
LOCK_PATIENCE = 8.0


class Best(NamedTuple):
    folder: Path
    step: int
    score: dict[str, Any]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.marker = path / "run.json"
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.checks = path / "checks.jsonl"
        self.sample = path / "sample.json"
        self.ledger = path / "streamed-tars"  # their counts
        self.gallery = path / "gallery.npz"
        self.report = path / "report.html"
        self.knn_score = path / "knn.json"
        self.val_score = path / "val.json"
        self.tensorboard = path / "tensorboard"
        self.checkpoints = path / "checkpoints"
        self.best = self.checkpoints / "best"  # links
        self.last = self.checkpoints / "last"

    @property
    def parts(self) -> list[Path]:
        """What a run writes and replaces."""
        logs = [self.config, self.metrics, self.checks, self.sample, self.ledger, self.gallery]
        return [*logs, self.report, self.checkpoints, self.knn_score, self.val_score]

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}"

    def saved_checkpoints(self) -> list[Path]:
        """Oldest first. A checkpoint gets its name only once it is whole."""
        found = self.checkpoints.glob("step-*")
        named = [path for path in found if re.fullmatch(r"step-\d+", path.name)]
        return sorted(named, key=lambda path: int(path.name.removeprefix("step-")))

    def latest_checkpoint(self, part: str = "", set_aside: bool = False) -> Path | None:
        """The newest whose files under `part` are as written. `set_aside` renames newer ones."""
        if not self.marker.exists():
            return None
        RUN.read(self.marker)
        damaged: list[Path] = []
        for folder in reversed(self.saved_checkpoints()):
            if (fault := damage(folder, part)) is None:
                if set_aside:
                    _set_aside(damaged)
                return folder
            warn(f"The checkpoint {folder} is damaged: {fault}. Trying the one before it.")
            damaged.append(folder)
        require(
            not damaged,
            f"Every checkpoint of {self.path} is damaged. Restore one, or use another output_dir.",
        )
        return None

    def scored_checkpoints(self) -> dict[Path, dict[str, Any]]:
        """Each one's state, oldest first."""
        states = {}
        for folder in self.saved_checkpoints():
            with suppress(InputError):  # an old checkpoint that is damaged must not stop the run
                states[folder] = read_state(folder)
        return {folder: state for folder, state in states.items() if state["score"]}

    def best_checkpoint(self) -> Best | None:
        """The first with the highest score, of those scored on the same data as the newest.

        It goes by the checkpoints themselves: a kill may leave the link stale, and a copy lose it.
        """
        states = self.scored_checkpoints()
        if not states:
            return None
        data = states[next(reversed(states))]["val_data"]
        rivals = [
            Best(folder, state["step"], state["score"])
            for folder, state in states.items()
            if state["val_data"] == data
        ]
        return max(rivals, key=lambda rival: rival.score["score"])

    def update_links(self) -> None:
        if (best := self.best_checkpoint()) and not _is_same(self.best, best.folder):
            storage.link(self.best, best.folder.name, or_copy=True)
        if saved := self.saved_checkpoints():
            storage.link(self.last, saved[-1].name, or_copy=False)  # a copy at each save is dear

    def check_ours(self) -> None:
        for path in () if self.marker.exists() else self.parts:
            require(
                not path.exists(),
                f"{path} was not written by sslvit, and the run would replace it. "
                "Choose another output_dir.",
            )

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Makes this a run folder, and keeps other runs out of it."""
        self.check_ours()
        storage.make_folder(self.path)
        busy = f"Another run is using {self.path}. Stop it, or choose another output_dir."
        with storage.exclusive(self.path / ".lock", busy, LOCK_PATIENCE):
            for part in (self.marker, *self.parts):
                storage.remove_leftovers(self.path, part.name)
            storage.remove_leftovers(self.checkpoints)
            if not self.marker.exists():
                RUN.write(self.marker, {})
            yield


def _is_same(best: Path, checkpoint: Path) -> bool:
    """Whether `best` is a link to that checkpoint, or a copy of it."""
    try:
        states = [(folder / CHECKPOINT_STATE).read_bytes() for folder in (best, checkpoint)]
    except OSError:
        return False
    return states[0] == states[1]


def read_state(checkpoint: Path) -> dict[str, Any]:
    state = CHECKPOINT.read(checkpoint / CHECKPOINT_STATE)
    return state | {"score": state["score"] and with_metric(state["score"])}


def with_metric(score: dict[str, Any]) -> dict[str, Any]:
    """A stored score that names no metric is a top-1."""
    return score if "metric" in score else {"metric": "top1", "score": score["top1"]} | score


def read_log(path: Path) -> list[dict[str, Any]]:
    lines = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            lines.append(json.loads(line))
        except ValueError:  # cut short by a kill, or still being written
            continue
    return lines


def _set_aside(checkpoints: list[Path]) -> None:
    for folder in checkpoints:
        aside = folder.with_name(f"damaged-{folder.name}")
        shutil.rmtree(aside, ignore_errors=True)
        folder.replace(aside)


def checksums(folder: Path, part: str = "") -> dict[str, int]:
    found = {}
    for path in sorted((folder / part).rglob("*")):
        if path.is_file() and path.name != CHECKPOINT_STATE:
            crc = 0
            with path.open("rb") as stream:
                while chunk := stream.read(1 << 22):
                    crc = zlib.crc32(chunk, crc)
            found[path.relative_to(folder).as_posix()] = crc
    return found


def damage(checkpoint: Path, part: str = "") -> str | None:
    try:
        state = storage.read_json(checkpoint / CHECKPOINT_STATE)
        found = checksums(checkpoint, part)
    except (InputError, OSError):
        return f"its {CHECKPOINT_STATE} or another file cannot be read"
    CHECKPOINT.check(state, checkpoint / CHECKPOINT_STATE)
    written = {name: crc for name, crc in state["crc32"].items() if name.startswith(part)}
    changed = [name for name, crc in written.items() if found.get(name) != crc]
    return f"{some_of(changed)} changed or went missing" if changed else None
