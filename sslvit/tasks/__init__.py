"""What labels mean. One file for each task, which follows from the dataset."""

from sslvit.data.sources.source import Source
from sslvit.errors import require
from sslvit.runtime import plugins
from sslvit.tasks.balanced import Balanced, is_lopsided
from sslvit.tasks.base import Score, Task
from sslvit.tasks.classification import Classification


def available() -> dict[str, type[Task]]:
    return plugins.discover(__name__, Task)


def of_dataset(source: Source) -> type[Task]:
    return next((kind for kind in available().values() if kind.claims(source)), Classification)


def create(train: Source, val: Source | None = None, metric: str | None = None) -> Task:
    """Return the task of labelled data. Without a `metric`, lopsided classes get `balanced`."""
    kind = of_dataset(train)
    if val:
        require(
            kind is of_dataset(val),
            f"{train.name} is labelled for {kind.name}, and {val.name} for {of_dataset(val).name}. "
            "Pack both in the same way: with --multi-label for tags, or --masks.",
        )
    if metric is None:
        lopsided = kind is Classification and any(map(is_lopsided, filter(None, (train, val))))
        return (Balanced if lopsided else kind).of(train, val)
    kinds = {each.metric: each for each in available().values() if each.name == kind.name}
    require(
        metric.lower() in kinds,
        f"{train.name} is labelled for {kind.name}, whose metric is {' or '.join(kinds)}, and not "
        f"{metric}.",
    )
    return kinds[metric.lower()].of(train, val)


def named(name: str) -> type[Task]:
    """By the name that a model stores with its head."""
    known = {kind.name: kind for kind in available().values() if "name" in vars(kind)}
    require(name in known, f"This model's task is {name}, which needs a newer sslvit. Upgrade.")
    return known[name]


def of_score(score: Score) -> type[Task]:
    return next(kind for kind in available().values() if kind.metric == score["metric"])
