"""Turns the runs of `sslvit fit` into models that answer: averaged, with a head, and calibrated."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import with_head
from sslvit.errors import require, some_of
from sslvit.evaluation import splits
from sslvit.evaluation.labels import Labelled
from sslvit.features.extraction import Extractor
from sslvit.interchange.provenance import provenance_of
from sslvit.interchange.tensors import read_tensors
from sslvit.jobs.fit.labels import FoldedLabels
from sslvit.jobs.runner import trained_model
from sslvit.runtime.run_folder import CHECKPOINT_OBJECTIVE, read_state
from sslvit.tasks.base import CategoricalTask

_MOST_AVERAGED_STEPS = 500  # longer runs may drift too far apart


def logits_of(model: Backbone, labelled: Labelled, extractor: Extractor) -> Tensor:  # [N, outputs]
    found = extractor.outputs(model, labelled.source, model.logits)
    model.cpu()
    require(not found.unreadable, f"The model cannot read {some_of(found.unreadable)}.")
    return found.values


def held_out_logits(checkpoints: list[Path], labels: FoldedLabels, extractor: Extractor) -> Tensor:
    """Return the logits [N, outputs] of the held-out images, each by the run that never saw it."""
    held, fold_of = labels.held_out, labels.fold_of[labels.fold_of != splits.NEVER]
    logits = torch.empty(len(held), len(held.task.outputs))
    for fold in labels.folds:
        samples, model = np.flatnonzero(fold_of == fold), trained_model(checkpoints[fold])
        logits[samples] = logits_of(model, held.subset(samples), extractor)
    return logits


def temperature_after(of_folds: float, labels: FoldedLabels) -> float:
    """Return the temperature for the model that learned from all labels, given that of the folds.

    It is right more often than they are, with logits no larger, so theirs would leave it too timid.
    The root of their share of the labels is a fit to measurements, and no law.
    """
    has_learned_more = labels.trains_on_all and isinstance(labels.train.task, CategoricalTask)
    share = 1 - len(labels.held_out) / len(labels.folds) / len(labels.train)
    return of_folds * math.sqrt(share) if has_learned_more else of_folds


def averaged(checkpoints: list[Path]) -> tuple[Backbone, list[str]]:
    """Return the mean of the runs' weights (Wortsman et al., 2022), and its provenance."""
    last, state = checkpoints[-1], read_state(checkpoints[-1])
    half = state["data_samples"] / 2  # one large group may leave a fold's run little to learn from
    others = [each for each in checkpoints[:-1] if read_state(each)["data_samples"] >= half]
    model, provenance = trained_model(last), provenance_of(last)
    if not others or state["step"] > _MOST_AVERAGED_STEPS:
        return model, provenance
    means = {name: t for name, t in model.net.state_dict().items() if t.is_floating_point()}
    for count, checkpoint in enumerate(others, 2):
        weights = trained_model(checkpoint).net.state_dict()
        for name, mean in means.items():
            mean.lerp_(weights[name], 1 / count)
    return model, [*provenance, "Averaged with such runs that each left out a fold of the images."]


@torch.no_grad()
def student_of(
    teacher: Backbone, checkpoint: Path, labels: FoldedLabels, extractor: Extractor
) -> tuple[Backbone, Tensor]:
    """Return the student with a calibrated head, and its logits for the scored images.

    The head joins the layer that predicts the teacher's features and the teacher's own head.
    """
    stored, held = read_tensors(checkpoint / CHECKPOINT_OBJECTIVE), labels.held_out
    parts = "linear.weight", "linear.bias", "mean", "deviation"
    weight, bias, mean, deviation = (stored[f"heads.pooled.{name}"] for name in parts)
    head_weight = teacher.head_layers()[0].weight.flatten(1)  # [outputs, D]
    joined = head_weight @ (deviation * weight), teacher.apply_head(deviation * bias + mean)
    student = with_head(trained_model(checkpoint), *joined, **held.task.head._asdict())
    logits = logits_of(student, held, extractor)
    # It inherits the teacher's calibration. Labels that the teacher learned may only temper that.
    student.temperature = max(held.task.temperature(logits, held.labels), 1.0)
    if labels.val:
        logits = logits_of(student, labels.val, extractor)
    return student, logits / student.temperature
