"""Runs code on a real GPU if there is one, and else on a simulated card in a process of its own.

The simulator is no part of the project. It runs CUDA's autocast, GradScaler and device checks over
host memory, and counts the host's waits.
"""

import multiprocessing
import os
import runpy
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from ranks import FORKS, Ranks, settle
from support import ON_CPU, ROOT, launch, unavailable

REAL = torch.cuda.is_available()
SIMULATOR = ROOT.parent / "shared" / "tools" / "simulated_cuda.py"
real_only = pytest.mark.skipif(not REAL, reason="needs a real GPU")
_simulator = {}


def require_a_card():
    if not (REAL or SIMULATOR.exists()):
        unavailable(f"needs a CUDA GPU, or the simulated one in {SIMULATOR}")


def simulate(nccl=False):
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    with mock.patch.multiple("torch.utils._pytree", tree_map=_map, tree_leaves=_leaves):
        _simulator.update(runpy.run_path(str(SIMULATOR)))
    _simulator["install"]()
    torch.backends.cudnn.enabled = False  # whose BatchNorm has no kernel for the host
    if nccl:
        _simulator["pretend_nccl"]()


def _map(function, tree):
    """For an operator's arguments. With torch's general one, simulating takes twice as long."""
    if type(tree) in (tuple, list):
        return type(tree)([_map(function, each) for each in tree])
    if type(tree) is dict:
        return {key: _map(function, each) for key, each in tree.items()}
    return function(tree)


def _leaves(tree):
    found = []
    _map(found.append, tree)
    return found


def on_gpu(job, *arguments):
    require_a_card()
    if REAL:
        return job(*arguments)
    return _elsewhere(FORKS, dict(os.environ), True, job, arguments)


def on_cpu(job, *arguments):
    if not REAL:
        return job(*arguments)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ON_CPU.items():
            patch.setenv(name, value)
        return _elsewhere(multiprocessing.get_context("spawn"), {}, False, job, arguments)


def on_two_gpus(command, *words, prelude=""):
    """Returns what they printed."""
    require_a_card()
    if not REAL:
        return simulated_ranks(command, *words, prelude=prelude).end()
    if torch.cuda.device_count() < 2 or prelude:
        pytest.skip("needs two simulated cards" if prelude else "needs two GPUs")
    return launch(2, "sslvit", command, *words, env={}).stdout


def simulated_ranks(*words, prelude=""):
    return Ranks(2, *words, prelude=f"import gpu; gpu.simulate(nccl=True)\n{prelude}")


@contextmanager
def no_waiting():
    """Fails if the host waits for the device inside."""
    if REAL:
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    else:
        before = waits()
        yield
        assert not waits() - before, waits() - before


def waits():
    """So far, by source line. Only the simulator counts them."""
    noted = _simulator["syncs"].items()  # it also notes fp64 tensors, which are no wait
    return Counter({place: count for place, count in noted if place[1] != "float64"})


def _elsewhere(context, environment, simulated, job, arguments):
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_run, environment, simulated, job, arguments).result()


def _run(environment, simulated, job, arguments):
    settle(environment)
    if simulated:
        simulate()
    return job(*arguments)
