"""Self-supervised pretraining of vision transformers. Only `__all__` is public."""

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sslvit.errors import InputError, RunError

if TYPE_CHECKING:
    from sslvit.api.public import (
        Objective,
        adapt,
        audit,
        compare,
        distill,
        embed,
        export,
        fit,
        load,
        pack,
        predict,
        score_knn,
        score_probe,
        search,
        select,
        split,
        train,
    )

# Read when torch is imported. By default its idle threads spin for milliseconds, and on a busy
# machine they then keep the working ones from the cores.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
# Read at its first allocation. Large tensors then lie in huge pages, which are quicker to find.
if Path("/sys/kernel/mm/transparent_hugepage").exists():
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

__version__ = "0.2.0"
__all__ = [
    "InputError",
    "Objective",
    "RunError",
    "adapt",
    "audit",
    "compare",
    "distill",
    "embed",
    "export",
    "fit",
    "load",
    "pack",
    "predict",
    "score_knn",
    "score_probe",
    "search",
    "select",
    "split",
    "train",
]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `sslvit --help` must not.
    if name in __all__:
        return getattr(importlib.import_module("sslvit.api.public"), name)
    raise AttributeError(f"module 'sslvit' has no attribute {name!r}")
