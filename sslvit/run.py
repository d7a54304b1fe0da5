"""A whole run: train or resume, score, report."""

import os
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from sslvit import config as configs
from sslvit import distributed, faults, hardware, storage
from sslvit.assembly import Data, open_all_data, restored
from sslvit.console import say, warn
from sslvit.data import contrast
from sslvit.data.lanes import choose_lanes
from sslvit.data.order import Order
from sslvit.data.source import Source
from sslvit.data.stream import TrainingBatches
from sslvit.errors import InputError, RunError, Stopped, require
from sslvit.evaluation import classifier, knn, metrics
from sslvit.evaluation.features import Extractor, decoder_for
from sslvit.objectives.base import Objective
from sslvit.objectives.parts.supervised import Supervised
from sslvit.reporting import gallery, page
from sslvit.run_config import RunConfig, check_same_run
from sslvit.run_folder import RunFolder
from sslvit.training import checkpoint
from sslvit.training.tally import Tally
from sslvit.training.tracking import Tracker, check_trackers
from sslvit.training.trainer import Trainer
from sslvit.watch import Watch

_COMPANY = 8


def run(config: RunConfig, data: Data | None = None, until: int | None = None) -> Path:
    """Trains, or resumes, the run in `config.output_dir`, at most `until` that step."""
    folder = RunFolder(Path(config.output_dir).expanduser())
    check_trackers(config.train.trackers)
    # Before the processes connect: indexing may take longer than they would wait for each other.
    data = data or open_all_data(config)
    accelerator = distributed.start(
        config.train.threads, log_with=config.train.trackers or None, project_dir=folder.tensorboard
    )
    precision = hardware.choose_precision(config.train.precision, accelerator.device)
    extractor = Extractor(accelerator, precision, config.data.workers)

    with faults.explained(), ExitStack() as held:
        distributed.on_main(accelerator, lambda: held.enter_context(folder.claim()))
        latest = distributed.on_main(accelerator, lambda: folder.latest_checkpoint(set_aside=True))
        identity = distributed.on_main(
            accelerator, lambda: identify(config, data, precision, folder, latest)
        )
        _check_agreement(identity, data, folder)
        val_data = data.val.source.fingerprint() if data.val else None
        checkpoints = checkpoint.Checkpoints(
            folder, identity, config.train.keep_checkpoints, val_data
        )
        reporting = config.train.report and accelerator.is_main_process
        try:
            _train(config, data, extractor, checkpoints, latest, until)
        except RunError as error:
            if reporting and not isinstance(error, Stopped) and folder.config.exists():
                with suppress(InputError, RunError, OSError):  # such as the same full disk
                    say(f"The report is {page.write(folder, config, failure=str(error))}.")
            raise
        _score(config, data, extractor, checkpoints)
        if reporting:
            say(f"The report is {page.write(folder, config, accelerator.device)}.")
    return folder.path


