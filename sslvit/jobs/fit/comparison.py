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


def judge(
    trained: list[Answers], baselines: list[Answers], labels: FoldedLabels
) -> tuple[Outcome, list[ModelRow]]:
    """Test the last of `trained` against the best probe, and return that with every model's row."""
    images, answers, found = labels.scored, [*baselines, *trained], []
    for each in answers:
        score, errors = images.score(each.predictions), images.group_errors(each.predictions)
        scores = {HEAD: MethodScore(score.value, score.interval)}
        found.append(scoring.Scored(scores, {HEAD: errors}, len(images)))
    outcomes = [scoring.judge(each, found[: len(baselines)]) for each in found[len(baselines) :]]
    outcome = outcomes[-1]
    # Without val, a student's teacher has learned the very labels that the student is scored on.
    if outcome.verdict == "better" and not labels.val and outcomes[0].verdict != "better":
        outcome = replace(outcome, verdict="cannot tell", won=[], needed=outcomes[0].needed)
    rows = [ModelRow(a.role, a.cost, its.scores) for a, its in zip(answers, found, strict=True)]
    return outcome, rows
