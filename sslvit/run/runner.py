"""A whole run: train or resume, score, report."""

import shutil
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from accelerate import PartialState

from sslvit.data import contrast
from sslvit.data.loading.batches import Length, TrainingBatches
from sslvit.data.loading.lanes import choose_lanes
from sslvit.data.loading.order import Order
from sslvit.data.loading.stream_order import WindowOrder
from sslvit.data.sources import counts
from sslvit.data.sources.source import Source
from sslvit.data.sources.streamed import StreamedTars
from sslvit.errors import InputError, RunError, Stopped, require
from sslvit.evaluation import classifier, metrics, weighted_knn
from sslvit.evaluation.features import Extractor, decoder_for
from sslvit.interchange.descent import descent_of
from sslvit.interchange.locate import locate
from sslvit.objectives.base import Objective
from sslvit.objectives.parts.supervised import Supervised
from sslvit.run.assembly import Data, is_supervised, open_all_data, restored, scored_sets
from sslvit.run.config import RunConfig, check_same_run
from sslvit.run.forecast import forecast
from sslvit.run.monitoring.meters import Tally
from sslvit.run.monitoring.monitor import Watch
from sslvit.run.monitoring.tracking import Tracker, check_trackers
from sslvit.run.report import gallery, page
from sslvit.runtime import distributed, faults, hardware, storage
from sslvit.runtime import yaml_config as configs
from sslvit.runtime.console import say, warn
from sslvit.runtime.run_folder import RunFolder
from sslvit.training import checkpoint
from sslvit.training.trainer import Course, Trainer

_COMPANY = 8


def run(config: RunConfig, data: Data | None = None, until: int | None = None) -> Path:
    """Trains, or resumes, the run in `config.output_dir`, at most `until` that step."""
    folder = RunFolder(Path(config.output_dir).expanduser())
    check_trackers(config.train.trackers)
    with faults.explained(), ExitStack() as held:
        world, precision = connect(config)
        data = data or open_all_data(config)
        distributed.wait_for_data()
        extractor = Extractor(world, precision, config.data.workers)
        distributed.on_main(world, lambda: held.enter_context(folder.claim()))
        latest = distributed.on_main(world, lambda: folder.latest_checkpoint(set_aside=True))
        identity = identify(config, data, extractor, folder, latest)
        if isinstance(data.train, StreamedTars):
            data.train.ledger = folder.ledger
            if not latest:  # a start that was given up may have counted other tars
                distributed.on_main(world, lambda: shutil.rmtree(folder.ledger, ignore_errors=True))
        _check_agreement(identity, data, folder)
        val_data = data.val.source.fingerprint() if data.val else None
        checkpoints = checkpoint.Checkpoints(
            folder, identity, config.train.keep_checkpoints, val_data
        )
        reporting = config.train.report and world.is_main_process
        _rescore(config, data, extractor, checkpoints)
        try:
            _train(config, data, extractor, checkpoints, latest, until)
        except RunError as error:
            if reporting and not isinstance(error, Stopped) and folder.config.exists():
                with suppress(InputError, RunError, OSError):  # such as the same full disk
                    say(f"The report is {page.write(folder, config, failure=str(error))}.")
            raise
        _score(config, data, extractor, checkpoints)
        if reporting:
            say(f"The report is {page.write(folder, config, world.device)}.")
    return folder.path


def connect(config: RunConfig) -> tuple[PartialState, str]:
    """The ranks and their precision. Settings that the machine cannot follow are refused here."""
    world = distributed.start(config.train.threads)
    precision = hardware.choose_precision(config.train.precision, world.device)
    require(
        not (config.train.fsdp and world.num_processes > 1 and precision == "fp16"),
        "FSDP needs bf16 or fp32: with fp16, the ranks' loss scales would drift apart.",
    )
    return world, precision


