"""Writes a run's report.html: its verdict, curves, pictures, confusion matrix and settings."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from sslvit import objectives, report, tasks
from sslvit.data.sources import remote
from sslvit.errors import InputError, require
from sslvit.interchange.load import load_backbone
from sslvit.interchange.provenance import public_name
from sslvit.objectives.base import Objective
from sslvit.report.scores import ScoreSection
from sslvit.run import assembly
from sslvit.run.config import RunConfig, load_config
from sslvit.run.monitoring.health import Health
from sslvit.run.monitoring.online_eval import knn_title
from sslvit.run.monitoring.verdict import Verdict, verdict_of
from sslvit.run.report import gallery
from sslvit.runtime import storage, yaml_config
from sslvit.runtime.console import warn
from sslvit.runtime.run_folder import RUN, Best, RunFolder, read_log, read_state
from sslvit.tasks.classification import Classification
from sslvit.tasks.score import Score

_MODELS = ("backbone.weights", "objective.teacher")
_PLACES = (
    "output_dir",
    "data.train",
    "data.val",
    "data.labelled",
    "data.labels",
    "data.masks",
    *_MODELS,
)
_FROM_ZERO = "images_per_second", "data_wait", "lr", "teacher_information"
# The curves' titles and captions, in order. An objective's other terms follow the loss.
_CURVES = {
    "val_balanced": ("Validation balanced accuracy, %", "The mean over the classes of data.val."),
    "val_top1": ("Validation top-1, %", "On data.val."),
    "val_map": ("Validation mAP, %", "On data.val."),
    "val_miou": ("Validation mIoU, %", "On data.val, at full resolution."),
    "val_rmse": ("Validation RMSE", "On data.val, in the target's unit."),
    "knn": ("k-NN score", "Each image of a labelled sample, by the vote of the others."),
    "loss": ("Loss", "The mean since the point before."),
    "effective_rank": ("Effective rank", "How many directions the features vary in."),
    "spread": ("Spread", "0 is collapse: one feature for all images. 1 at most."),
    "teacher_entropy": ("Teacher entropy / ln K", "1 is a flat answer, 0 a certain one."),
    "teacher_information": ("Teacher information, nats", "Between images. 0 is collapse."),
    "prototypes_used": ("Prototypes in use", "Their effective number in a batch."),
    "grad_norm": ("Gradient norm", "Before clipping."),
    "lr": ("Learning rate", "Before any factor or delay for a layer or head."),
    "images_per_second": ("Images per second", "Over all processes."),
    "data_wait": ("Waiting for data", "As a fraction of the time."),
}
_BOOKKEEPING = {"step", "progress", "seconds", "images", "sample", "classes", "chance"}
_BOOKKEEPING |= {"hits", "evidence", "metric", "as_given"}
_BOOKKEEPING |= {
    "val_top5",
    "val_auroc",
    "val_above_chance",
    "val_mae",
    "val_r2",
    "val_spearman",
    "val_qwk",
    "val_pixel_accuracy",
}


class Curve(NamedTuple):
    title: str
    about: str
    last: str
    uri: str


def write(
    run: RunFolder,
    config: RunConfig | None = None,
    device: torch.device | str = "cpu",
    failure: str = "",
    stopped: bool = False,
) -> Path:
    """Write the report, and return its path.

    Args:
        config: The run's, if the caller has it. Only then is a user's own objective imported.
        failure: The message of the error that ended the run.
        stopped: Whether the run was told to stop, which leaves no time for pictures.
    """
    require(run.marker.is_file(), f"{run.path} is no run folder. Give a run's output_dir.")
    RUN.read(run.marker)
    require(run.config.is_file(), f"The run in {run.path} has not begun to train. Try later.")
    settings = yaml_config.read(run.config)
    training, evals = read_log(run.metrics), read_log(run.checks)
    name = settings["objective.name"]
    objective = config.objective_class if config else objectives.available().get(name, Objective)
    health = Health(objective, bool(settings.get("backbone.weights")), settings["train.batch_size"])
    health.read_logs(training, evals)

    best = run.best_checkpoint()
    panels: list = []
    shown_step, missing = 0, ""
    try:
        # A classifier's page is about its best checkpoint; pretraining's shows where it has got to.
        shown = best.folder if best and objective.supervised else run.latest_checkpoint()
        if shown is None:
            raise InputError("There is no checkpoint yet.")
        require(not stopped, "The run was told to stop. sslvit report draws them.")
        require(run.gallery.exists(), "The run kept no images to show.")
        if config is None and objective is not Objective:
            config = load_config(run.config)
        drawn = _panels(run, shown, config, torch.device(device))
        shown_step, panels = read_state(shown)["step"], drawn
    except InputError as error:  # a live run may also have just pruned that checkpoint
        missing = _without_paths(str(error), run, settings)
    failure = _without_paths(failure, run, settings)
    verdict = Verdict("bad", "This run failed.", failure) if failure else verdict_of(health, best)
    places = {
        key: ", ".join(_without_paths(each, run, settings) for each in _as_list(settings[key]))
        for key in _PLACES
        if settings.get(key)
    }

    report.render(
        "run.html",
        run.report,
        name=run.path.resolve().name,
        settings=settings | places,
        last=training[-1] if training else None,
        verdict=verdict,
        warnings=list(health.warnings.values()),
        knn=_final_knn(run),
        curves=_curves([*training, *evals], objective.loss_should_fall),
        section=_score_section(run, best),
        panels=panels,
        shown_step=shown_step,
        missing=missing,
    )
    return run.report


def _curves(lines: list[storage.Json], loss_should_fall: bool) -> list[Curve]:
    from sslvit.report import charts  # only now, since matplotlib is slow to import

    others = sorted({key for line in lines for key in line} - _CURVES.keys() - _BOOKKEEPING)
    keys, curves = list(_CURVES), []
    for key in [*keys[:7], *others, *keys[7:]]:
        points = [(line["step"], line[key]) for line in lines if line.get(key) is not None]
        if points:
            title, about = _CURVES.get(key, (key, ""))
            if key == "loss" and not loss_should_fall:
                about = "With an EMA teacher it may stay level or rise in a sound run."
            last = f"{points[-1][1]:,.0f}" if points[-1][1] >= 100 else f"{points[-1][1]:.3g}"
            uri = charts.curve(np.array(points), key in _FROM_ZERO)
            curves.append(Curve(title, about, last, uri))
    return curves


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
        views = pictures.views(objective.to(device).eval(), items)
    except Exception as error:  # a user's own `pictures` must not fail a finished run
        warn(f"The report shows no views: the objective's pictures failed with {error!r}.")
        return panels
    return [views, *panels] if views.rows else panels


def _without_paths(text: str, run: RunFolder, settings: yaml_config.Settings) -> str:
    """Cut every path in `text` to its last name, since the page is made to be passed on."""
    places = [each for key in _PLACES if settings.get(key) for each in _as_list(settings[key])]
    for place in sorted([*places, str(run.path), str(run.path.resolve())], key=len, reverse=True):
        if "/" in place:
            text = text.replace(place, "::".join(map(public_name, remote.split(place))))
    return re.sub(r"(?<![\w.:/*}])/(?:[^\s/]+/)+(?=[^\s/])", "", text)  # any other, in a message


def _as_list(setting: object) -> list[str]:
    return [str(each) for each in (setting if isinstance(setting, list) else [setting])]


def _final_knn(run: RunFolder) -> tuple[str, Score] | None:
    if not run.knn_score.exists():
        return None
    score = tasks.read_score(storage.read_json(run.knn_score))
    return knn_title(score.metric), score


def _score_section(run: RunFolder, best: Best | None) -> ScoreSection | None:
    """Explain the score of the best checkpoint, or without one that of the held-out images."""
    stored = storage.read_json(run.mistakes) if run.mistakes.exists() else {}
    if not (content := best.score if best else stored.get("score")):
        return None
    return ScoreSection(tasks.read_score(content), stored.get("pictures", {}), stored.get("masks"))
