"""What a contender is given, and what it hands back."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def allocator_of(who: str) -> dict[str, str]:
    """For a new process's environment. Importing sslvit would change a peer's allocator too."""
    return {"THP_MEM_ALLOC_ENABLE": "0" if who.startswith("peer") else "1"}


def warm_cosine(seconds: float, warmup: float = 0.1) -> Iterator[float]:
    """Yield each step's share of the peak learning rate, until the time is up."""
    began = time.perf_counter()
    while (progress := (time.perf_counter() - began) / seconds) < 1:
        cosine = (1 + math.cos(math.pi * (progress - warmup) / (1 - warmup))) / 2
        yield progress / warmup if progress < warmup else cosine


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
    in_one_thread: Callable[[], object] = str  # before a step is watched, as only one thread can be
