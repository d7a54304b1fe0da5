"""Checkpoints: safetensors and JSON, written atomically, and the same for any number of ranks."""

import math
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import torch
from accelerate import PartialState
from torch import Tensor

from sslvit.errors import InputError, RunError, require, some_of
from sslvit.interchange import timm_folder
from sslvit.interchange.tensors import WEIGHTS, read_tensors, write_tensors
from sslvit.objectives.base import Objective
from sslvit.runtime import distributed, run_folder, storage
from sslvit.runtime.run_folder import CHECKPOINT, CHECKPOINT_STATE, RunFolder, read_state
from sslvit.runtime.storage import Json
from sslvit.runtime.yaml_config import Settings
from sslvit.tasks.score import Score
from sslvit.training import sharding
from sslvit.training.optimizer import Optimizer

Tensors = dict[str, Tensor]
_OPTIMIZER = "optimizer.safetensors"


@dataclass(frozen=True)
class Identity:
    """What a run must keep when it resumes. The field names are stored keys."""

    settings: Settings
    precision: str  # what `auto` came to
    lanes: int  # likewise
    data_fingerprint: str  # see `Datasets.identify`
    data_samples: int
    stated_counts: dict[str, int] | None = None  # of streamed tars, by their place in the stream
    descent: list[str] | None = None  # the provenance of the pretrained weights
    contents: dict[str, str] | None = None  # checksums of what the config names, by its key
    listing: int = 1  # see `opening.LISTING`
    data_rules: int = 1  # see `datasets.RULES`


@dataclass
class Checkpoints:
    """The saving and pruning of a run's checkpoints. Every rank holds one, and they agree."""

    run: RunFolder
    identity: Identity
    keep: int  # how many of the newest stay, beside step 0 and the best
    val_identity: str | None  # of the scored data: only scores on the same data are compared
    world: PartialState
    saved_step: int = 0

    def __post_init__(self) -> None:
        self._best = distributed.on_main(self.world, self._score_to_beat)

    def is_best(self, score: Score | None) -> bool:
        return score is not None and score.merit > self._best

    def save(
        self, step: int, objective: Objective, optimizer: Optimizer, score: Score | None = None
    ) -> None:
        """Write a checkpoint and prune old ones. Every rank must call it."""
        weights = sharding.gather_full(objective.state_dict(), self.world.is_main_process)
        moments = sharding.gather_full(optimizer.tensors(), self.world.is_main_process)
        state = {"step": step, "loss_scale": optimizer.scaler.state_dict(), **asdict(self.identity)}
        state |= {"val_data": self.val_identity, "score": score and score.to_json()}
        distributed.on_main(self.world, lambda: self._write(objective, weights, moments, state))
        self.saved_step = step
        self._best = max(self._best, score.merit if score else -math.inf)

    def _write(self, objective: Objective, weights: Tensors, moments: Tensors, state: Json) -> None:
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
            timm_folder.write(objective.encoder(), folder / run_folder.CHECKPOINT_BACKBONE, encoder)
            write_tensors(folder / run_folder.CHECKPOINT_OBJECTIVE, rest)
            write_tensors(folder / _OPTIMIZER, moments)
            checksums = run_folder.checksums(folder)
            CHECKPOINT.write(folder / CHECKPOINT_STATE, state | {"crc32": checksums})
        self.run.update_links()
        # Step 0 holds the pretrained weights, which a later step may have beaten only by luck.
        best = self.run.best_checkpoint()
        for old in self.run.saved_checkpoints()[: -self.keep]:
            if old not in (self.run.checkpoint(0), best and best.folder):
                with suppress(OSError):  # a busy shared disk: the next save tries again
                    storage.remove_folder(old)

    def _score_to_beat(self) -> float:
        best = self.run.best_checkpoint()
        comparable = best and read_state(best.folder)["val_data"] == self.val_identity
        return best.merit if best and comparable else -math.inf


def scored_on_other_data(run: RunFolder, val_identity: str) -> list[Path]:
    states = run.scored_checkpoints()
    stale = (folder for folder, state in states.items() if state["val_data"] != val_identity)
    return [folder for folder in stale if run_folder.damage(folder) is None]


def replace_score(folder: Path, score: Score, val_identity: str) -> None:
    changes = {"val_data": val_identity, "score": score.to_json()}
    CHECKPOINT.write(folder / CHECKPOINT_STATE, read_state(folder) | changes)


def read_identity(folder: Path) -> Identity:
    state = read_state(folder)
    return Identity(**{key.name: state[key.name] for key in fields(Identity) if key.name in state})


def first_identity(run: RunFolder) -> Identity | None:
    """Return the identity in the oldest readable checkpoint, or None for a new run."""
    for folder in run.saved_checkpoints():
        with suppress(InputError):  # damage is reported when the run resumes
            return read_identity(folder)
    return None


def restore_weights(folder: Path, objective: Objective) -> None:
    encoder = read_tensors(folder / run_folder.CHECKPOINT_BACKBONE / WEIGHTS)
    objective.encoder().net.load_state_dict(encoder)
    rest = read_tensors(folder / run_folder.CHECKPOINT_OBJECTIVE)
    odd = sorted(rest.keys() ^ _split_off_encoder(objective, objective.state_dict())[1].keys())
    require(not odd, f"{folder} does not fit the objective. They differ in {some_of(odd)}.")
    objective.load_state_dict(rest, strict=False)


def restore_optimizer(folder: Path, optimizer: Optimizer) -> None:
    optimizer.load_tensors(read_tensors(folder / _OPTIMIZER))
    if scale := read_state(folder)["loss_scale"]:
        optimizer.scaler.load_state_dict(scale)


def _split_off_encoder(objective: Objective, weights: Tensors) -> tuple[Tensors, Tensors]:
    """Return the encoder's tensors under timm's names, and the other tensors."""
    net = objective.encoder().net
    prefix = next(f"{name}." for name, module in objective.named_modules() if module is net)
    encoder, rest = {}, {}
    for name, tensor in weights.items():
        if name.startswith(prefix):
            encoder[name.removeprefix(prefix)] = tensor
        else:
            rest[name] = tensor
    return encoder, rest
