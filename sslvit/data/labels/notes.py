"""Remarks on single files: the first few in a warning, and for `pack` all of them in a file."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from sslvit.runtime.console import warn
from sslvit.runtime.storage import Json

NOTES = "notes.jsonl"


class Notes:
    """Without a `folder`, it only warns."""

    def __init__(self, folder: Path | None = None) -> None:
        self.path = folder / NOTES if folder else Path(os.devnull)
        self._where = f", listed in the packed folder's {NOTES}" if folder else ""
        if folder:
            self.path.touch()

    def files(self, kind: str, names: Iterable[str], title: str) -> None:
        self.add(kind, ({"file": name} for name in names), title)

    def reasons(self, kind: str, reasons: dict[str, str], title: str) -> None:
        self.add(kind, ({"file": name, "why": why} for name, why in reasons.items()), title)

    def add(self, kind: str, cases: Iterable[Json], title: str) -> None:
        """Append `cases` to the notes file, and warn of the first five under `title`."""
        shown, count = [], 0
        with self.path.open("a", encoding="utf-8") as stream:
            for count, case in enumerate(cases, 1):
                stream.write(json.dumps({"kind": kind} | case) + "\n")
                if count <= 5:
                    name = case.get("file") or " = ".join(case["files"][:3])
                    shown.append(f"{name} ({case['why']})" if "why" in case else name)
        if count:
            rest = f" and {count - 5:,} more{self._where}" if count > 5 else ""
            warn(f"{title}: {', '.join(shown)}{rest}.")
