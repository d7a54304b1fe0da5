"""A score as a command prints it."""

from sslvit import tasks
from sslvit.errors import some_of
from sslvit.tasks.base import Score


def summary(score: Score) -> str:
    text = tasks.of_score(score).summary(score)
    if unreadable := [key for keys in score["unreadable"].values() for key in keys]:
        text += f"\n  not counted, since unreadable: {some_of(unreadable)}"
    return text
