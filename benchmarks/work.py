"""What a contender is given, and what it hands back."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def allocator_of(who: str) -> dict[str, str]:
    """For a new process's environment. Importing sslvit would change a peer's allocator too."""
    return {"THP_MEM_ALLOC_ENABLE": "0" if who.startswith("peer") else "1"}


@dataclass(frozen=True)
class Task:
    photos: Path  # a packed set
    batch_size: int
    precision: str
    workers: int
    steps: int  # in a timed turn


@dataclass(frozen=True)
class Work:
    step: Callable[[], object]  # one batch
    note: Callable[[], str] = str  # asked after the last turn