def identify(
    config: RunConfig, data: Data, extractor: Extractor, folder: RunFolder, latest: Path | None
) -> checkpoint.Identity:
    """What the run is. Refused if `latest` belongs to another. Every rank must call it."""
    source = data.train

    def decide() -> checkpoint.Identity:
        was, stated = latest and checkpoint.read_identity(latest), None
        if isinstance(source, StreamedTars):
            stated = source.stated = (
                (was.stated_counts or {}) if was else counts.stated(source.tars)
            )
        weights = config.backbone.weights
        descent = was.descent if was else None
        if weights and not was:
            locate(weights, quiet=True)  # a hub name is known for one once it has been fetched
            descent = descent_of(weights)
        asked = was.lanes if was else config.data.lanes
        now = checkpoint.Identity(
            configs.flatten(config.without_secrets()),
            extractor.precision,
            choose_lanes(source, asked, config.train.batch_size, nodes=hardware.node()[1]),
            source.fingerprint(),
            len(source),
            stated,
            descent,
        )
        if was:
            check_same_run(was, now, folder)
        return now

    identity = distributed.on_main(extractor.world, decide)
    if isinstance(source, StreamedTars):
        source.stated = identity.stated_counts or {}
    return identity


def _check_agreement(identity: checkpoint.Identity, data: Data, folder: RunFolder) -> None:
    require(
        identity.data_fingerprint == data.train.fingerprint(),
        "data.train holds other data on this machine than on the first. Copy it again.",
    )
    require(
        folder.marker.exists(),
        f"This machine does not see {folder.path}. Put output_dir on a disk that all share.",
    )


def _rescore(
    config: RunConfig, data: Data, extractor: Extractor, checkpoints: checkpoint.Checkpoints
) -> None:
    """After `data.val` has changed, a classifier's checkpoints compete on the new images."""
    world = extractor.world
    stale = distributed.on_main(world, checkpoints.scored_on_other_data)
    if data.val and is_supervised(config):
        for folder in stale:
            objective: Any = restored(config, data.train, folder)[0].to(world.device)
            score = classifier.score(objective.encoder(), objective.logits, data.val, extractor)
            say(f"data.val has changed. On it, {folder.name} has a top-1 of {score['top1']:.2f}%.")
            distributed.on_main(world, partial(checkpoints.replace_score, folder, score))
    distributed.on_main(world, checkpoints.run.update_links)


def _train(
    config: RunConfig,
    data: Data,
    extractor: Extractor,
    checkpoints: checkpoint.Checkpoints,
    latest: Path | None,
    until: int | None,
) -> None:
    world, folder, source = extractor.world, checkpoints.run, data.train
    objective, start = restored(config, source, latest)
    order = _order(source, config.seed, checkpoints.identity.lanes)
    length = Length(order, config.train.batch_size, config.train.total_steps)
    if start == (total := length.steps(start)):
        say(f"The run in {folder.path} has already taken its {total:,} steps.")
        return
    decoder = decoder_for(objective.encoder(), source, objective.resolution())
    _introduce(config, objective, source)
    if world.is_main_process:
        contrast.glance_at(source.at_hand(), decoder)
        storage.write_text(folder.config, configs.to_yaml(config.without_secrets()))

    optim = config.optim
    if isinstance(objective, Supervised) and not config.backbone.weights:
        optim = replace(optim, layer_decay=1.0)  # it protects pretrained layers, and these are not
    # Choices follow from the first estimate of the length, so that a resumed run makes the same.
    planned = length.steps(0)
    trainer = Trainer(objective, world, config.train, optim, planned, config.seed)
    if latest:
        checkpoint.restore_optimizer(latest, trainer.optimizer)
    if until is None and (estimate := forecast(config, trainer.plan, total - start, world.device)):
        say(estimate)
    trainer.compile()
    _describe(config, trainer, start)

    split = trainer.plan.split
    batches = TrainingBatches(source, objective.transform(), order, split, decoder, length)
    tally = Tally(config.train.batch_size, planned, config.data.max_unreadable)
    settings = checkpoints.identity.settings
    with Tracker(config.train.trackers, folder, start if latest else -1, settings) as tracker:
        watch = Watch(config, data, trainer, extractor, tracker)
        checkpoints = replace(checkpoints, val_data=watch.scored_data())
        if latest:
            watch.check_same_sample(checkpoint.scored_data(latest))
        if config.train.report and watch.sample:
            shown = watch.sample.source, decoder, objective.encoder().image_size, bool(latest)
            distributed.on_main(world, lambda: gallery.save(folder.gallery, *shown))
        if not latest and (score := watch.score(0, total)):  # the starting weights compete too
            checkpoints.save(0, objective, trainer.optimizer, world, score)
        stop = until if isinstance(source, StreamedTars) else until or total
        with batches.steps(start, stop, config.data.workers, world.device) as loaded:
            course = Course(start, length.steps, until)
            trainer.fit(loaded, course, tally, tracker, checkpoints, watch)
    if until is None:
        verdict = watch.health.verdict(folder.best_checkpoint())
        say(f"Done. The model is in {folder.path}.\n{verdict.headline} {verdict.detail}")


