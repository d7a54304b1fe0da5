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
    read_state,
)
from sslvit.tasks.base import Score
from sslvit.training import sharding
from sslvit.training.optimizer import Optimizer

_OPTIMIZER = "optimizer.safetensors"


@dataclass(frozen=True)
class Identity:
    """What a run is. Resuming it as anything else is refused."""

    settings: dict[str, Any]  # by dotted key
    precision: str  # what `auto` came to
    lanes: int  # likewise
    data_fingerprint: str  # see `Datasets.identify`
    data_samples: int
    stated_counts: dict[str, int] | None = None  # of streamed tars, by their place in the stream
    descent: list[str] | None = None  # of the starting weights
    contents: dict[str, str] | None = None  # checksums of what the config names, by its key
    listing: int = 1  # see `opening.LISTING`
    data_rules: int = 1  # see `datasets.RULES`


class Checkpoints:
    """A run's saving and pruning. Every rank holds one, and they agree."""

    def __init__(
        self,
        run: RunFolder,
        identity: Identity,
        keep: int,
        val_identity: str | None,
        world: PartialState,
    ) -> None:
        """`val_identity` is of what scores are taken on: only the same data compare."""
        self.run, self.identity, self.keep = run, identity, keep
        self.val_identity, self.world = val_identity, world
        self.saved_step = 0
        self._best = distributed.on_main(world, self._score_to_beat)

    def is_best(self, score: Score | None) -> bool:
        return score is not None and score["score"] > self._best

    def save(
        self, step: int, objective: Objective, optimizer: Optimizer, score: Score | None = None
    ) -> None:
        """Every rank must call it."""
        weights = sharding.whole(objective.state_dict(), self.world.is_main_process)
        moments = sharding.whole(optimizer.tensors(), self.world.is_main_process)
        state = {"step": step, "loss_scale": optimizer.scaler.state_dict(), **asdict(self.identity)}
        state |= {"val_data": self.val_identity, "score": score}
        distributed.on_main(self.world, lambda: self._write(objective, weights, moments, state))
        self.saved_step = step
        self._best = max(self._best, score["score"] if score else -math.inf)

    def _write(
        self,
        objective: Objective,
        weights: dict[str, Tensor],
        moments: dict[str, Tensor],
        state: dict[str, Any],
    ) -> None:
        # The last update may have broken the weights while its loss was still finite.
        floats = [tensor for tensor in weights.values() if tensor.is_floating_point()]
        if not torch.nn.utils.get_total_norm(floats).isfinite():
            raise RunError(
                f"Training diverged by step {state['step']:,}: the weights are NaN or infinite. "
                "Earlier checkpoints are kept. Start a new run with a lower optim.lr."
            )
        storage.remove_leftovers(self.run.checkpoints)
        encoder, rest = _split_off_encoder(objective, weights)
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

    def _score_to_beat(self) -> float:
        best = self.run.best_checkpoint()
        comparable = best and read_state(best.folder)["val_data"] == self.val_identity
        return best.score["score"] if best and comparable else -math.inf


def scored_on_other_data(run: RunFolder, val_identity: str) -> list[Path]:
    states = run.scored_checkpoints()
    stale = (folder for folder, state in states.items() if state["val_data"] != val_identity)
    return [folder for folder in stale if damage(folder) is None]


def replace_score(folder: Path, score: Score, val_identity: str) -> None:
    changes = {"val_data": val_identity, "score": score}
    CHECKPOINT.write(folder / CHECKPOINT_STATE, read_state(folder) | changes)


def read_identity(folder: Path) -> Identity:
    state = read_state(folder)
    return Identity(**{key.name: state[key.name] for key in fields(Identity) if key.name in state})


def first_identity(run: RunFolder) -> Identity | None:
    """How the run began to read its data. None for a new run."""
    for folder in run.saved_checkpoints():
        with suppress(InputError):  # damage is reported when the run resumes
            return read_identity(folder)
    return None


def restore_weights(folder: Path, objective: Objective) -> None:
    objective.encoder().net.load_state_dict(read_tensors(folder / CHECKPOINT_BACKBONE / WEIGHTS))
    rest = read_tensors(folder / CHECKPOINT_OBJECTIVE)
    odd = sorted(rest.keys() ^ _split_off_encoder(objective, objective.state_dict())[1].keys())
    require(not odd, f"{folder} does not fit the objective. They differ in {some_of(odd)}.")
    objective.load_state_dict(rest, strict=False)


def restore_optimizer(folder: Path, optimizer: Optimizer) -> None:
    optimizer.load_tensors(read_tensors(folder / _OPTIMIZER))
    if scale := read_state(folder)["loss_scale"]:
        optimizer.scaler.load_state_dict(scale)


def _split_off_encoder(
    objective: Objective, weights: dict[str, Tensor]
) -> tuple[dict[str, Tensor], ...]:
    """The encoder's tensors by timm's names, and the others."""
    net = objective.encoder().net
    prefix = next(f"{name}." for name, module in objective.named_modules() if module is net)
    encoder, rest = {}, {}
    for name, tensor in weights.items():
        if name.startswith(prefix):
            encoder[name.removeprefix(prefix)] = tensor
        else:
            rest[name] = tensor
    return encoder, rest
