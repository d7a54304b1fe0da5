"""Adapting public weights to the user's images, and distilling them into a small model."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sslvit.adapting import job, students
from sslvit.adapting.folder import Folder
from sslvit.adapting.plans.adapt import Adapting
from sslvit.adapting.plans.distill import Distilling
from sslvit.adapting.start import Start
from sslvit.api.opening import ImageSize, preparing, protocol_of
from sslvit.backbones.spec import height_and_width
from sslvit.data.sources.opening import Data, open_data
from sslvit.data.sources.source import Source
from sslvit.errors import require
from sslvit.evaluation import probing
from sslvit.evaluation.features import SMALLER_JOB
from sslvit.evaluation.protocol import Protocol
from sslvit.run.config import RunConfig, load_config
from sslvit.run.datasets import open_unlabelled
from sslvit.runtime import clock, faults, yaml_config
from sslvit.runtime.console import say

_LEAST_IMAGES = 8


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
    seed: int = 0,
) -> dict[str, Any]:
    """Runs or resumes `sslvit adapt`, and returns its `result.json`. `start` is its `--from`."""
    return _run(data, labelled, val, start, None, minutes, image_size, out, bands, seed)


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
    seed: int = 0,
) -> dict[str, Any]:
    """Likewise for `sslvit distill`, where `start` is the teacher."""
    return _run(data, labelled, val, start, str(student), minutes, image_size, out, bands, seed)


@clock.running()
@faults.explained(SMALLER_JOB)
@faults.explained_paths()
def _run(
    data: Data,
    labelled: Data | None,
    val: Data | None,
    start: str | Path,
    student: str | None,
    minutes: float,
    image_size: ImageSize,
    out: str | Path,
    bands: Sequence[int] | None,
    seed: int,
) -> dict[str, Any]:
    require(0 < minutes < math.inf, f"--minutes must be above 0, not {minutes:g}.")
    require(str(out), "--out is empty. Name a folder.")
    folder, kind = Folder(Path(out).expanduser()), Adapting if student is None else Distilling
    size = None if image_size is None else height_and_width(image_size)
    chosen = tuple(bands) if bands else None
    with preparing("auto", None) as extractor:
        settings = [f"output_dir={folder.run}", f"seed={seed}"]
        settings += [f"data.bands={list(bands)}"] if bands else []
        recipe = _recipe(start, student, settings)
        sets = open_unlabelled(recipe, data)
        images = sets.train.at_hand()
        require(
            len(images) >= _LEAST_IMAGES,
            f"{images.name} has {len(images)} images, and sslvit {kind.command} needs "
            f"{_LEAST_IMAGES} or more. Give all that you have as DATA, with or without labels.",
        )
        protocol = _protocol(images, labelled, val, seed)
        masks = bool(protocol and protocol.train.task.dense)
        weights = Start(start, images, chosen, whole=masks, teaches=kind is Distilling)
    recipe = replace(recipe, data=replace(recipe.data, train=sets.train.name))
    return job.run(
        job.Job(kind, recipe, sets, weights, protocol, minutes, size, folder, extractor, student)
    )


def _recipe(start: str | Path, student: str | None, settings: list[str]) -> RunConfig:
    if student is None:
        return load_config(yaml_config.recipes()["adapt"], [*settings, f"backbone.weights={start}"])
    return students.recipe_for(student, [*settings, f"objective.teacher={start}"])


def _protocol(data: Source, labelled: Data | None, val: Data | None, seed: int) -> Protocol | None:
    """Subfolders may be dates or cameras, so DATA's own count as classes only beside `val`."""
    if labelled is None and val is None:
        own = " If the classes of DATA are real ones, give it as --labelled too."
        say(f"Without --labelled, nothing will be scored.{own if len(data.classes) > 1 else ''}")
        return None
    require(labelled is not None or data.classes, "--val needs labels to learn from: --labelled.")
    known = data if labelled is None else open_data(labelled, "--labelled")
    protocol = protocol_of(known, val, seed)
    probing.check(protocol, "linear")
    return protocol
