"""The result of a job, which is stored as `result.json`."""

from dataclasses import asdict, dataclass, field, fields
from typing import Self

from sslvit import tasks
from sslvit.evaluation.comparison_result import METHODS
from sslvit.jobs.planning import ModelCost
from sslvit.runtime.storage import Json

NOT_SCORED = "not scored"  # the verdict without labels
HEAD = "head"  # in place of a method, where each model answers by a head of its own
_STORED_AS = {"pretrained": "start", "test_set": "proof"}


@dataclass(frozen=True)
class MethodScore:
    score: float
    interval: list[float]


@dataclass(frozen=True)
class ModelRow:
    """The baseline at one size, or a trained model."""

    model: str  # its `Role.key`
    cost: ModelCost
    scores: dict[str, MethodScore]  # by method, if there are labels
    winner: bool = False

    def to_json(self) -> Json:
        scores = {method: asdict(score) for method, score in self.scores.items()}
        scores |= scores.pop(HEAD, {})
        return {"model": self.model, **asdict(self.cost), **scores, "winner": self.winner}

    @classmethod
    def from_json(cls, row: Json) -> Self:
        scores = {method: MethodScore(**row[method]) for method in METHODS if method in row}
        if "score" in row:
            scores[HEAD] = MethodScore(row["score"], row["interval"])
        return cls(row["model"], ModelCost.from_json(row), scores, row["winner"])


@dataclass(frozen=True)
class MethodTest:
    """The paired test of one method's scores."""

    trained: float
    start: float  # the baseline's best
    p: float
    z: float | None = None  # the gain, in standard errors


@dataclass(frozen=True)
class ImagesNeeded:
    """How many test images would show a difference of so many points."""

    images: int
    points: float


@dataclass(frozen=True)
class Overlap:
    """How many of the test images are also among the first `searched` of the pretraining data."""

    images: int
    of: int
    in_its_groups: int
    searched: int
    whole: bool  # whether that is all of it


@dataclass(frozen=True)
class TestSet:
    """What became of the labelled images."""

    cross_validated: bool
    samples: int  # that were scored
    labelled: int  # that k-NN and the probe were fitted to
    choosing: int  # that selected the settings
    left_out: int  # since they leak
    not_afforded: int
    in_pretraining_data: Overlap | None
    groups: int | None = None
    leaks: Json | None = None
    probed: int | None = None  # of the labelled ones, if a probe could not afford them all


@dataclass(frozen=True)
class PoolGain:
    """What self-training added to fine-tuning, on the scored images."""

    images: int  # that the labels were spread over
    learned: int  # those that they reached
    alone: float
    with_pool: float
    p: float
    kept: bool


@dataclass(frozen=True)
class ChanceScore:
    """The winner's score on those of the labelled images that `select` drew at random."""

    images: int
    metric: str | None = None  # None, as are the others, if the images are too few
    score: float | None = None
    interval: list[float] | None = None


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How the trained model compares with the best baseline."""

    verdict: str = NOT_SCORED
    tests: dict[str, MethodTest] = field(default_factory=dict)
    won: list[str] = field(default_factory=list)  # methods
    lost: list[str] = field(default_factory=list)
    needed: ImagesNeeded | None = None


@dataclass(frozen=True, kw_only=True)
class JobResult(Outcome):
    command: str
    metric: str | None
    test_set: TestSet | None
    models: list[ModelRow]  # the trained one last
    pretrained: str
    choices: dict[str, str]  # each in words, with its reason
    images: int
    views: int | None = None
    steps: int
    planned_steps: int
    at_epoch_limit: bool = False
    device: str
    precision: str
    budget_minutes: float
    minutes: float
    score: Json | None = None  # the winner's whole score, if it has a head
    pool: PoolGain | None = None
    by_chance: ChanceScore | None = None

    @property
    def winner(self) -> ModelRow:
        return next(row for row in self.models if row.winner)

    @property
    def judged(self) -> ModelRow:
        """The trained model that the verdict is about."""
        return self.models[-2 if self.pool and not self.pool.kept else -1]

    @property
    def best_baseline(self) -> int:
        """The row of the baseline with the best mean over the methods."""
        rows = (row for row in self.models if row.model == self.models[0].model)
        return best_of([row.scores for row in rows], self.metric)

    def to_json(self) -> Json:
        content = {_STORED_AS.get(key, key): value for key, value in asdict(self).items()}
        for key in ("groups", "probed"):
            if self.test_set and not content["proof"][key]:
                del content["proof"][key]
        for key in ("score", "pool", "by_chance"):
            if not content[key]:
                del content[key]
        return content | {"winner": self.winner.model, "models": [m.to_json() for m in self.models]}

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        keys = {each.name: _STORED_AS.get(each.name, each.name) for each in fields(cls)}
        values = {name: stored[key] for name, key in keys.items() if key in stored}
        if proof := stored["proof"]:
            overlap = proof["in_pretraining_data"] and Overlap(**proof["in_pretraining_data"])
            values["test_set"] = TestSet(**proof | {"in_pretraining_data": overlap})
        values["tests"] = {method: MethodTest(**test) for method, test in stored["tests"].items()}
        values["needed"] = stored["needed"] and ImagesNeeded(**stored["needed"])
        values["pool"] = stored.get("pool") and PoolGain(**stored["pool"])
        values["by_chance"] = stored.get("by_chance") and ChanceScore(**stored["by_chance"])
        values["models"] = list(map(ModelRow.from_json, stored["models"]))
        return cls(**values)


def best_of(models: list[dict[str, MethodScore]], metric: str | None) -> int:
    """Return which model has the best mean over the methods. Without scores, it is the first."""
    merit = tasks.by_metric(metric).metrics[0].merit if metric else float
    totals = [sum(merit(each.score) for each in scores.values()) for scores in models]
    return totals.index(max(totals))
