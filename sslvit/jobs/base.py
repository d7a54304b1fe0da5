"""What `runner` asks of a job, such as `sslvit adapt`."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar, NamedTuple

from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import Size
from sslvit.interchange.load import load_backbone
from sslvit.jobs.planning import JobPlan, Measurements, Planner
from sslvit.jobs.profiling import Profiler
from sslvit.jobs.result import JobResult, Outcome
from sslvit.run.config import RunConfig


class Role(NamedTuple):
    """What a job calls one of its models."""

    key: str  # in result.json
    title: str  # in messages


class Job(ABC):
    """Trains a model within a budget. Its baseline is the pretrained model that `--from` names."""

    name: ClassVar[str]  # of its command
    Plan: ClassVar[type[JobPlan]]
    baseline: ClassVar[Role]
    trained: ClassVar[Role]  # which the verdict is about
    headlines: ClassVar[dict[str, str]]  # by verdict

    def title_of(self, key: str) -> str:
        return dict([self.baseline, self.trained])[key]

    def flags(self) -> dict[str, str]:
        """Return the job's own flags, which a resumed command must repeat."""
        return {}

    def load(self, model: str | Path) -> Backbone:
        """Load the pretrained model, or refuse one that this job cannot use."""
        return load_backbone(model)

    @abstractmethod
    def recipe(self, pretrained: str, settings: list[str]) -> RunConfig:
        """Return the config of the training run, before the plan has changed it."""

    @abstractmethod
    def measure(self, profiler: Profiler, size: Size | None) -> tuple[Measurements, Planner]:
        """Time all that a plan depends on. `size` is the one that the user asks to train at."""

    def keeps_trained(self, outcome: Outcome) -> bool:
        """Return whether the trained model is handed over, rather than the best baseline."""
        return outcome.verdict == "better"

    def remarks(self, result: JobResult) -> list[str]:
        """Return what else the report should say below the verdict."""
        return []
