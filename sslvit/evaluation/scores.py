"""A score as a command prints it."""

from sslvit import tasks
from sslvit.errors import some_of
from sslvit.tasks.base import Score


def images_scored(score: Score) -> str:
    groups = f" in {score['groups']:,} groups" if "groups" in score else ""
    folds = f" ({score['folds']} folds)" if "folds" in score else ""
    return f"{score['samples']:,} images{groups}{folds}"


def summary(score: Score) -> str:
    text = tasks.of_score(score).summary(score)
    if "ece" in score:
        text += f"\n  expected calibration error: {score['ece']:.3f}"
    if unreadable := [key for keys in score["unreadable"].values() for key in keys]:
        text += f"\n  not counted, since unreadable: {some_of(unreadable)}"
    return text
