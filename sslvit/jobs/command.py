"""What a job asks of the command that it serves."""

from abc import ABC, abstractmethod
from typing import ClassVar

from sslvit.backbones.spec import Size
from sslvit.jobs.measuring import Bench
from sslvit.jobs.planning import Measurements, Plan, Planner
from sslvit.run.config import RunConfig


class Command(ABC):
    name: ClassVar[str]
    Plan: ClassVar[type[Plan]]
    trains_the_start: ClassVar[bool]  # or else a new model, which is handed over in any case
    student: str | None = None

    @abstractmethod
    def recipe(self, start: str, settings: list[str]) -> RunConfig:
        """Return the config of the training run, before the plan has changed it."""

    @abstractmethod
    def measure(self, bench: Bench, size: Size | None) -> tuple[Measurements, Planner]:
        """Time all that a plan depends on. `size` is the one that the user asks to train at."""
