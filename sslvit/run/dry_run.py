"""`--dry-run`: every stage of a run in small, before anyone waits in a queue for the real one."""

import secrets
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from sslvit.data.sources.subset import Subset
from sslvit.evaluation.features import Extractor
from sslvit.evaluation.labels import Labelled
from sslvit.interchange.export import export
from sslvit.interchange.load import load_backbone
from sslvit.run import assembly, runner
from sslvit.run.config import RunConfig
from sslvit.run.forecast import forecast
from sslvit.runtime import distributed, faults
from sslvit.runtime.console import say
from sslvit.runtime.run_folder import RunFolder
from sslvit.training import plan

_SCORED = 16  # images each of train and val


@faults.explained()
def dry_run(config: RunConfig) -> None:
    real = RunFolder(Path(config.output_dir).expanduser().resolve())
    real.check_ours()
    world, precision = runner.connect(config)
    data, extractor = assembly.open_all_data(config), Extractor(world, precision, workers=0)
    distributed.wait_for_data()
    runner.identify(
        config, data, extractor, real, distributed.on_main(world, real.latest_checkpoint)
    )
    steps = config.train.total_steps(len(data.train))

    objective = assembly.build_objective(config, data.train.classes)
    planned = plan.prepare(objective, config.train, steps, world)
    say(f"The real run would take {planned.describe(world.device)}.")
    if estimate := forecast(config, planned, steps, world.device):
        say(estimate.partition("\n")[0])
    say("Rehearsing it with one micro-batch per step.")
    size = planned.split.micro_batch_size
    del objective

    train = replace(
        config.train,
        steps=max(steps * planned.split.accumulation, 2),  # as much work, so `auto` compiles
        batch_size=size * world.num_processes,
        micro_batch_size=size,
        compile=config.train.compile if planned.compile else False,
        monitor_images=0 if config.train.monitor_images == 0 else _SCORED,
        report=False,
        trackers=[name for name in config.train.trackers if name == "tensorboard"],
    )
    one_lane = replace(config.data, lanes=1)  # so that few remote shards are fetched
    # A name of its own, for several dry runs at once.
    name = f".{real.path.name}.dry-run-{distributed.on_main(world, lambda: secrets.token_hex(4))}"
    scratch = (real.path if real.path.is_dir() else real.path.parent) / name
    small = replace(config, output_dir=str(scratch), data=one_lane, train=train)
    data = assembly.Data(data.train, _few(data.labelled), _few(data.val))
    try:
        for step in (1, 2):
            runner.run(small, data, until=step)
        if data.val is None:
            pool = data.train.at_hand()
            few = Subset(pool, np.arange(min(_SCORED, len(pool))))
            extractor.features(load_backbone(scratch), few)
        distributed.on_main(world, lambda: export(scratch, scratch / "export"))
    finally:
        if world.is_main_process:
            shutil.rmtree(scratch, ignore_errors=True)
    say("The dry run loaded, stepped, saved, resumed, scored and exported. It kept nothing.")


def _few(part: Labelled | None) -> Labelled | None:
    return part and part.part(np.arange(min(_SCORED, len(part.labels))))
