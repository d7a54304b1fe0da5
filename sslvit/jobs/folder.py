"""The folder that a job such as `sslvit adapt` leaves, and the plan that is stored in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from sslvit.errors import require
from sslvit.jobs.planning import JobPlan, ModelCost, ScoringPlan
from sslvit.runtime import faults, storage
from sslvit.runtime.run_folder import LOCK_TIMEOUT, RunFolder

ADAPTATION = storage.Format("sslvit-adaptation", 2)


@dataclass(frozen=True)
class StoredPlan:
    request: storage.Json  # what it was given, by flag. Data and models stand as digests.
    plan: JobPlan
    scoring: ScoringPlan
    is_trained: bool = False  # then the run is left as it is, even if the time cut it short
    version: int = ADAPTATION.version  # which decides how `request` was made


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.plan = path / "plan.json"  # written first, so it also marks the folder as ours
        self.run = path / "run"
        self.model = path / "model"
        self.report = path / "report.html"
        self.result = path / "result.json"  # written last
        self.parts = [self.run, self.model, self.report, self.result]

    @contextmanager
    def claim(self, command: str) -> Iterator[None]:
        """Keep other commands out of the folder, and clear away what a killed one left."""
        faults.check_utf8(self.path.resolve())
        for part in self.parts:
            require(
                self.plan.exists() or not part.exists(),
                f"{part} was not written by sslvit {command}, which would replace it. Choose "
                "another --out.",
            )
        storage.make_folder(self.path)
        busy = f"Another command is using {self.path}. Stop it, or choose another --out."
        with storage.exclusive(self.path / ".lock", busy, LOCK_TIMEOUT):
            for part in (self.plan, *self.parts):
                storage.remove_leftovers(self.path, part.name)
            yield

    def has_checkpoints(self) -> bool:
        return bool(RunFolder(self.run).saved_checkpoints())

    def write_plan(self, stored: StoredPlan) -> None:
        """Replace the plan, and with it any result that another plan gave."""
        self.result.unlink(missing_ok=True)
        storage.write_json(self.plan, asdict(stored) | ADAPTATION.stamp())

    def read_plan(self, command: str, kind: type[JobPlan]) -> StoredPlan | None:
        if not self.plan.exists():
            return None
        stored = ADAPTATION.read(self.plan)
        require(
            stored["request"]["the command"] == command,
            f"{self.path} holds a job that differs in the command. Choose another --out.",
        )
        if stored["version"] == 1:
            stored |= _from_version_1(stored["plan"]) | {"is_trained": self.result.exists()}
        scoring, cost = stored["scoring"], ModelCost.from_json
        return StoredPlan(
            stored["request"],
            kind.from_json(stored["plan"]),
            ScoringPlan(**scoring | {"baselines": list(map(cost, scoring["baselines"]))}),
            stored["is_trained"],
            stored["version"],
        )


def _from_version_1(plan: storage.Json) -> storage.Json:
    """Migrate a plan with one list of costs, and one number of labelled images to score."""
    *baselines, trained = plan.pop("costs")
    size, images = plan.pop("teacher_size", trained["image_size"]), plan.pop("scored_images")
    start = next(cost for cost in baselines if cost["image_size"] == size)
    each = max(images // 2, 32)
    scoring = {"baselines": baselines, "train": min(each, 2000), "val": each, "searched": 10_000}
    return {"plan": plan | {"trained": trained, "pretrained": start}, "scoring": scoring}
