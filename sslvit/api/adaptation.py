"""Adapting public weights to the user's images."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sslvit.adapting import job
from sslvit.adapting.folder import Folder
from sslvit.adapting.start import Start
from sslvit.api.opening import ImageSize, preparing
from sslvit.backbones.spec import height_and_width
from sslvit.data.sources.opening import Data, open_data
from sslvit.data.sources.source import Source
from sslvit.errors import require
from sslvit.evaluation import labels, probing
from sslvit.evaluation.features import SMALLER_JOB
from sslvit.evaluation.protocol import Protocol
from sslvit.run.config import RunConfig, load_config
from sslvit.run.datasets import open_unlabelled
from sslvit.runtime import clock, faults, yaml_config
from sslvit.runtime.console import say

_LEAST_IMAGES = 8


@clock.running()
@faults.explained(SMALLER_JOB)
@faults.explained_paths()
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
    require(0 < minutes < math.inf, f"--minutes must be above 0, not {minutes:g}.")
    require(str(out), "--out is empty. Name a folder.")
    folder = Folder(Path(out).expanduser())
    size = None if image_size is None else height_and_width(image_size)
    chosen = tuple(bands) if bands else None
    with preparing("auto", None) as extractor:
        recipe = _recipe(folder, start, chosen, seed)
        sets = open_unlabelled(recipe, data)
        images = sets.train.at_hand()
        require(
            len(images) >= _LEAST_IMAGES,
            f"{images.name} has {len(images)} images, and adapting needs {_LEAST_IMAGES} or more. "
            "Give all that you have as DATA, with or without labels.",
        )
        protocol = _protocol(images, labelled, val, seed)
        weights = Start(start, images, chosen, whole=bool(protocol and protocol.train.task.dense))
    recipe = replace(recipe, data=replace(recipe.data, train=sets.train.name))
    return job.run(job.Job(recipe, sets, weights, protocol, minutes, size, folder, extractor))


def _recipe(
    folder: Folder, start: str | Path, bands: tuple[int, ...] | None, seed: int
) -> RunConfig:
    settings = [f"output_dir={folder.run}", f"backbone.weights={start}", f"seed={seed}"]
    settings += [f"data.bands={list(bands)}"] if bands else []
    return load_config(yaml_config.recipes()["adapt"], settings)


def _protocol(data: Source, labelled: Data | None, val: Data | None, seed: int) -> Protocol | None:
    """Subfolders may be dates or cameras, so DATA's own count as classes only beside `val`."""
    if labelled is None and val is None:
        own = " If the classes of DATA are real ones, give it as --labelled too."
        say(f"Without --labelled, nothing will be scored.{own if len(data.classes) > 1 else ''}")
        return None
    require(labelled is not None or data.classes, "--val needs labels to learn from: --labelled.")
    known = data if labelled is None else open_data(labelled, "--labelled")
    if val is None:
        protocol = Protocol(labels.labelled(known, seed=seed), None)
    else:
        protocol = Protocol(*labels.match(known, open_data(val, "--val"), seed))
    probing.check(protocol, "linear")
    return protocol
