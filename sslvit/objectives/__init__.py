"""What is learned. `objective.name: mae` means the Objective defined in `mae.py`."""

import importlib
import pkgutil

from sslvit.errors import require, suggestion
from sslvit.objectives.base import Objective


def available() -> dict[str, type[Objective]]:
    found = {}
    for entry in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{entry.name}")
        for kind in Objective.__subclasses__():
            if kind.__module__ == module.__name__:
                found[entry.name] = kind
    return found


def find(name: str) -> type[Objective]:
    known = available()
    require(
        name in known,
        f"objective.name must be one of {', '.join(known)}, not {name!r}.{suggestion(name, known)}",
    )
    return known[name]
