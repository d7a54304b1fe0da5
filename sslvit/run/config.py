"""The schema of a whole run, and what may change in it when the run resumes."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sslvit import objectives
from sslvit.backbones.backbone_config import BackboneConfig
from sslvit.data.sources import remote
from sslvit.errors import require
from sslvit.objectives.base import ObjectiveConfig
from sslvit.runtime import launcher
from sslvit.runtime import yaml_config as configs
from sslvit.runtime.console import warn
from sslvit.runtime.ranges import (
    Count,
    Fraction,
    NonNegative,
    PositiveFraction,
)
from sslvit.runtime.run_folder import RunFolder
from sslvit.training import checkpoint
from sslvit.training.train_config import OptimConfig, TrainConfig

# What a resumed run may change. The data may move, since its content is compared instead.
FREE_KEYS = frozenset(
    {
        "output_dir",
        "data.train",
        "data.val",
        "data.labelled",
        "data.workers",
        "data.max_unreadable",
        "train.fsdp",
        "train.micro_batch_size",
        "train.compile",
        "train.gradient_checkpointing",
        "train.threads",
        "train.checkpoint_every",
        "train.keep_checkpoints",
        "train.log_every",
        "train.validate_every",
        "train.monitor_every",
        "train.monitor_images",
        "train.report",
        "train.trackers",
    }
)


@dataclass
class DataConfig:
    train: str = "data/train"
    val: str | None = None
    labelled: str | None = None
    workers: NonNegative[int | None] = None
    lanes: Count[int | None] = None
    max_unreadable: Fraction[float] = 0.05
    label_fraction: PositiveFraction[float] = 1.0


@dataclass
class RunConfig:
    output_dir: str = "runs/default"
    seed: int = 0
    data: DataConfig = field(default_factory=DataConfig)
    backbone: BackboneConfig = field(default_factory=BackboneConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    train: TrainConfig = field(default_factory=TrainConfig)

    def __post_init__(self) -> None:
        require(self.output_dir, "output_dir is empty. Name a folder for the run.")
        needs_whole = self.optim.name in ("lars", "muon") or self.objective.name == "linear"
        require(
            not (self.train.fsdp and needs_whole),
            "FSDP does not work with LARS, Muon or a linear probe. Turn it off, in train.fsdp or "
            "in your Accelerate settings.",
        )

    @property
    def supervised(self) -> bool:
        return objectives.find(self.objective.name).supervised

    def without_secrets(self) -> "RunConfig":
        """To be written down: a URL may hold a password or a token."""
        places = {key: getattr(self.data, key) for key in ("train", "val", "labelled")}
        safe: Any = {key: place and remote.redact(place) for key, place in places.items()}
        return replace(self, data=replace(self.data, **safe))


def load_config(config: str | Path, overrides: Iterable[str] = ()) -> RunConfig:
    settings = configs.read(config, overrides)
    settings.setdefault("output_dir", f"runs/{Path(config).stem}")
    launcher.check()
    own, usual = _typed(settings).train, TrainConfig()
    for key, value in launcher.train_settings().items():
        if getattr(own, key) == getattr(usual, key):  # a choice in sslvit's own key wins
            settings[f"train.{key}"] = value
    return _typed(settings)


def _typed(settings: configs.Settings) -> RunConfig:
    name = str(settings.get("objective.name") or "").strip()
    name = name if "." in name else name.lower()  # Python's own names keep their case
    defaults = RunConfig(objective=objectives.find(name).Config())
    return configs.build(defaults, settings | {"objective.name": name})


def check_same_run(was: checkpoint.Identity, now: checkpoint.Identity, folder: RunFolder) -> None:
    old, new = was.settings, now.settings
    # Only then: a name that was read from a checkpoint must never be imported.
    if old["objective.name"] == new["objective.name"]:
        old = configs.flatten(_typed(old))  # a key newer than the checkpoint gets its default
    free = set(FREE_KEYS)
    if new["train.steps"] is not None:
        free.add("train.epochs")
    if new["train.precision"] in ("auto", was.precision):
        free.add("train.precision")
    if new["data.lanes"] in (None, was.lanes):
        free.add("data.lanes")
    changes = [
        f"{key} was {old.get(key)}, now {value}"
        for key, value in new.items()
        if key not in free and old.get(key) != value
    ]
    if was.data_fingerprint != now.data_fingerprint:
        changes.append(
            f"data.train holds other data ({was.data_samples:,} images then, "
            f"{now.data_samples:,} now)"
        )
    require(
        not changes,
        f"{folder.path} holds a run that these changes would alter:\n  "
        + "\n  ".join(changes)
        + "\nUndo them to resume it, or choose another output_dir.",
    )
    if was.precision != now.precision:
        warn(f"The run trained in {was.precision}; on this machine it goes on in {now.precision}.")
