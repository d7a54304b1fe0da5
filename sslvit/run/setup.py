"""Resolves a run's ranks, data, config, identity and objective, which the rest only reads."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from accelerate import PartialState

from sslvit.backbones.backbone_config import ARCHITECTURE_KEYS
from sslvit.data.loading.batches import LOSS_BATCHES_PER_STRETCH
from sslvit.data.loading.order import choose_lanes
from sslvit.data.sources import streamed
from sslvit.data.sources.streamed import StreamedTars
from sslvit.errors import require
from sslvit.features import fitting
from sslvit.features.extraction import Extractor
from sslvit.interchange.provenance import UNTRAINED, provenance_of
from sslvit.objectives.base import Objective
from sslvit.run import assembly, resuming
from sslvit.run.config import RunConfig
from sslvit.run.datasets import RULES, Datasets, derived_settings, for_measurements, open_datasets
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
    def start_step(self) -> int:
        """The steps already taken, which is all the state of the data order and the schedules."""
        return read_state(self.resumed)["step"] if self.resumed else 0

    @property
    def extractor(self) -> Extractor:
        config, view = self.config, self.config.backbone
        return Extractor(
            self.world,
            self.precision,
            config.data.workers,
            whole=not self.data.legacy and view.crop_pct is None and view.stretch is not False,
            falls_back=hardware.may_fall_back(config.train.precision, self.precision),
        )


def resolve(
    config: RunConfig, find_checkpoint: Callable[[], Path | None], data: Datasets | None = None
) -> Run:
    """Open the data and build or restore the objective. Every rank must call it.

    The main process calls `find_checkpoint` once the input has passed its checks.
    """
    world, precision = _connect(config)
    distributed.on_main(world, config.folder.check_no_foreign_files)
    data = data or open_datasets(
        config, Extractor(world, precision, config.data.workers, cached=True)
    )
    value_range = data.train.value_range
    config = for_measurements(config, data).resolved(value_range)
    require(
        not value_range or list(value_range) == config.backbone.value_range,
        f"data.train was packed with the value range {list(value_range or ())}. "
        "Unset backbone.value_range.",
    )

    contents, train_identity, val_identity = {}, "", None
    if world.is_main_process:  # it may read the data once, so the others wait with a long timeout
        train_identity = data.identify(data.train)
        contents = resuming.content_checksums(config, data)
        if config.supervised and data.val:
            val_identity = data.identify(data.val.source) + data.checksum(data.val.source)
    distributed.wait_for_data()
    train_identity = train_identity or data.identify(data.train)  # other machines read theirs
    distributed.wait_for_data()

    falls_back = hardware.may_fall_back(config.train.precision, precision)
    resumed = distributed.on_main(world, find_checkpoint)
    if resumed:
        began = read_state(resumed)
        config = resuming.with_first_settings(config, began["settings"])
        precision = "fp32" if falls_back and began["precision"] == "fp32" else precision
    else:
        config = config.with_settings(derived_settings(config, data))
        config, objective = assembly.assemble(config, data.task, data.train)
        if falls_back:
            precision = _without_overflow(objective, data, world)
    identify = partial(_identify, config, data, train_identity, precision, contents, resumed)
    identity, val_identity = distributed.on_main(world, lambda: (identify(), val_identity))
    require(
        identity.data_fingerprint == train_identity,
        "data.train holds other data on this machine than on the first. Copy it again.",
    )
    if isinstance(data.train, StreamedTars):
        data.train.stated = identity.stated_counts or {}

    if resumed:  # only now is it known to be the same run
        objective = assembly.restore(config, data.task, resumed)
    for scored in filter(None, (data.labelled, data.val)):
        fitting.check_second_dataset(objective.encoder().spec, data.train.preview(), scored.source)
    if config.train.resolutions:  # refused now, if the objective cannot take them
        assembly.phases_of(objective, config.train.resolutions)
    if config.backbone.weights:
        config = _with_given_architecture(config, objective)
        identity = replace(identity, settings=yaml_config.flatten(config.without_secrets()))
    return Run(config, world, precision, data, identity, objective, resumed, val_identity)


def _connect(config: RunConfig) -> tuple[PartialState, str]:
    """Start the ranks and choose the precision, refusing what this machine cannot do."""
    world = distributed.start(config.train.threads)
    precision = hardware.choose_precision(config.train.precision, world.device)
    require(
        not (config.train.fsdp and world.num_processes > 1 and precision == "fp16"),
        "FSDP needs bf16 or fp32: with fp16, the ranks' loss scales would drift apart.",
    )
    return world, precision


def _without_overflow(objective: Objective, data: Datasets, world: PartialState) -> str:
    """Return fp16, or fp32 if the pretrained weights or a frozen model overflow in that."""
    models = [objective.encoder(), *objective.frozen_backbones()]
    half = Extractor(world, "fp16", falls_back=True)
    precision = half.with_safe_precision(models, data.train.preview()).precision
    objective.train()
    return precision


def _identify(
    config: RunConfig,
    data: Datasets,
    train_identity: str,
    precision: str,
    contents: dict[str, str],
    resumed: Path | None,
) -> Identity:
    """Return the run's identity, or refuse it if the checkpoint `resumed` is another run's."""
    was = checkpoint.read_identity(resumed) if resumed else None
    source, stated = data.train, None
    if isinstance(source, StreamedTars):
        stated = source.stated = (
            (was.stated_counts or {}) if was else streamed.stated_counts(source.tars)
        )
    lanes = was.lanes if was else config.data.lanes
    nodes = hardware.node()[1]
    if config.train.loss_batch_size:  # nodes that share a stretch of the batch read the same lanes
        nodes = math.gcd(nodes, math.ceil(config.train.loss_batches() / LOSS_BATCHES_PER_STRETCH))
    now = Identity(
        settings=yaml_config.flatten(config.without_secrets()),
        precision=precision,
        lanes=choose_lanes(source, lanes, config.train.batch_size, nodes),
        data_fingerprint=train_identity,
        data_samples=len(source),
        stated_counts=stated,
        contents=contents,
        listing=data.listing,
        data_rules=1 if data.legacy else RULES,
    )
    if was is None:
        return replace(now, descent=_provenance(config))
    resuming.check_same_run(was, now, config, data)
    return replace(now, descent=was.descent, contents=(was.contents or {}) | contents)


def _provenance(config: RunConfig) -> list[str] | None:
    """Return the origin of the weights and of any teacher, whose licence may pass on."""
    of_teachers = [
        f"Its {key}: {stage}"
        for key in config.objective_class.frozen_models
        if (model := getattr(config.objective, key))
        for stage in provenance_of(model)
    ]
    if config.backbone.weights:
        return [*provenance_of(config.backbone.weights), *of_teachers]
    return [UNTRAINED, *of_teachers] if of_teachers else None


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
