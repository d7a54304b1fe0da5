"""Adapting public weights to the user's images, and distilling them into a small model."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from sslvit.api.opening import ImageSize, preparing, protocol_of
from sslvit.backbones.spec import height_and_width
from sslvit.data.sources.opening import Data, open_data
from sslvit.data.sources.source import Source
from sslvit.errors import require
from sslvit.evaluation import probing
from sslvit.evaluation.features import SMALLER_JOB
from sslvit.evaluation.protocol import Protocol
from sslvit.interchange import fitting
from sslvit.jobs import job
from sslvit.jobs.adapt import Adapt
from sslvit.jobs.command import Command
from sslvit.jobs.distill import Distill
from sslvit.jobs.folder import JobFolder
from sslvit.jobs.measuring import Bench
from sslvit.jobs.start import Start
from sslvit.run.datasets import open_unlabelled
from sslvit.runtime import clock, faults
from sslvit.runtime.console import say

_LEAST_IMAGES = 8


class _Labels(NamedTuple):
    """The arguments that say how a job is scored."""

    labelled: Data | None
    val: Data | None
    metric: str | None
    keep_leaks: bool


def adapt(
    data: Data,
    labelled: Data | None = None,
    val: Data | None = None,
    *,
    start: str | Path = "facebook/dinov2-small",
    minutes: float = 20,
    image_size: ImageSize = None,
    out: str | Path = "runs/adapt",
    bands: Sequence[int] | None = None,
    metric: str | None = None,
    keep_leaks: bool = False,
    seed: int = 0,
) -> dict[str, Any]:
    """Runs or resumes `sslvit adapt`, and returns its `result.json`. `start` is its `--from`."""
    labels = _Labels(labelled, val, metric, keep_leaks)
    return _run(Adapt(), data, labels, start, minutes, image_size, out, bands, seed)


def distill(
    data: Data,
    labelled: Data | None = None,
    val: Data | None = None,
    *,
    start: str | Path = "facebook/dinov2-small",
    student: str | Path = "vit",
    minutes: float = 20,
    image_size: ImageSize = None,
    out: str | Path = "runs/distill",
    bands: Sequence[int] | None = None,
    metric: str | None = None,
    keep_leaks: bool = False,
    seed: int = 0,
) -> dict[str, Any]:
    """Likewise for `sslvit distill`, where `start` is the teacher."""
    command, labels = Distill(str(student)), _Labels(labelled, val, metric, keep_leaks)
    return _run(command, data, labels, start, minutes, image_size, out, bands, seed)


@clock.running()
@faults.explained(SMALLER_JOB)
@faults.explained_paths()
def _run(
    command: Command,
    data: Data,
    labels: _Labels,
    model: str | Path,
    minutes: float,
    image_size: ImageSize,
    out: str | Path,
    bands: Sequence[int] | None,
    seed: int,
) -> dict[str, Any]:
    require(0 < minutes < math.inf, f"--minutes must be above 0, not {minutes:g}.")
    require(str(out), "--out is empty. Name a folder.")
    folder = JobFolder(Path(out).expanduser())
    size = None if image_size is None else height_and_width(image_size)
    with preparing("auto", None) as extractor:
        settings = [f"output_dir={folder.run}", f"seed={seed}"]
        settings += [f"data.bands={list(bands)}"] if bands else []
        recipe = command.recipe(str(model), settings)
        sets = open_unlabelled(recipe, data)
        images = sets.train.at_hand()
        require(
            len(images) >= _LEAST_IMAGES,
            f"{images.name} has {len(images)} images, and sslvit {command.name} needs "
            f"{_LEAST_IMAGES} or more. Give all that you have as DATA, with or without labels.",
        )
        protocol = _protocol(command, images, labels, seed)
        chosen = tuple(bands) if bands else None
        start = Start(model, images, chosen, command.trains_the_start, sets.rules)
        for part in filter(None, (protocol.train, protocol.val) if protocol else ()):
            fitting.check_second_dataset(start.own.spec, images, part.source)
    recipe = replace(recipe, data=replace(recipe.data, train=sets.train.name))
    bench = Bench(recipe, start, sets.train, protocol, extractor.suited_to([start.own], images))
    work = job.Job(command, bench, sets, folder, minutes, size, labels.metric, labels.keep_leaks)
    return job.run(work)


def _protocol(command: Command, data: Source, labels: _Labels, seed: int) -> Protocol | None:
    """Subfolders may be dates or cameras, so DATA's own count as classes only beside `val`."""
    labelled, val, metric, _ = labels
    if labelled is None and val is None:
        kept = ", and the start will stay the model" if command.trains_the_start else ""
        own = " If the classes of DATA are real ones, give it as --labelled too."
        say(f"Without --labelled, nothing will be scored{kept}.{own * (len(data.classes) > 1)}")
        return None
    require(labelled is not None or data.classes, "--val needs labels to learn from: --labelled.")
    known = data if labelled is None else open_data(labelled, "--labelled")
    protocol = protocol_of(known, val, seed, metric)
    probing.check(protocol, "linear")
    return protocol
