"""A whole run: its schema, and the assembly of data, objective and trainer."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import torch
from accelerate import Accelerator

from sslvit import config as configs
from sslvit import distributed, hardware, objectives, seeds, storage
from sslvit.backbones.build import create
from sslvit.backbones.settings import BackboneConfig
from sslvit.console import say, warn
from sslvit.data.locate import open_data
from sslvit.data.order import Order
from sslvit.data.source import Source
from sslvit.data.stream import TrainingBatches
from sslvit.errors import require
from sslvit.evaluation import knn, labels
from sslvit.evaluation.features import Extractor
from sslvit.interchange.load import load_backbone
from sslvit.objectives.base import Objective, ObjectiveConfig
from sslvit.run_folder import RunFolder
from sslvit.training import checkpoint
from sslvit.training.settings import OptimConfig, TrainConfig
from sslvit.training.tracking import Tracker, check_trackers
from sslvit.training.trainer import Trainer

# What a resumed run may change. The data may move, since its content is compared instead.
FREE_KEYS = frozenset(
    {
        "output_dir",
        "data.train",
        "data.val",
        "data.workers",
        "train.micro_batch_size",
        "train.compile",
        "train.gradient_checkpointing",
        "train.threads",
        "train.checkpoint_every",
        "train.keep_checkpoints",
        "train.log_every",
        "train.trackers",
    }
)


@dataclass
class DataConfig:
    train: str = "data/train"
    val: str | None = None
    workers: int | None = None
    lanes: int = 128

    def __post_init__(self) -> None:
        require(self.workers is None or self.workers >= 0, "data.workers must be 0 or more.")
        require(self.lanes > 0, "data.lanes must be at least 1.")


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


def load_config(config: str | Path, overrides: Iterable[str] = ()) -> RunConfig:
    settings = configs.read(config, overrides)
    settings.setdefault("output_dir", f"runs/{Path(config).stem}")
    typed = _typed(settings)
    launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")  # "no" is also its default
    if typed.train.precision == "auto" and launcher != "no":
        return _typed(settings | {"train.precision": launcher})
    return typed


def _typed(settings: configs.Settings) -> RunConfig:
    name = str(settings.get("objective.name") or "").strip()
    name = name if "." in name else name.lower()  # Python's own names keep their case
    defaults = RunConfig(objective=objectives.find(name).Config())
    return configs.build(defaults, settings | {"objective.name": name})


def build_objective(config: RunConfig, resumed: Path | None = None) -> Objective:
    seeds.seed_all(config.seed, "init")
    asked = config.backbone
    # A resumed run needs nothing but its checkpoint: the starting weights may be gone.
    if model := resumed or asked.weights:
        backbone = load_backbone(model, asked.image_size, asked.pool, asked.position_resize)
    else:
        backbone = create(asked.spec())
    backbone.set_drop_path(asked.drop_path, uniform=asked.drop_path_rule == "uniform")
    return objectives.find(config.objective.name)(config.objective, backbone)


def run(config: RunConfig) -> Path:
    """Trains, or resumes, the run in `config.output_dir`."""
    folder = RunFolder(Path(config.output_dir).expanduser())
    check_trackers(config.train.trackers)
    # Before the processes connect: indexing may take longer than they would wait for each other.
    source = open_data(config.data.train, "data.train")
    val = open_data(config.data.val, "data.val") if config.data.val else None
    scored = labels.match(source, val) if val else None
    accelerator = distributed.start(
        config.train.threads, log_with=config.train.trackers or None, project_dir=folder.tensorboard
    )
    precision = hardware.choose_precision(config.train.precision, accelerator.device)
    identity = checkpoint.Identity(
        configs.flatten(config), precision, source.fingerprint(), len(source)
    )

    with ExitStack() as held:
        distributed.on_main(accelerator, lambda: held.enter_context(folder.claim()))
        latest = distributed.on_main(accelerator, folder.latest_checkpoint)
        if latest is not None:
            _check_same_run(checkpoint.read_identity(latest), identity, folder)
        objective = build_objective(config, latest)
        _train(config, objective, source, accelerator, folder, identity, latest)

        if scored is not None:
            extractor = Extractor(accelerator, precision, config.data.workers)
            with torch.compiler.set_stance("force_eager"):  # one pass would not repay compiling
                result = knn.score(objective.encoder(), *scored, extractor)
            distributed.on_main(accelerator, lambda: storage.write_json(folder.score, result))
            say(f"k-NN top-1 on {config.data.val}: {result['top1']:.2f}%")
    return folder.path


def _train(
    config: RunConfig,
    objective: Objective,
    source: Source,
    accelerator: Accelerator,
    folder: RunFolder,
    identity: checkpoint.Identity,
    latest: Path | None,
) -> None:
    steps, device = config.train.total_steps(len(source)), accelerator.device
    trainer = Trainer(objective, accelerator, config.train, config.optim, steps, config.seed)
    start = checkpoint.restore(latest, objective, trainer.optimizer) if latest else 0
    if start == steps:
        say(f"The run in {folder.path} has already taken its {steps:,} steps.")
        return

    backbone = objective.encoder()
    parameters = sum(parameter.numel() for parameter in backbone.parameters())
    origin = ""
    if config.backbone.weights:
        origin = (
            f"Weights, architecture and preprocessing are those of {config.backbone.weights}, "
            "whatever backbone.name and its shape keys say.\n"
        )
    say(
        f"{config.objective.name} on a {backbone.family} of {parameters / 1e6:.1f}M parameters, "
        f"{len(source):,} images from {source.name}\n{origin}{trainer.plan.describe(device)}"
    )
    if start:
        say(f"Resuming from step {start:,}.")
    if config.train.batch_size > len(source):
        warn("A batch is larger than the data, so images repeat in it. Lower train.batch_size.")

    if accelerator.is_main_process:
        storage.write_text(folder.config, configs.to_yaml(config))
    order = Order(source.shard_sizes, config.seed, config.data.lanes)
    batches = TrainingBatches(source, objective.transform(), order, trainer.plan.split)
    checkpoints = checkpoint.Checkpoints(folder, identity, config.train.keep_checkpoints)
    with (
        Tracker(accelerator, folder.metrics, start, identity.settings) as tracker,
        batches.steps(start, steps, config.data.workers, device) as loaded,
    ):
        trainer.fit(loaded, start, tracker, checkpoints)
    say(f"Done. The backbone is in {folder.path}.")


def _check_same_run(was: checkpoint.Identity, now: checkpoint.Identity, folder: RunFolder) -> None:
    old, new = was.settings, now.settings
    # Only then: a name that was read from a checkpoint must never be imported.
    if old["objective.name"] == new["objective.name"]:
        old = configs.flatten(_typed(old))  # a key newer than the checkpoint gets its default
    free = set(FREE_KEYS)
    if new["train.steps"] is not None:
        free.add("train.epochs")
    if new["train.precision"] in ("auto", was.precision):
        free.add("train.precision")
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
