"""Runs contenders side by side.

Each lives in a process of its own, so none inherits another's allocator settings or memory. They
take turns, so that a slow spell of the machine falls on all of them.
"""

import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode
from work import DEVICE, Task, Work, allocator_of

Contender = Callable[[], Work]
_WARM_UP = 2
_work: Work  # in a contender's process


@dataclass
class Result:
    note: str = ""
    rates: list[float] = field(default_factory=list)  # images/s in each round
    gigabytes: float = 0.0
    operations: float = 0.0  # floating-point, in the matrix products for one image
    failure: Exception | None = None


def run(
    contenders: dict[str, Contender], task: Task, rounds: int, counted: str | None = None
) -> dict[str, Result]:
    """Only the `counted` one's result has its operations."""
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        process = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in contenders}
        results = {name: Result() for name in contenders}
        running = dict(process)

        def ask(name: str, question: Callable[..., Any], *arguments: object) -> Any:
            """One that fails, or lacks its package, drops out and leaves the others to it."""
            try:
                return running[name].submit(question, *arguments).result() if name in running else 0
            except Exception as error:
                results[name] = Result(f"did not run: {error!r}"[:200], failure=error)
                running.pop(name).shutdown()
                return 0

        for name, contender in contenders.items():
            os.environ.update(allocator_of(name))
            ask(name, _set_up, contender)
        for _, name in itertools.product(range(rounds), contenders):
            if seconds := ask(name, _turn, 2 * task.workers, task.steps):
                results[name].rates.append(task.steps * task.batch_size / seconds)
        for name in list(running):
            results[name].note = ask(name, _note) or results[name].note
            results[name].gigabytes = ask(name, _peak_bytes) / 1e9
        if counted:
            results[counted].operations = ask(counted, _operations) / task.batch_size
        return results


def matmul_rate(precision: str) -> float:
    """The best of several large products, in operations per second."""
    side = 8192 if DEVICE.type == "cuda" else 2048
    a = torch.randn(side, side, device=DEVICE).to(
        torch.bfloat16 if precision == "bf16" else torch.float32
    )
    return 2 * side**3 / min(timed(lambda: a @ a.T) for _ in range(20))


def timed(action: Callable[[], object], times: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(times):
        action()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def spread(values: list[float]) -> str:
    if not values:
        return ""
    digits = 2 if statistics.median(values) < 100 else 0
    return "{1:.{0}f} ({2:.{0}f}-{3:.{0}f})".format(
        digits, statistics.median(values), min(values), max(values)
    )


def _set_up(contender: Contender) -> None:
    global _work
    multiprocessing.set_start_method(None, force=True)  # data workers start as in a script
    _work = contender()
    _turn(_WARM_UP, 0)


def _turn(untimed: int, steps: int) -> float:
    timed(_work.step, untimed)  # uses up what was prefetched while idle
    seconds = timed(_work.step, steps)
    torch.cuda.empty_cache()  # the others need the room
    return seconds


def _note() -> str:
    return _work.note()


def _peak_bytes() -> int:
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated()
    # Not getrusage, whose peak a process inherits from its parent.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def _operations() -> int:
    _work.in_one_thread()
    onednn = {torch.ops.mkldnn._linear_pointwise: lambda x, w, *_, **__: 2 * x[0] * w[0] * w[1]}
    with FlopCounterMode(display=False, custom_mapping=onednn) as counter:
        _work.step()
    return counter.get_total_flops()
