"""What labels mean. One file for each task, which follows from the dataset."""

from sslvit.data.sources.source import Source
from sslvit.errors import require
from sslvit.runtime import plugins
from sslvit.tasks.base import Score, Task
from sslvit.tasks.classification import Classification


def available() -> dict[str, type[Task]]:
    return plugins.discover(__name__, Task)


def of_dataset(source: Source) -> type[Task]:
    return next((kind for kind in available().values() if kind.claims(source)), Classification)


def named(name: str) -> type[Task]:
    """By the name that a model stores with its head."""
    known = {kind.name: kind for kind in available().values()}
    require(name in known, f"This model's task is {name}, which needs a newer sslvit. Upgrade.")
    return known[name]


def of_score(score: Score) -> type[Task]:
    return next(kind for kind in available().values() if kind.metric == score["metric"])