def identify(
    config: RunConfig, data: Data, precision: str, folder: RunFolder, latest: Path | None
) -> checkpoint.Identity:
    """What the run is. Refused if `latest` belongs to another."""
    was = latest and checkpoint.read_identity(latest)
    nodes = max(1, int(os.environ.get("WORLD_SIZE", "1")) // hardware.processes_here())
    asked = was.lanes if was else config.data.lanes
    now = checkpoint.Identity(
        configs.flatten(config.without_secrets()),
        precision,
        choose_lanes(data.train, asked, config.train.batch_size, nodes),
        data.train.fingerprint(),
        len(data.train),
    )
    if was:
        check_same_run(was, now, folder)
    return now


def _check_agreement(identity: checkpoint.Identity, data: Data, folder: RunFolder) -> None:
    require(
        identity.data_fingerprint == data.train.fingerprint(),
        "data.train holds other data on this machine than on the first. Copy it again.",
    )
    require(
        folder.marker.exists(),
        f"This machine does not see {folder.path}. Put output_dir on a disk that all share.",
    )


def _train(
    config: RunConfig,
    data: Data,
    extractor: Extractor,
    checkpoints: checkpoint.Checkpoints,
    latest: Path | None,
    until: int | None,
) -> None:
    accelerator, folder, source = extractor.accelerator, checkpoints.run, data.train
    total, device = config.train.total_steps(len(source)), accelerator.device
    objective, start = restored(config, source, latest)
    if start == total:
        say(f"The run in {folder.path} has already taken its {total:,} steps.")
        return
    steps, decoder = range(start, until or total), decoder_for(objective.encoder(), source)
    _introduce(config, objective, source)
    if accelerator.is_main_process:
        contrast.glance_at(source, decoder)
        storage.write_text(folder.config, configs.to_yaml(config.without_secrets()))

    optim = config.optim
    if isinstance(objective, Supervised) and not config.backbone.weights:
        optim = replace(optim, layer_decay=1.0)  # it protects pretrained layers, and these are not
    trainer = Trainer(objective, accelerator, config.train, optim, total, config.seed)
    if latest:
        checkpoint.restore_optimizer(latest, trainer.optimizer)
    say(trainer.plan.describe(device) + (f"\nResuming from step {start:,}." if start else ""))
    if objective.couples_images and trainer.plan.split.micro_batch_size < _COMPANY:
        warn(
            f"This objective compares the images of a micro-batch, which has under {_COMPANY}. "
            "Raise train.micro_batch_size, with train.gradient_checkpointing if need be."
        )

    order = Order(source.shard_sizes, config.seed, checkpoints.identity.lanes)
    batches = TrainingBatches(source, objective.transform(), order, trainer.plan.split, decoder)
    tally = Tally(config.train.batch_size, total, config.data.max_unreadable)
    settings = checkpoints.identity.settings
    with Tracker(accelerator, folder, start if latest else -1, settings) as tracker:
        watch = Watch(config, data, trainer, extractor, tracker)
        checkpoints = replace(checkpoints, val_data=watch.scored_data())
        if latest:
            watch.check_same_sample(checkpoint.scored_data(latest))
        if config.train.report and watch.sample:
            shown = watch.sample.source, decoder, objective.encoder().image_size, bool(latest)
            distributed.on_main(accelerator, lambda: gallery.save(folder.gallery, *shown))
        if not latest and (score := watch.score(0)):  # the starting weights compete too
            checkpoints.save(0, objective, trainer.optimizer, accelerator, score)
        with batches.steps(steps.start, steps.stop, config.data.workers, device) as loaded:
            trainer.fit(loaded, steps, tally, tracker, checkpoints, watch)
    if until is None:
        verdict = watch.health.verdict()
        say(f"Done. The model is in {folder.path}.\n{verdict.headline} {verdict.detail}")


def _introduce(config: RunConfig, objective: Objective, source: Source) -> None:
    backbone = objective.encoder()
    millions = sum(parameter.numel() for parameter in backbone.parameters()) / 1e6
    say(
        f"{config.objective.name} on a {backbone.family} of {millions:.1f}M parameters, "
        f"{len(source):,} images from {source.name}"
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
    if data.labelled is None or data.val is None:
        return
    folder, last = (
        checkpoints.run,
        distributed.on_main(extractor.accelerator, checkpoints.run.saved_checkpoints)[-1],
    )
    objective, _ = restored(config, data.train, last)  # whole, even if it was trained in slices
    backbone = objective.to(extractor.accelerator.device).encoder()
    if isinstance(objective, Supervised):
        title, path = "The last checkpoint", folder.val_score
        result = checkpoints.score_of(last) or classifier.score(
            backbone, objective.logits, data.val, extractor
        )
    else:
        title, path = "The last checkpoint's k-NN", folder.knn_score
        result = knn.score(backbone, data.labelled, data.val, extractor)
    distributed.on_main(extractor.accelerator, lambda: storage.write_json(path, result))
    say(f"{title} on {data.val.source.name}:\n{metrics.summary(result)}")
    if best := checkpoints.best():
        say(f"The best, with top-1 {best[0]:.2f}% at {best[1].name}, is {folder.best}.")
