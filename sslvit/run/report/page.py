"""Puts the report together."""

import re
from pathlib import Path
from typing import Any

import jinja2
import torch

from sslvit import objectives
from sslvit.data.sources import remote
from sslvit.errors import InputError, require
from sslvit.interchange.descent import public_name
from sslvit.interchange.load import load_backbone
from sslvit.objectives.base import Objective
from sslvit.run import assembly
from sslvit.run.config import RunConfig, load_config
from sslvit.run.monitoring.checks import knn_title
from sslvit.run.monitoring.health import Health
from sslvit.run.monitoring.verdict import Verdict, verdict_of
from sslvit.run.report import gallery
from sslvit.runtime import storage, yaml_config
from sslvit.runtime.console import warn
from sslvit.runtime.run_folder import (
    RUN,
    Best,
    RunFolder,
    read_log,
    read_state,
    with_metric,
)
from sslvit.tasks.classification import Classification

_MOST_CLASSES = 20  # in the confusion matrix
_MODELS = ("backbone.weights", "objective.teacher")
_PLACES = ("output_dir", "data.train", "data.val", "data.labelled", *_MODELS)


def write(
    run: RunFolder,
    config: RunConfig | None = None,
    device: Any = "cpu",
    failure: str = "",
    hurried: bool = False,
) -> Path:
    """`config` is the run's, if it is at hand: only then is a user's own objective imported."""
    from sslvit.run.report.curves import curves

    require(run.marker.is_file(), f"{run.path} is no run folder. Give a run's output_dir.")
    RUN.read(run.marker)
    require(run.config.is_file(), f"The run in {run.path} has not begun to train. Try later.")
    settings = yaml_config.read(run.config)
    training, checks = read_log(run.metrics), read_log(run.checks)
    objective = config.objective_class if config else _shipped_or_base(settings["objective.name"])
    health = Health(objective, bool(settings.get("backbone.weights")), settings["train.batch_size"])
    health.read_logs(training, checks)

    best = run.best_checkpoint()
    facts: dict[str, Any] = {"panels": [], "confusion": _confusion(best), "missing": None}
    try:
        # A classifier's page is about its best checkpoint; pretraining's shows where it has got to.
        shown = best.folder if best and objective.supervised else run.latest_checkpoint()
        if shown is None:
            raise InputError("There is no checkpoint yet.")
        require(not hurried, "The run was told to stop. sslvit report draws them.")
        require(run.gallery.exists(), "The run kept no images to show.")
        if config is None and objective is not Objective:
            config = load_config(run.config)
        panels = _panels(run, shown, config, torch.device(device))
        facts |= {"shown_step": read_state(shown)["step"], "panels": panels}
    except InputError as error:  # a live run may also have just pruned that checkpoint
        facts["missing"] = _without_paths(str(error), run, settings)
    failure = _without_paths(failure, run, settings)
    places = {
        key: _without_paths(settings[key], run, settings) for key in _PLACES if settings.get(key)
    }

    render(
        "report.html",
        run.report,
        name=run.path.resolve().name,
        settings=settings | places,
        last=training[-1] if training else None,
        verdict=Verdict("bad", "This run failed.", failure)
        if failure
        else verdict_of(health, best),
        warnings=list(health.warnings.values()),
        knn=_final_knn(run),
        curves=curves([*training, *checks], objective.loss_should_fall),
        **facts,
    )
    return run.report


def render(template: str, path: Path, **facts: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True
    )
    page = environment.get_template(template).render(**facts)
    with storage.new_file(path) as partial:
        partial.write_text(page, encoding="utf-8", errors="backslashreplace")


def _shipped_or_base(name: str) -> type[Objective]:
    return objectives.available().get(name, Objective)


def _panels(run: RunFolder, saved: Path, config: RunConfig | None, device: torch.device) -> list:
    from sslvit.run.report import pictures

    backbone = load_backbone(saved).to(device).eval()
    items = gallery.load(run.gallery, backbone)
    require(items, "None of the images that the run kept could be read.")
    panels = pictures.features(backbone, items)
    if config is None:
        return panels
    if config.supervised:  # its views depend on no class or weight
        objective = assembly.build_objective(config, Classification(["any", "class"]), saved)
    else:
        objective = assembly.restore(config, None, saved)
    try:
        shown = pictures.views(objective.to(device).eval(), items)
    except Exception as error:  # a user's own `pictures` must not fail a finished run
        warn(f"The report shows no views: the objective's pictures failed with {error!r}.")
        return panels
    return [shown, *panels] if shown.rows else panels


def _without_paths(text: str, run: RunFolder, settings: dict[str, Any]) -> str:
    """The page is made to be passed on, so of each place it keeps only the last name."""
    places = [str(settings[key]) for key in _PLACES if settings.get(key)]
    for place in sorted([*places, str(run.path), str(run.path.resolve())], key=len, reverse=True):
        if "/" in place:
            text = text.replace(place, "::".join(map(public_name, remote.split(place))))
    return re.sub(r"(?<![\w.:/*}])/(?:[^\s/]+/)+(?=[^\s/])", "", text)  # any other, in a message


def _final_knn(run: RunFolder) -> dict[str, Any] | None:
    if not run.knn_score.exists():
        return None
    score = with_metric(storage.read_json(run.knn_score))
    return score | {"interval": score[f"{score['metric']}_interval"], "title": knn_title(score)}


def _confusion(best: Best | None) -> dict[str, Any] | None:
    """Of the checkpoint that the verdict is about."""
    if not best or "confusion" not in (score := best.score):
        return None
    counts = score["confusion"]
    weakest = sorted(counts, key=lambda name: score["per_class"][name]["top1"])
    names = [name for name in counts if name in weakest[:_MOST_CLASSES]]
    rows = []
    for name in names:
        cells, total = [counts[name].get(answer, 0) for answer in names], sum(counts[name].values())
        rows.append({"name": name, "cells": cells, "total": total, "other": total - sum(cells)})
    return {"names": names, "rows": rows, "classes": len(counts), "top1": score["top1"]}
