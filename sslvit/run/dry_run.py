"""`--dry-run`: tries every stage of a run briefly, before anyone queues for the real one."""

import secrets
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from sslvit.data.sources.source import Subset
from sslvit.evaluation.labels import Labelled
from sslvit.features import embedding
from sslvit.features.extraction import Extractor
from sslvit.interchange.export import export
from sslvit.interchange.load import load_backbone
from sslvit.run import runner
from sslvit.run.budget import forecast
from sslvit.run.config import RunConfig
from sslvit.run.datasets import Datasets
from sslvit.run.setup import Run, resolve
from sslvit.runtime import distributed, faults
from sslvit.runtime.console import say
from sslvit.training import plan

_SCORED_IMAGES = 16  # each of train and val


@faults.explained()
def dry_run(config: RunConfig) -> None:
    real = resolve(config, config.folder.latest_checkpoint)
    small, world = _short_config(real), real.world
    # So few val images may all leak, and their score is of no interest.
    small = small.with_settings({"data.keep_leaks": True})
    data = Datasets(real.data.train, _few_images(real.data.labelled), _few_images(real.data.val))
    extractor = Extractor(world, real.precision, workers=0)
    del real  # and with it the objective, which takes memory on the device

    scratch = small.folder.path
    say("The dry run takes two short steps.")
    try:
        for step in (1, 2):
            runner.run(small, data, until=step)
        if data.val is None:
            pool = data.train.preview()
            few = Subset(pool, np.arange(min(_SCORED_IMAGES, len(pool))))
            embedding.features(load_backbone(scratch), few, extractor)
        distributed.on_main(world, lambda: export(scratch, scratch / "export", "timm"))
    finally:
        if world.is_main_process:
            shutil.rmtree(scratch, ignore_errors=True)
    say("The dry run loaded, stepped, saved, resumed, scored and exported. It kept nothing.")


def _short_config(real: Run) -> RunConfig:
    """Print what the real run would do, and return a short config with the same micro-batch."""
    config, world = real.config, real.world
    steps = config.train.total_steps(len(real.data.train))
    planned = plan.prepare(real.objective, config.train, steps, world, real.precision)
    description = planned.describe(world.device)
    if config.train.minutes and not real.resumed:
        description = f"{config.train.minutes:g} minutes of {description.partition(' ')[2]}"
    say(f"The real run would take {description}.")
    if not config.train.minutes and (estimate := forecast(config, planned, steps, world.device)):
        say(estimate.partition("\n")[0])

    size = planned.split.micro_batch_size
    spread = real.objective.gathers and real.objective.loss_batch.spread
    train = replace(
        config.train,
        steps=max(steps * planned.split.accumulation, 2),  # as much work, so `auto` compiles
        minutes=None,
        resolutions=None,  # the largest views are those that may not fit
        batch_size=size * planned.at_once * world.num_processes,
        loss_batch_size=size * (world.num_processes if spread else 1),
        micro_batch_size=size if planned.at_once == 1 else None,
        gradient_checkpointing=planned.gradient_checkpointing,
        compile=config.train.compile if planned.compile else False,
        monitor_images=0 if config.train.monitor_images == 0 else _SCORED_IMAGES,
        report=False,
        trackers=[name for name in config.train.trackers if name == "tensorboard"],
    )
    one_lane = replace(config.data, lanes=1)  # so that few remote shards are fetched
    config = replace(config, objective=config.objective.for_dry_run())
    return replace(config, output_dir=str(_scratch_folder(real)), data=one_lane, train=train)


def _scratch_folder(real: Run) -> Path:
    """Return a folder on the real run's disk, named uniquely so that dry runs can overlap."""
    path = real.folder.path.resolve()
    name = f".{path.name}.dry-run-{distributed.on_main(real.world, lambda: secrets.token_hex(4))}"
    return (path if path.is_dir() else path.parent) / name


def _few_images(part: Labelled | None) -> Labelled | None:
    return part and part.subset(part.random_samples(_SCORED_IMAGES))
