"""Tests the models of `sslvit fit` against the best probe, on the same images."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from sslvit.jobs import scoring
from sslvit.jobs.fit.labels import FoldedLabels
from sslvit.jobs.planning import ModelCost
from sslvit.jobs.result import HEAD, MethodScore, ModelRow, Outcome


class Answers(NamedTuple):
    """One model's predictions for the scored images."""

    role: str
    cost: ModelCost
    predictions: Tensor
    at_best: Tensor | None = None  # if `predictions` are a cautious estimate, the hopeful one


def of_student(
    role: str, cost: ModelCost, logits: Tensor, of_folds: Tensor, labels: FoldedLabels
) -> Answers:
    """Return a student's answers. Without val, each image counts by the worse of two models.

    The teacher has learned the held-out labels, and passes them on through similar images. So the
    student gets no credit where the fold's model, which never saw that label, does worse.
    """
    task, truth = labels.scored.task, labels.scored.labels
    if labels.val:
        return Answers(role, cost, task.predict(logits))

    def badness(outputs: Tensor) -> Tensor:  # [N]
        if (hits := task.hits(outputs, truth)) is not None:
            return 1 - hits.float()
        mean, std = task.scale_for(outputs)
        return task.loss_and_gradient(((outputs - mean) / std)[:, None], truth)[0][:, 0]

    cautious = of_folds.where((badness(of_folds) > badness(logits))[:, None], logits)
    return Answers(role, cost, task.predict(cautious), at_best=task.predict(logits))


def judge(
    trained: list[Answers], baselines: list[Answers], labels: FoldedLabels
) -> tuple[Outcome, list[ModelRow]]:
    """Test the last of `trained` against the best probe, and return that with every model's row."""
    images, answers = labels.scored, [*baselines, *trained]

    def scored(predictions: Tensor) -> scoring.Scored:
        score, errors = images.score(predictions), {HEAD: images.group_errors(predictions)}
        return scoring.Scored({HEAD: MethodScore(score.value, score.interval)}, errors, len(images))

    found = [scored(each.predictions) for each in answers]
    probes, at_best = found[: len(baselines)], trained[-1].at_best
    outcome = scoring.judge(found[-1], probes)
    if outcome.lost and at_best is not None and not scoring.judge(scored(at_best), probes).lost:
        outcome = replace(outcome, verdict="cannot tell", lost=[])
    rows = [ModelRow(a.role, a.cost, its.scores) for a, its in zip(answers, found, strict=True)]
    return outcome, rows
