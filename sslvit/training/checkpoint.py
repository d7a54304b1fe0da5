"""Checkpoints: safetensors and JSON, written whole or not at all, the same for any ranks."""

import shutil
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from torch import Tensor

from sslvit import storage
from sslvit.errors import require, some_of
from sslvit.interchange import timm_folder
from sslvit.interchange.tensors import WEIGHTS, read_tensors, write_tensors
from sslvit.objectives.base import Objective
from sslvit.run_folder import CHECKPOINT, CHECKPOINT_BACKBONE, CHECKPOINT_STATE, RunFolder
from sslvit.training.optimizer import Optimizer

Score = dict[str, Any]  # with `top1`
_OBJECTIVE = "objective.safetensors"
_OPTIMIZER = "optimizer.safetensors"


@dataclass(frozen=True)
class Identity:
    """What a run is. Resuming it as anything else is refused."""

    settings: dict[str, Any]  # by dotted key
    precision: str  # what `auto` came to
    data_fingerprint: str
    data_samples: int


@dataclass(frozen=True)
class Checkpoints:
    run: RunFolder
    identity: Identity
    keep: int
    val_data: str | None = None  # its fingerprint: only scores on the same data compare

    def save(
        self, step: int, objective: Objective, optimizer: Optimizer, score: Score | None = None
    ) -> None:
        for leftover in self.run.checkpoints.glob(f".*{storage.PARTIAL}"):
            shutil.rmtree(leftover)
        with storage.new_folder(self.run.checkpoint(step)) as folder:
            timm_folder.write(objective.encoder(), folder / CHECKPOINT_BACKBONE)
            write_tensors(folder / _OBJECTIVE, _beside_encoder(objective))
            write_tensors(folder / _OPTIMIZER, optimizer.tensors())
            state: dict[str, Any] = {"step": step, "loss_scale": optimizer.scaler.state_dict()}
            state |= asdict(self.identity) | {"val_data": self.val_data, "score": score}
            CHECKPOINT.write(folder / CHECKPOINT_STATE, state)
        if best := self.best():
            storage.link(self.run.best, best[1].name)
        for old in self.run.saved_checkpoints()[: -self.keep]:
            if old.name != self.run.best.resolve().name:
                storage.remove_folder(old)

    def score_of(self, folder: Path) -> Score | None:
        state = CHECKPOINT.read(folder / CHECKPOINT_STATE)
        return state["score"] if state["val_data"] == self.val_data else None

    def best(self) -> tuple[float, Path] | None:
        """The highest top-1 among the saved checkpoints, and the first that reached it."""
        scores = [(self.score_of(each), each) for each in self.run.saved_checkpoints()]
        top1s = [(score["top1"], each) for score, each in scores if score]
        return max(top1s, key=lambda pair: pair[0], default=None)


def read_identity(folder: Path) -> Identity:
    state = CHECKPOINT.read(folder / CHECKPOINT_STATE)
    return Identity(**{field.name: state[field.name] for field in fields(Identity)})


def restore(folder: Path, objective: Objective, optimizer: Optimizer) -> int:
    """Returns the steps taken, which is all the state that data order and schedules have."""
    state = CHECKPOINT.read(folder / CHECKPOINT_STATE)
    weights = read_tensors(folder / CHECKPOINT_BACKBONE / WEIGHTS)
    objective.encoder().net.load_state_dict(weights)

    rest = read_tensors(folder / _OBJECTIVE)
    odd = sorted(rest.keys() ^ _beside_encoder(objective).keys())
    require(not odd, f"{folder} does not fit the objective. They differ in {some_of(odd)}.")
    objective.load_state_dict(rest, strict=False)

    optimizer.load_tensors(read_tensors(folder / _OPTIMIZER))
    if state["loss_scale"]:
        optimizer.scaler.load_state_dict(state["loss_scale"])
    return state["step"]


def _beside_encoder(objective: Objective) -> dict[str, Tensor]:
    encoder = objective.encoder()
    prefix = next(f"{name}." for name, module in objective.named_modules() if module is encoder)
    return {name: t for name, t in objective.state_dict().items() if not name.startswith(prefix)}
