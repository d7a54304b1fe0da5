"""Discovery of objectives, backbone families, image formats and tasks: one class in each file."""

import functools
import importlib
import inspect
import pkgutil
from typing import Any


@functools.cache
def discover(package: str, base: Any) -> dict[str, Any]:
    """Return the concrete subclass of `base` that each module of `package` defines, by its name."""
    classes = {}
    for entry in pkgutil.iter_modules(importlib.import_module(package).__path__):
        module = importlib.import_module(f"{package}.{entry.name}")
        for value in vars(module).values():
            is_own = isinstance(value, type) and value.__module__ == module.__name__
            if not (is_own and issubclass(value, base)):
                continue
            if not inspect.isabstract(value):
                classes[entry.name] = value
            elif entry.name != "base":
                lacking = ", ".join(sorted(vars(value)["__abstractmethods__"]))
                raise TypeError(f"{value.__name__} in {module.__name__} must define {lacking}.")
    return classes


def implements(value: object, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base) and not inspect.isabstract(value)
