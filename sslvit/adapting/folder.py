"""Where things lie in the folder that `sslvit adapt` or `sslvit distill` leaves."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sslvit.errors import require, some_of
from sslvit.runtime import faults, storage
from sslvit.runtime.run_folder import LOCK_PATIENCE

ADAPTATION = storage.Format("sslvit-adaptation", 1)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.plan = path / "plan.json"  # written first, so it also marks the folder as ours
        self.run = path / "run"
        self.model = path / "model"
        self.report = path / "report.html"
        self.result = path / "result.json"  # written last

    @contextmanager
    def claim(self, command: str) -> Iterator[None]:
        faults.check_utf8(self.path.resolve())
        for part in (self.run, self.model, self.report, self.result):
            require(
                self.plan.exists() or not part.exists(),
                f"{part} was not written by sslvit {command}, which would replace it. Choose "
                "another --out.",
            )
        storage.make_folder(self.path)
        busy = f"Another command is using {self.path}. Stop it, or choose another --out."
        with storage.exclusive(self.path / ".lock", busy, LOCK_PATIENCE):
            yield

    def stored_plan(self, request: dict[str, Any]) -> dict[str, Any] | None:
        """That of the same request, if it has been begun here."""
        if not self.plan.exists():
            return None
        plan = ADAPTATION.read(self.plan)
        changed = [flag for flag, value in request.items() if plan["request"].get(flag) != value]
        require(
            not changed,
            f"{self.path} holds a job that differs in {some_of(changed)}. Undo that to "
            "resume it, or choose another --out.",
        )
        return plan
