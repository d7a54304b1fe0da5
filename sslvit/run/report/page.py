"""Puts the report together."""

import re
from pathlib import Path
from typing import Any

import jinja2
import torch

from sslvit.data.images.decoder import Decoder
from sslvit.data.sources import remote
from sslvit.errors import InputError, require
from sslvit.interchange.descent import public_name
from sslvit.interchange.load import load_backbone
from sslvit.objectives.parts.supervised import Supervised
from sslvit.run.assembly import build_objective
from sslvit.run.config import RunConfig, load_config
from sslvit.run.monitoring.health import Health, Verdict
from sslvit.run.report import gallery
from sslvit.runtime import storage
from sslvit.runtime import yaml_config as configs
from sslvit.runtime.console import warn
from sslvit.runtime.run_folder import CHECKPOINT, CHECKPOINT_STATE, RUN, Best, RunFolder, read_log
from sslvit.training import checkpoint

_MOST_CLASSES = 20  # in the confusion matrix
_PLACES = ("output_dir", "data.train", "data.val", "data.labelled", "backbone.weights")


def write(
    run: RunFolder, config: RunConfig | None = None, device: Any = "cpu", failure: str = ""
) -> Path:
    """`config` is the run's, if it is at hand: only then is a user's own objective imported."""
    from sslvit.run.report.curves import curves

    require(run.marker.is_file(), f"{run.path} is no run folder. Give a run's output_dir.")
    RUN.read(run.marker)
    require(run.config.is_file(), f"The run in {run.path} has not begun to train. Try later.")
    settings = configs.read(run.config)
    training, checks = read_log(run.metrics), read_log(run.checks)
    health = Health(bool(settings.get("backbone.weights")), settings["train.batch_size"])
    for line in (*training, *checks):
        health.read(line)

    best = run.best_checkpoint()
    facts: dict[str, Any] = {"panels": [], "confusion": None, "missing": None}
    try:
        if latest := run.latest_checkpoint():
            state = CHECKPOINT.read(latest / CHECKPOINT_STATE)
            facts |= {"shown_step": state["step"], "confusion": _confusion(best)}
        require(latest, "There is no checkpoint yet.")
        require(run.gallery.exists(), "The run kept no images to show.")
        if config is None and "." not in settings["objective.name"]:
            config = load_config(run.config)
        facts["panels"] = _panels(run, latest, config, torch.device(device))
    except InputError as error:  # a live run may also have just pruned that checkpoint
        facts["missing"] = _without_paths(str(error), run, settings)
    failure = _without_paths(failure, run, settings)
    places = {
        key: _without_paths(settings[key], run, settings) for key in _PLACES if settings.get(key)
    }

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True
    )
    page = environment.get_template("report.html").render(
        name=run.path.resolve().name,
        settings=settings | places,
        last=training[-1] if training else None,
        verdict=Verdict("bad", "This run failed.", failure) if failure else health.verdict(best),
        warnings=list(health.warnings.values()),
        knn=storage.read_json(run.knn_score) if run.knn_score.exists() else None,
        curves=curves([*training, *checks]),
        **facts,
    )
    with storage.new_file(run.report) as partial:
        partial.write_text(page, encoding="utf-8", errors="backslashreplace")
    return run.report


def _panels(run: RunFolder, saved: Any, config: RunConfig | None, device: torch.device) -> list:
    from sslvit.run.report import pictures

    backbone = load_backbone(saved).to(device).eval()
    items = gallery.load(run.gallery, Decoder(len(backbone.spec.mean)))
    require(items, "None of the images that the run kept could be read.")
    panels = pictures.features(backbone, items)
    if config is None:
        return panels
    objective = build_objective(config, ("any", "classes"), saved)
    if not isinstance(objective, Supervised):  # whose views depend on no class or weight
        checkpoint.restore_weights(saved, objective)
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
