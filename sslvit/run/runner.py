"""Carries out a run: resolves it, trains or resumes, scores and reports."""

import shutil
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from sslvit import tasks
from sslvit.data import contrast
from sslvit.data.loading.batches import Length, Split, TrainingBatches
from sslvit.data.loading.order import Order
from sslvit.data.loading.stream_order import WindowOrder
from sslvit.data.sources.streamed import StreamedTars
from sslvit.errors import InputError, RunError, Stopped, require
from sslvit.evaluation import predictions, weighted_knn
from sslvit.evaluation.labels import Labelled
from sslvit.objectives.base import Objective, RunContext, Supervised
from sslvit.run import assembly, budget, starting
from sslvit.run.budget import Limits, forecast
from sslvit.run.config import RunConfig
from sslvit.run.datasets import Datasets, final_split, keeps_leaks
from sslvit.run.monitoring.monitor import Monitor, save_mistakes
from sslvit.run.monitoring.tracking import Tracker, check_trackers
from sslvit.run.monitoring.verdict import verdict_of
from sslvit.run.report import gallery, page
from sslvit.run.setup import Run, resolve
from sslvit.runtime import clock, distributed, faults, storage, yaml_config
from sslvit.runtime.console import say, warn
from sslvit.runtime.run_folder import read_state
from sslvit.tasks.score import Score
from sslvit.training import checkpoint
from sslvit.training.plan import Plan
from sslvit.training.trainer import Span, Trainer


@clock.running()
def run(
    config: RunConfig,
    data: Datasets | None = None,
    until: int | None = None,
    limits: Limits | None = None,
) -> Path:
    """Train or resume the run in `config.output_dir`, and return that folder.

    As part of another job, it takes that job's `data`, and stops at step `until` or by `limits`.
    """
    check_trackers(config.train.trackers)
    with faults.explained(), ExitStack() as held:

        def claim_folder() -> Path | None:
            held.enter_context(config.folder.claim())
            return config.folder.latest_checkpoint(set_aside=True)

        resolved = resolve(config, claim_folder, data)
        _prepare_folder(resolved)
        try:
            resolved = _train(resolved, until, limits)
        except RunError as error:
            with suppress(InputError, RunError, OSError):  # such as the same full disk
                stopped = isinstance(error, Stopped)
                _report(resolved, failure="" if stopped else str(error), stopped=stopped)
            raise
        _score(resolved)
        _report(resolved)
    return config.folder.path


def _prepare_folder(run: Run) -> None:
    folder = run.folder
    require(
        folder.marker.exists(),
        f"This machine does not see {folder.path}. Put output_dir on a disk that all share.",
    )
    if isinstance(run.data.train, StreamedTars):
        run.data.train.ledger = folder.ledger
        if not run.resumed:  # an abandoned attempt may have counted other tars
            distributed.on_main(run.world, lambda: shutil.rmtree(folder.ledger, ignore_errors=True))
    _rescore(run)
    distributed.on_main(run.world, folder.update_links)


def _rescore(run: Run) -> None:
    """Score a classifier's checkpoints again if `data.val` has changed, so that they compare."""
    if not (run.data.val and run.val_identity):
        return
    find_stale = partial(checkpoint.scored_on_other_data, run.folder, run.val_identity)
    for saved in distributed.on_main(run.world, find_stale):
        objective = assembly.restore(run.config, run.data.task, saved).to(run.world.device)
        score = _validate(objective, run.data.val, run)
        say(f"On data.val as it is now, {saved.name} scores {score.metric.format(score.value, 2)}.")
        distributed.on_main(
            run.world, partial(checkpoint.replace_score, saved, score, run.val_identity)
        )


def _validate(objective: Objective, val: Labelled, run: Run) -> Score:
    assert isinstance(objective, Supervised)
    return predictions.score(objective.encoder(), objective.logits, val, run.extractor)


def _train(run: Run, until: int | None, limits: Limits | None) -> Run:
    """Take the remaining steps, and return the run with any time budget turned into steps."""
    config, objective, source, start = run.config, run.objective, run.data.train, run.start_step
    length, standalone = _length(run), until is None and limits is None
    limits = limits or Limits()
    if start == length.steps(start):
        say(f"The run in {run.folder.path} has already taken its {start:,} steps.")
        return run
    _print_model(run)
    if run.world.is_main_process:
        contrast.check_contrast(source.preview(), objective.image_decoder())
    _save_config(run)

    views, minutes = length.steps(0) * config.train.batch_size, config.train.minutes
    objective.before_training(
        RunContext(source, config.data.bands, run.extractor, bool(run.resumed), views, minutes)
    )
    if not run.resumed:
        first = _batches(run, Split(objective.initial_images))
        starting.initialise(run, first, in_a_job=limits.deadline is not None)
    trainer = _make_trainer(run, length, with_forecast=standalone and not config.train.minutes)
    if config.train.minutes and not run.resumed:
        endless = _batches(run, trainer.plan.split)
        run = budget.with_steps(run, budget.fit_to_minutes(run, trainer, endless, limits))
        length = _length(run)
        trainer.plan = replace(trainer.plan, steps=length.steps(0))
        _save_config(run)
    _print_plan(run, trainer.plan)
    batches = _batches(run, trainer.plan.split, length)
    logged_until = start if run.resumed else -1
    with Tracker(config.train.trackers, run.folder, logged_until, run.identity.settings) as tracker:
        monitor = Monitor(run, trainer.plan, tracker)
        keep, scored = config.train.keep_checkpoints, monitor.scored_identity
        checkpoints = checkpoint.Checkpoints(run.folder, run.identity, keep, scored, run.world)
        if config.train.report and monitor.sample:
            distributed.on_main(run.world, partial(gallery.save, run, monitor.sample))
        if not run.resumed and (score := monitor.score(0, length.steps(0))):
            checkpoints.save(0, objective, trainer.optimizer, score)  # step 0 may be the best
        # A stream's length is known only as it is read.
        stop = until if isinstance(source, StreamedTars) else until or length.steps(start)
        with batches.steps(start, stop, config.data.workers, run.world.device) as loaded:
            span = Span(start, length.steps, until, limits.deadline, limits.least_steps)
            trainer.fit(loaded, span, monitor, checkpoints)
    if standalone:
        verdict = verdict_of(monitor.health, run.folder.best_checkpoint())
        say(f"Done. The model is in {run.folder.path}.\n{verdict.headline} {verdict.detail}")
    return run


