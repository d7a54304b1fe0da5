"""What `pack` has to say about single files: every case in a file, the first few in a warning."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sslvit.runtime.console import warn

NOTES = "notes.jsonl"


class Notes:
    def __init__(self, folder: Path) -> None:
        self.path = folder / NOTES
        self.path.touch()

    def files(self, kind: str, names: Iterable[str], title: str) -> None:
        self.add(kind, ({"file": name} for name in names), title)

    def reasons(self, kind: str, reasons: dict[str, str], title: str) -> None:
        self.add(kind, ({"file": name, "why": why} for name, why in reasons.items()), title)

    def add(self, kind: str, cases: Iterable[dict[str, Any]], title: str) -> None:
        shown, count = [], 0
        with self.path.open("a", encoding="utf-8") as stream:
            for count, case in enumerate(cases, 1):
                stream.write(json.dumps({"kind": kind} | case) + "\n")
                if count <= 5:
                    name = case.get("file") or " = ".join(case["files"][:3])
                    shown.append(f"{name} ({case['why']})" if "why" in case else name)
        if count:
            rest = f" and {count - 5:,} more, listed in the packed folder's {NOTES}"
            warn(f"{title}: {', '.join(shown)}{rest if count > 5 else ''}.")
