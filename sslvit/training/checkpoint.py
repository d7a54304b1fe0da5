"""Checkpoints: safetensors and JSON, written whole or not at all, the same for any ranks."""

import shutil
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from torch import Tensor

from sslvit import storage
from sslvit.errors import require, some_of
from sslvit.interchange import timm_folder
from sslvit.objectives.base import Objective
from sslvit.run_folder import CHECKPOINT, CHECKPOINT_BACKBONE, CHECKPOINT_STATE, RunFolder
from sslvit.training.optimizer import Optimizer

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

    def save(self, step: int, objective: Objective, optimizer: Optimizer) -> None:
        for leftover in self.run.checkpoints.glob(f".*{storage.PARTIAL}"):
            shutil.rmtree(leftover)
        with storage.new_folder(self.run.checkpoint(step)) as folder:
            timm_folder.write(objective.encoder(), folder / CHECKPOINT_BACKBONE)
            timm_folder.write_tensors(folder / _OBJECTIVE, _beside_encoder(objective))
            timm_folder.write_tensors(folder / _OPTIMIZER, optimizer.tensors())
            state = {"step": step, "loss_scale": optimizer.scaler.state_dict()}
            CHECKPOINT.write(folder / CHECKPOINT_STATE, state | asdict(self.identity))
        for old in self.run.saved_checkpoints()[: -self.keep]:
            storage.remove_folder(old)


def read_identity(folder: Path) -> Identity:
    state = CHECKPOINT.read(folder / CHECKPOINT_STATE)
    return Identity(**{field.name: state[field.name] for field in fields(Identity)})


def restore(folder: Path, objective: Objective, optimizer: Optimizer) -> int:
    """Returns the steps taken, which is all the state that data order and schedules have."""
    state = CHECKPOINT.read(folder / CHECKPOINT_STATE)
    weights = timm_folder.read_tensors(folder / CHECKPOINT_BACKBONE / timm_folder.WEIGHTS)
    objective.encoder().load_weights(weights)

    rest = timm_folder.read_tensors(folder / _OBJECTIVE)
    odd = sorted(rest.keys() ^ _beside_encoder(objective).keys())
    require(not odd, f"{folder} does not fit the objective. They differ in {some_of(odd)}.")
    objective.load_state_dict(rest, strict=False)

    optimizer.load_tensors(timm_folder.read_tensors(folder / _OPTIMIZER))
    if state["loss_scale"]:
        optimizer.scaler.load_state_dict(state["loss_scale"])
    return state["step"]


def _beside_encoder(objective: Objective) -> dict[str, Tensor]:
    encoder = objective.encoder()
    prefix = next(f"{name}." for name, module in objective.named_modules() if module is encoder)
    return {name: t for name, t in objective.state_dict().items() if not name.startswith(prefix)}