def _save_config(run: Run) -> None:
    if run.world.is_main_process:
        storage.write_text(run.folder.config, yaml_config.to_yaml(run.config.without_secrets()))


def _order(run: Run) -> Order | WindowOrder:
    source, seed, lanes = run.data.train, run.config.seed, run.identity.lanes
    if isinstance(source, StreamedTars):
        return WindowOrder(source, seed, lanes)
    return Order(source.shard_sizes, seed, lanes)


def _length(run: Run) -> Length:
    return Length(_order(run), run.config.train.batch_size, run.config.train.total_steps)


def _batches(run: Run, split: Split, length: Length | None = None) -> TrainingBatches:
    """Return the training batches. Without `length`, they never end or leave the first phase."""
    *earlier, (decoder, transform) = assembly.phases_of(run.objective, run.config.train.resolutions)
    order = length.order if length else _order(run)
    extra_input, task = run.objective.extra_input(), run.data.task
    targets = task.encode(run.data.train.targets()) if task and run.config.supervised else None
    return TrainingBatches(
        run.data.train,
        transform,
        order,
        split,
        decoder,
        length,
        extra_input,
        earlier,
        targets,
        reader=run.objective.sample_reader(),
    )


def _print_model(run: Run) -> None:
    config, source, backbone = run.config, run.data.train, run.objective.encoder()
    millions = sum(parameter.numel() for parameter in backbone.parameters()) / 1e6
    images = f"{len(source):,} images"
    if isinstance(source, StreamedTars):
        images = f"about {images} in {len(source.tars):,} tars, streamed"
    say(
        f"{config.objective.name} on a {backbone.family} of {millions:.1f}M parameters, "
        f"{images} from {source.name}"
    )
    if config.supervised and not config.backbone.weights:
        say("Starting from scratch and without layer decay, since backbone.weights is not set.")
    if config.train.batch_size > len(source) and not run.objective.dense:
        warn("A batch is larger than the dataset, so images repeat in it. Lower train.batch_size.")


def _make_trainer(run: Run, length: Length, with_forecast: bool) -> Trainer:
    config, start, world = run.config, run.start_step, run.world
    # Choices follow from the first estimate of the length, so that a resumed run makes the same.
    train, steps = config.train, length.steps(0)
    trainer = Trainer(run.objective, world, train, config.optim, steps, config.seed, run.precision)
    if run.resumed:
        checkpoint.restore_optimizer(run.resumed, trainer.optimizer)
    steps_left = length.steps(start) - start
    if with_forecast and (estimate := forecast(config, trainer.plan, steps_left, world.device)):
        say(estimate)
    trainer.compile()
    return trainer


def _print_plan(run: Run, plan: Plan) -> None:
    config, start = run.config, run.start_step
    say(plan.describe(run.world.device) + (f"\nResuming from step {start:,}." if start else ""))
    if sides := config.train.resolutions:
        say(f"Equal shares of the steps see views of {', '.join(map(str, sides))} pixels.")
    if config.train.precision == "auto" and plan.precision != "fp32":
        say(f"Mixed precision is on ({plan.precision}). For fp32, set train.precision=fp32.")


def _score(run: Run) -> None:
    split = final_split(run.config, run.data, replace(run.extractor, cached=True))
    if not (split and (val := split.val)):
        return
    last = distributed.on_main(run.world, run.folder.saved_checkpoints)[-1]
    objective = run.objective
    if run.config.train.fsdp:  # each rank holds only a slice of the one that trained
        objective = assembly.restore(run.config, run.data.task, last)
    backbone = objective.to(run.world.device).encoder()
    if run.config.supervised:
        title, path, state = "The last checkpoint", run.folder.val_score, read_state(last)
        stored = state["score"] if state["val_data"] == run.val_identity else None
        score = tasks.read_score(stored) if stored else _validate(objective, val, run)
        content = score.to_json()
    else:
        title, path = "The last checkpoint's k-NN", run.folder.knn_score
        knn = weighted_knn.score(backbone, split, run.extractor)
        score, content = knn.score, knn.to_json()
    if not keeps_leaks(run.config, run.data):
        content["leaks"] = split.leaks.to_json()
    distributed.on_main(run.world, partial(storage.write_json, path, content))
    say(f"{title} on {val.source.name}:\n{score.describe()}")
    if run.config.supervised and (best := run.folder.best_checkpoint()):
        score = tasks.read_score(best.score)
        save_mistakes(run, score, val, best.folder)
        say(f"The best, with {score} at {best.folder.name}, is {run.folder.best}.")


def _report(run: Run, failure: str = "", stopped: bool = False) -> None:
    if run.config.train.report and run.world.is_main_process and run.folder.config.exists():
        device = "cpu" if failure else run.world.device
        say(f"The report is {page.write(run.folder, run.config, device, failure, stopped)}.")
