"""Objectives, backbone families, image formats and tasks are each found by their file."""

import functools
import importlib
import inspect
import pkgutil
from typing import Any


@functools.cache
def discover(package: str, base: Any) -> dict[str, Any]:
    """The concrete subclass of `base` that each module of `package` defines, by module name."""
    found = {}
    for entry in pkgutil.iter_modules(importlib.import_module(package).__path__):
        module = importlib.import_module(f"{package}.{entry.name}")
        for value in vars(module).values():
            if implements(value, base) and value.__module__ == module.__name__:
                found[entry.name] = value
    return found


def implements(value: object, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base) and not inspect.isabstract(value)
