"""Tests the models of `sslvit fit` against each other and the best probe, on the same images."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from sslvit.jobs import scoring
from sslvit.jobs.fit.labels import FoldedLabels
from sslvit.jobs.planning import ModelCost
from sslvit.jobs.result import HEAD, MethodScore, MethodTest, ModelRow, Outcome

# Training wins on average, and a probe is the best of several. So a model that trails is given up
# only at a smaller p than this.
_LIKELY_WORSE = 0.2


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

    def error(outputs: Tensor) -> Tensor:  # [N]
        if (hits := task.hits(outputs, truth)) is not None:
            return 1 - hits.float()
        mean, std = task.scale_for(outputs)
        return task.loss_and_gradient(((outputs - mean) / std)[:, None], truth)[0][:, 0]

    cautious = of_folds.where((error(of_folds) > error(logits))[:, None], logits)
    return Answers(role, cost, task.predict(cautious), at_best=task.predict(logits))


def judge(trained: Answers, baselines: list[Answers], labels: FoldedLabels) -> Outcome:
    """Test a model against the best of the baselines."""
    theirs = [_scored(each.predictions, labels) for each in baselines]
    outcome = scoring.judge(_scored(trained.predictions, labels), theirs)
    hopeful = None if trained.at_best is None else _scored(trained.at_best, labels)
    if outcome.lost and hopeful and not scoring.judge(hopeful, theirs).lost:
        return replace(outcome, verdict="cannot tell", lost=[])
    return outcome


def may_keep(test: MethodTest) -> bool:
    """Return whether a model that is better on average may be kept, by its test on these images."""
    return (test.z or 0) >= 0 or test.p >= _LIKELY_WORSE


def row_of(answers: Answers, labels: FoldedLabels) -> ModelRow:
    return ModelRow(answers.role, answers.cost, _scored(answers.predictions, labels).scores)


def _scored(predictions: Tensor, labels: FoldedLabels) -> scoring.Scored:
    images = labels.scored
    score, errors = images.score(predictions), {HEAD: images.group_errors(predictions)}
    return scoring.Scored({HEAD: MethodScore(score.value, score.interval)}, errors, len(images))
