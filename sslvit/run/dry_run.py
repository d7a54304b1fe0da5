"""`--dry-run`: every stage of a run in small, before anyone waits in a queue for the real one."""

import secrets
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from sslvit.data.sources.subset import Subset
from sslvit.evaluation import embedding
from sslvit.evaluation.features import Extractor
from sslvit.evaluation.labels import Labelled
from sslvit.interchange.export import export
from sslvit.interchange.load import load_backbone
from sslvit.objectives.distill import DistillConfig
from sslvit.run import runner
from sslvit.run.config import RunConfig
from sslvit.run.datasets import Datasets
from sslvit.run.forecast import forecast
from sslvit.run.setup import Run, resolve
from sslvit.runtime import distributed, faults
from sslvit.runtime.console import say
from sslvit.training import plan

_SCORED = 16  # images each of train and val


@faults.explained()
def dry_run(config: RunConfig) -> None:
    real = resolve(config, config.folder.latest_checkpoint)
    small, world = _shrunk(real), real.world
    # So few val images may all leak, and their score is of no interest.
    small = small.with_settings({"data.keep_leaks": True})
    data = Datasets(real.data.train, _few(real.data.labelled), _few(real.data.val))
    extractor = Extractor(world, real.precision, workers=0)
    del real  # and with it the objective, which takes memory on the device

    scratch = small.folder.path
    say("The dry run takes two steps, of one micro-batch each.")
    try:
        for step in (1, 2):
            runner.run(small, data, until=step)
        if data.val is None:
            pool = data.train.at_hand()
            few = Subset(pool, np.arange(min(_SCORED, len(pool))))
            embedding.features(load_backbone(scratch), few, extractor)
        distributed.on_main(world, lambda: export(scratch, scratch / "export"))
    finally:
        if world.is_main_process:
            shutil.rmtree(scratch, ignore_errors=True)
    say("The dry run loaded, stepped, saved, resumed, scored and exported. It kept nothing.")


def _shrunk(real: Run) -> RunConfig:
    """Says what the real run would do, and gives one with the same micro-batch."""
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
        batch_size=size * world.num_processes,
        loss_batch_size=size * (world.num_processes if spread else 1),
        micro_batch_size=size,
        gradient_checkpointing=planned.gradient_checkpointing,
        compile=config.train.compile if planned.compile else False,
        monitor_images=0 if config.train.monitor_images == 0 else _SCORED,
        report=False,
        trackers=[name for name in config.train.trackers if name == "tensorboard"],
    )
    one_lane = replace(config.data, lanes=1)  # so that few remote shards are fetched
    if isinstance(config.objective, DistillConfig):  # filling a cache is no quick trial
        config = replace(config, objective=replace(config.objective, targets="live"))
    return replace(config, output_dir=str(_scratch_folder(real)), data=one_lane, train=train)


def _scratch_folder(real: Run) -> Path:
    """On the real run's disk, under a name of its own, for several dry runs at once."""
    path = real.folder.path.resolve()
    name = f".{path.name}.dry-run-{distributed.on_main(real.world, lambda: secrets.token_hex(4))}"
    return (path if path.is_dir() else path.parent) / name


def _few(part: Labelled | None) -> Labelled | None:
    return part and part.part(part.some(_SCORED))
