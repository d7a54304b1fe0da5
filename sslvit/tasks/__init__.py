"""What labels mean. Each task is one file, and a dataset's labels decide which one it has."""

from collections.abc import Sequence

from sslvit.data.targets import Targets
from sslvit.errors import require, some_of
from sslvit.runtime import plugins
from sslvit.runtime.storage import Json
from sslvit.tasks.balanced import Balanced, is_imbalanced
from sslvit.tasks.base import CategoricalTask, Task
from sslvit.tasks.classification import Classification
from sslvit.tasks.score import Score


def available() -> list[type[Task]]:
    return list(plugins.discover(__name__, Task).values())


def for_targets(targets: Targets) -> type[Task]:
    """Return the task that claims those labels. Any that none claims are classified."""
    return next((kind for kind in available() if kind.claims(targets)), Classification)


def create(train: Targets, val: Targets | None = None, metric: str | None = None) -> Task:
    """Return the task of labelled data. Without a `metric`, imbalanced classes get `balanced`."""
    kind = for_targets(train)
    if val:
        require(
            kind is for_targets(val),
            f"{train.origin} is labelled for {kind.name}, and {val.origin} for "
            f"{for_targets(val).name}. Read both in the same way, with --task.",
        )
    return _with_metric(kind, [train, val] if val else [train], metric).of(train, val)


def _with_metric(kind: type[Task], sets: list[Targets], metric: str | None) -> type[Task]:
    if metric is None:
        return Balanced if kind is Classification and any(map(is_imbalanced, sets)) else kind
    kinds = {each.metrics[0].name: each for each in available() if each.name == kind.name}
    require(
        metric.lower() in kinds,
        f"{sets[0].origin} is labelled for {kind.name}, whose metric is {' or '.join(kinds)}, and "
        f"not {metric}.",
    )
    return kinds[metric.lower()]


def of_model(name: str, outputs: Sequence[str], targets: Targets, metric: str | None) -> Task:
    """Return the task by which a model's head is scored on some labels, or refuse those."""
    kind, origin = by_name(name), targets.origin
    require(
        for_targets(targets).name == name,
        f"The model's task is {name}, and {origin} is labelled for {for_targets(targets).name}.",
    )
    unknown = sorted(set(targets.names) - set(outputs))
    require(
        not unknown or targets.values.ndim > 1 or not issubclass(kind, CategoricalTask),
        f"{origin} has classes that the model lacks: {some_of(unknown)}. Classes are matched by "
        f"name, and the model's are {some_of(outputs, 10)}.",
    )
    if targets.kind == "tags":
        shared = targets.reindex(list(outputs)).counts().any()
        require(
            shared, f"No image in {origin} has one of the model's tags: {some_of(outputs, 10)}."
        )
    return _with_metric(kind, [targets], metric)(outputs)


def by_name(name: str) -> type[Task]:
    """Return the task whose name a model stores with its head."""
    known = {kind.name: kind for kind in available() if "name" in vars(kind)}
    require(name in known, f"This model's task is {name}, which needs a newer sslvit. Upgrade.")
    return known[name]


def by_metric(name: str) -> type[Task]:
    return next(kind for kind in available() if kind.metrics[0].name == name)


def read_score(stored: Json) -> Score:
    """Return a score that a run has stored. One that names no metric is a top-1."""
    stored = stored if "metric" in stored else {"metric": "top1", "score": stored["top1"]} | stored
    return Score.from_json(stored, by_metric(stored["metric"]).metrics)
