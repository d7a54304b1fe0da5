"""Checkpoints: safetensors and JSON, written whole or not at all, the same for any ranks."""

import math
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from torch import Tensor

from sslvit.errors import InputError, RunError, require, some_of
from sslvit.interchange import timm_folder
from sslvit.interchange.tensors import WEIGHTS, read_tensors, write_tensors
from sslvit.objectives.base import Objective
from sslvit.runtime import distributed, storage
from sslvit.runtime.run_folder import (
    CHECKPOINT,
    CHECKPOINT_BACKBONE,
    CHECKPOINT_OBJECTIVE,
    CHECKPOINT_STATE,
    RunFolder,
    checksums,
    damage,
)
from sslvit.training import sharding
from sslvit.training.optimizer import Optimizer

Score = dict[str, Any]  # with `top1`
_OPTIMIZER = "optimizer.safetensors"


@dataclass(frozen=True)
class Identity:
    """What a run is. Resuming it as anything else is refused."""

    settings: dict[str, Any]  # by dotted key
    precision: str  # what `auto` came to
    lanes: int  # likewise
    data_fingerprint: str
    data_samples: int
    stated_counts: dict[str, int] | None = None  # of streamed tars, by their place in the stream
    descent: list[str] | None = None  # of the starting weights


@dataclass(frozen=True)
class Checkpoints:
    run: RunFolder
    identity: Identity
    keep: int
    val_data: str | None = None  # its fingerprint: only scores on the same data compare

    def save(
        self,
        step: int,
        objective: Objective,
        optimizer: Optimizer,
        world: PartialState,
        score: Score | None = None,
    ) -> None:
        """Every rank must call it."""
        weights, moments = (
            sharding.whole(objective.state_dict(), world.is_main_process),
            sharding.whole(optimizer.tensors(), world.is_main_process),
        )
        state = {"step": step, "loss_scale": optimizer.scaler.state_dict(), **asdict(self.identity)}
        state |= {"val_data": self.val_data, "score": score}
        distributed.on_main(world, lambda: self._write(objective, weights, moments, state))

    def _write(
        self,
        objective: Objective,
        weights: dict[str, Tensor],
        moments: dict[str, Tensor],
        state: dict[str, Any],
    ) -> None:
        # The last update may have broken the weights while its loss was still finite.
        floats = [each for each in weights.values() if each.is_floating_point()]
        if not torch.nn.utils.get_total_norm(floats).isfinite():
            raise RunError(
                f"Training diverged by step {state['step']:,}: the weights are out of range. "
                "Earlier checkpoints are kept. Start a new run with a lower optim.lr."
            )
        storage.remove_leftovers(self.run.checkpoints)
        encoder, rest = _apart(objective, weights)
        with storage.new_folder(self.run.checkpoint(state["step"])) as folder:
            timm_folder.write(objective.encoder(), folder / CHECKPOINT_BACKBONE, encoder)
            write_tensors(folder / CHECKPOINT_OBJECTIVE, rest)
            write_tensors(folder / _OPTIMIZER, moments)
            CHECKPOINT.write(folder / CHECKPOINT_STATE, state | {"crc32": checksums(folder)})
        self.run.update_links()
        # Step 0 holds given weights, which a later step may have beaten only by luck.
        best = self.run.best_checkpoint()
        for old in self.run.saved_checkpoints()[: -self.keep]:
            if old not in (self.run.checkpoint(0), best and best.folder):
                with suppress(OSError):  # a busy shared disk: the next save tries again
                    storage.remove_folder(old)

    def score_of(self, folder: Path) -> Score | None:
        state = self.run.scored_checkpoints().get(folder)
        return state["score"] if state and state["val_data"] == self.val_data else None

    def top1_to_beat(self) -> float:
        best = self.run.best_checkpoint()
        return best.score["top1"] if best and self.score_of(best.folder) else -math.inf

    def scored_on_other_data(self) -> list[Path]:
        states = self.run.scored_checkpoints()
        stale = (folder for folder, state in states.items() if state["val_data"] != self.val_data)
        return [folder for folder in stale if damage(folder) is None]

    def replace_score(self, folder: Path, score: Score) -> None:
        state = CHECKPOINT.read(folder / CHECKPOINT_STATE)
        CHECKPOINT.write(
            folder / CHECKPOINT_STATE, state | {"val_data": self.val_data, "score": score}
        )


def read_identity(folder: Path) -> Identity:
    state = CHECKPOINT.read(folder / CHECKPOINT_STATE)
    return Identity(**{key.name: state[key.name] for key in fields(Identity) if key.name in state})


def was_streamed(run: RunFolder) -> bool | None:
    """Whether the run began on tars that it had not counted. None for a new run."""
    for folder in run.saved_checkpoints():
        with suppress(InputError):  # damage is reported when the run resumes
            return read_identity(folder).stated_counts is not None
    return None


def scored_data(folder: Path) -> str | None:
    return CHECKPOINT.read(folder / CHECKPOINT_STATE)["val_data"]


def restore_weights(folder: Path, objective: Objective) -> int:
    """Returns the steps taken, which is all the state that data order and schedules have."""
    objective.encoder().net.load_state_dict(read_tensors(folder / CHECKPOINT_BACKBONE / WEIGHTS))
    rest = read_tensors(folder / CHECKPOINT_OBJECTIVE)
    odd = sorted(rest.keys() ^ _apart(objective, objective.state_dict())[1].keys())
    require(not odd, f"{folder} does not fit the objective. They differ in {some_of(odd)}.")
    objective.load_state_dict(rest, strict=False)
    return CHECKPOINT.read(folder / CHECKPOINT_STATE)["step"]


def restore_optimizer(folder: Path, optimizer: Optimizer) -> None:
    optimizer.load_tensors(read_tensors(folder / _OPTIMIZER))
    if scale := CHECKPOINT.read(folder / CHECKPOINT_STATE)["loss_scale"]:
        optimizer.scaler.load_state_dict(scale)


def _apart(objective: Objective, weights: dict[str, Tensor]) -> tuple[dict[str, Tensor], ...]:
    """The encoder's tensors by timm's names, and the others."""
    net = objective.encoder().net
    prefix = next(f"{name}." for name, module in objective.named_modules() if module is net)
    encoder = {
        name.removeprefix(prefix): t for name, t in weights.items() if name.startswith(prefix)
    }
    return encoder, {name: each for name, each in weights.items() if not name.startswith(prefix)}
