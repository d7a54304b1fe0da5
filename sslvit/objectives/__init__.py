"""The training methods. `objective.name: mae` means the Objective defined in `mae.py`."""

import importlib
import sys
from pathlib import Path

from sslvit.errors import InputError, require, suggestion
from sslvit.objectives.base import Objective
from sslvit.runtime import plugins

_OWN = "An objective of your own is named as module.Class, for module.py in the current folder."


def available() -> dict[str, type[Objective]]:
    return plugins.discover(__name__, Objective)


def find(name: str) -> type[Objective]:
    if "." in name:
        return _import_objective(name)
    known = available()
    require(
        name in known,
        f"objective.name must be one of {', '.join(known)}, not {name!r}."
        f"{suggestion(name, known)} {_OWN}",
    )
    return known[name]


def _import_objective(name: str) -> type[Objective]:
    module_name, _, class_name = name.rpartition(".")
    require(
        all(part.isidentifier() for part in name.split(".")) and class_name != "py",
        f"Cannot read objective.name {name}. {_OWN}",
    )
    if str(Path.cwd()) not in sys.path:  # `python -m` puts it there; the sslvit script does not
        sys.path.append(str(Path.cwd()))
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # an import inside the user's module, whose traceback they need
        raise InputError(f"objective.name {name}: no module {error.name}. {_OWN}") from None
    known = {key: kind for key, kind in vars(module).items() if plugins.implements(kind, Objective)}
    require(
        class_name in known,
        f"objective.name {name}: {module.__file__} has no subclass of sslvit.Objective called "
        f"{class_name} that defines transform and forward.{suggestion(class_name, known)}",
    )
    return known[class_name]
