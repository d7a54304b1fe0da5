"""Resolves a run, once: its ranks, data, config, identity and objective. The rest only reads it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from accelerate import PartialState

from sslvit.backbones.backbone_config import ARCHITECTURE_KEYS
from sslvit.data.loading.batches import LOSS_BATCHES_PER_STRETCH
from sslvit.data.loading.lanes import choose_lanes
from sslvit.data.sources import counts
from sslvit.data.sources.streamed import StreamedTars
from sslvit.errors import require
from sslvit.evaluation.features import Extractor
from sslvit.interchange import fitting
from sslvit.interchange.descent import UNTRAINED, descent_of
from sslvit.objectives.base import Objective
from sslvit.run import assembly, resolutions, resuming
from sslvit.run.config import RunConfig
from sslvit.run.datasets import Datasets, open_datasets, settled_keys
from sslvit.runtime import distributed, hardware, yaml_config
from sslvit.runtime.console import say
from sslvit.runtime.run_folder import RunFolder, read_state
from sslvit.training import checkpoint
from sslvit.training.checkpoint import Identity


@dataclass(frozen=True)
class Run:
    config: RunConfig  # as it runs, and as it is saved
    world: PartialState
    precision: str
    data: Datasets
    identity: Identity
    objective: Objective
    resumed: Path | None  # the checkpoint that it goes on from
    val_identity: str | None  # tells whether a classifier's stored score is of these val images

    @property
    def folder(self) -> RunFolder:
        return self.config.folder

    @property
    def start(self) -> int:
        """The steps taken, which is all the state that data order and schedules have."""
        return read_state(self.resumed)["step"] if self.resumed else 0

    @property
    def extractor(self) -> Extractor:
        config, view = self.config, self.config.backbone
        return Extractor(
            self.world,
            self.precision,
            config.data.workers,
            whole=self.data.rules > 1 and view.crop_pct is None and view.stretch is not False,
            falls_back=hardware.may_fall_back(config.train.precision, self.precision),
        )


def resolve(
    config: RunConfig, find_checkpoint: Callable[[], Path | None], data: Datasets | None = None
) -> Run:
    """Every rank must call it. The main one calls `find_checkpoint` once the input has passed."""
    world, precision = _connect(config)
    distributed.on_main(world, config.folder.check_ours)
    data = data or open_datasets(
        config, Extractor(world, precision, config.data.workers, cached=True)
    )
    config = _resolve_config(config, data)
    contents, val_identity = {}, None
    if world.is_main_process:  # it may read the data once, so the others wait with patience
        data.identify(data.train)
        contents = resuming.contents(config, data)
        if config.supervised and data.val:
            val_identity = data.identify(data.val.source) + data.checksum(data.val.source)
    distributed.wait_for_data()
    train_identity = data.identify(data.train)  # other machines may have to read theirs
    distributed.wait_for_data()

    falls_back = hardware.may_fall_back(config.train.precision, precision)
    resumed = distributed.on_main(world, find_checkpoint)
    if resumed:
        began = read_state(resumed)
        config = resuming.as_it_began(config, began["settings"])
        precision = "fp32" if falls_back and began["precision"] == "fp32" else precision
    else:
        config = config.with_settings(settled_keys(config, data))
        config, objective = assembly.assemble(config, data.task, data.train)
        if falls_back:
            precision = _without_overflow(objective, data, world)
    identity, val_identity = distributed.on_main(
        world, lambda: (_identify(config, data, precision, contents, resumed), val_identity)
    )
    require(
        identity.data_fingerprint == train_identity,
        "data.train holds other data on this machine than on the first. Copy it again.",
    )
    if isinstance(data.train, StreamedTars):
        data.train.stated = identity.stated_counts or {}

    if resumed:  # only now is it known to be the same run
        objective = assembly.restore(config, data.task, resumed)
    for scored in filter(None, (data.labelled, data.val)):
        fitting.check_second_dataset(objective.encoder().spec, data.train.at_hand(), scored.source)
    if config.train.resolutions:  # refused now, if the objective cannot take them
        resolutions.phases_of(objective, config.train.resolutions)
    if config.backbone.weights:
        config = _with_given_architecture(config, objective)
        identity = replace(identity, settings=yaml_config.flatten(config.without_secrets()))
    return Run(config, world, precision, data, identity, objective, resumed, val_identity)


def _connect(config: RunConfig) -> tuple[PartialState, str]:
    """The ranks and their precision. Settings that the machine cannot follow are refused here."""
    world = distributed.start(config.train.threads)
    precision = hardware.choose_precision(config.train.precision, world.device)
    require(
        not (config.train.fsdp and world.num_processes > 1 and precision == "fp16"),
        "FSDP needs bf16 or fp32: with fp16, the ranks' loss scales would drift apart.",
    )
    return world, precision


def _without_overflow(objective: Objective, data: Datasets, world: PartialState) -> str:
    """Return fp16, or fp32 if the starting weights or a frozen model overflow in that."""
    models = [objective.encoder(), *objective.frozen_backbones()]
    half = Extractor(world, "fp16", falls_back=True)
    precision = half.suited_to(models, data.train.at_hand()).precision
    objective.train()
    return precision


def _resolve_config(config: RunConfig, data: Datasets) -> RunConfig:
    stated = data.train.value_range
    config = config.resolved(stated)
    require(
        not stated or list(stated) == config.backbone.value_range,
        f"data.train was packed with the value range {list(stated or ())}. "
        "Unset backbone.value_range.",
    )
    return config


def _identify(
    config: RunConfig,
    data: Datasets,
    precision: str,
    contents: dict[str, str],
    resumed: Path | None,
) -> Identity:
    """What the run is. Refused if `resumed` belongs to another."""
    was = checkpoint.read_identity(resumed) if resumed else None
    source, stated = data.train, None
    if isinstance(source, StreamedTars):
        stated = source.stated = (was.stated_counts or {}) if was else counts.stated(source.tars)
    lanes = was.lanes if was else config.data.lanes
    nodes = hardware.node()[1]
    if config.train.loss_batch_size:  # nodes that share a stretch of the batch read the same lanes
        nodes = math.gcd(nodes, math.ceil(config.train.loss_batches() / LOSS_BATCHES_PER_STRETCH))
    now = Identity(
        settings=yaml_config.flatten(config.without_secrets()),
        precision=precision,
        lanes=choose_lanes(source, lanes, config.train.batch_size, nodes),
        data_fingerprint=data.identify(source),
        data_samples=len(source),
        stated_counts=stated,
        contents=contents,
        listing=data.listing,
        data_rules=data.rules,
    )
    if was is None:
        return replace(now, descent=_descent(config))
    resuming.check_same_run(was, now, config, data)
    return replace(now, descent=was.descent, contents=(was.contents or {}) | contents)


def _descent(config: RunConfig) -> list[str] | None:
    """A teacher's licence may reach its student, so its own descent is kept too."""
    taught = [
        f"Its {key}: {stage}"
        for key in config.objective_class.frozen_models
        if (model := getattr(config.objective, key))
        for stage in descent_of(model)
    ]
    if config.backbone.weights:
        return [*descent_of(config.backbone.weights), *taught]
    return [UNTRAINED, *taught] if taught else None


def _with_given_architecture(config: RunConfig, objective: Objective) -> RunConfig:
    asked, given = config.backbone, config.backbone.with_architecture_of(objective.backbone)
    replaced = [
        f"backbone.{key}={getattr(asked, key)}"
        for key in ARCHITECTURE_KEYS
        if getattr(asked, key) not in (None, getattr(given, key))
    ]
    ignored = f" Its own architecture replaces {', '.join(replaced)}." if replaced else ""
    say(f"Starting from {asked.weights}.{ignored}")
    return replace(config, backbone=given)