def _order(source: Source, seed: int, lanes: int) -> Order | WindowOrder:
    if isinstance(source, StreamedTars):
        return WindowOrder(source, seed, lanes)
    return Order(source.shard_sizes, seed, lanes)


def _describe(config: RunConfig, trainer: Trainer, start: int) -> None:
    plan = trainer.plan
    say(plan.describe(trainer.world.device) + (f"\nResuming from step {start:,}." if start else ""))
    if config.train.precision == "auto" and plan.precision != "fp32":
        say(f"Mixed precision is on ({plan.precision}). For fp32, set train.precision=fp32.")
    if trainer.objective.couples_images and plan.split.micro_batch_size < _COMPANY:
        warn(
            f"This objective compares the images of a micro-batch, which has under {_COMPANY}. "
            "Raise train.micro_batch_size, with train.gradient_checkpointing if need be."
        )


def _introduce(config: RunConfig, objective: Objective, source: Source) -> None:
    backbone = objective.encoder()
    millions = sum(parameter.numel() for parameter in backbone.parameters()) / 1e6
    images = f"{len(source):,} images"
    if isinstance(source, StreamedTars):
        images = f"about {images} in {len(source.tars):,} tars, streamed"
    say(
        f"{config.objective.name} on a {backbone.family} of {millions:.1f}M parameters, "
        f"{images} from {source.name}"
    )
    if weights := config.backbone.weights:
        say(f"Starting from {weights}, whose architecture replaces the recipe's.")
    elif isinstance(objective, Supervised):
        say("Starting from scratch and without layer decay, since backbone.weights is not set.")
    if config.train.batch_size > len(source):
        warn("A batch is larger than the data, so images repeat in it. Lower train.batch_size.")


def _score(
    config: RunConfig, data: Data, extractor: Extractor, checkpoints: checkpoint.Checkpoints
) -> None:
    sets = scored_sets(config, data)
    distributed.wait_for_data()
    if sets is None:
        return
    labelled, val = sets
    folder, last = (
        checkpoints.run,
        distributed.on_main(extractor.world, checkpoints.run.saved_checkpoints)[-1],
    )
    objective, _ = restored(config, data.train, last)  # whole, even if it was trained in slices
    backbone = objective.to(extractor.world.device).encoder()
    if isinstance(objective, Supervised):
        title, path = "The last checkpoint", folder.val_score
        result = checkpoints.score_of(last) or classifier.score(
            backbone, objective.logits, val, extractor
        )
    else:
        title, path = "The last checkpoint's k-NN", folder.knn_score
        result = weighted_knn.score(backbone, labelled, val, extractor)
    distributed.on_main(extractor.world, lambda: storage.write_json(path, result))
    say(f"{title} on {val.source.name}:\n{metrics.summary(result)}")
    if best := folder.best_checkpoint():
        top1 = best.score["top1"]
        say(f"The best, with top-1 {top1:.2f}% at {best.folder.name}, is {folder.best}.")
