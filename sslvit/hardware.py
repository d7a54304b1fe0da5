"""What this machine is good at: threads, precision, memory and compilation."""

import ctypes
import importlib.util
import os
import platform
import shutil
import sysconfig
from pathlib import Path
from typing import Literal

import joblib
import psutil
import torch

from sslvit.errors import require

Precision = Literal["auto", "fp32", "bf16", "fp16"]
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def processes_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def cores(physical: bool = False) -> int:
    """This process's share of the cores that affinity and container limits leave."""
    return max(1, joblib.cpu_count(only_physical_cores=physical) // processes_here())


def use_threads(threads: int | None = None) -> None:
    """Undoes the launchers' default of one thread. Any other OMP_NUM_THREADS is kept."""
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ or "LOCAL_RANK" in os.environ
    if threads is not None:
        torch.set_num_threads(threads)
    elif launched and os.environ.get("OMP_NUM_THREADS", "1") == "1":
        torch.set_num_threads(cores(physical=True))


def keep_freed_memory() -> None:
    """Stops glibc from handing each step's activations back, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(mmap_max, 0)


def default_workers(device: torch.device) -> int:
    # On a CPU, loading is a few percent of a step, and a worker takes a core from the model.
    return cores() // 8 if device.type == "cpu" else min(max(cores() - 1, 1), 16)


def memory(device: torch.device) -> int:
    """Bytes this process may count on. Not free memory: a restart must get the same answer."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    total, container = psutil.virtual_memory().total, Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (limit := container.read_text().strip()).isdigit():
        total = min(total, int(limit))
    return total // (2 * processes_here())


def choose_precision(asked: str, device: torch.device) -> str:
    require(
        asked == "auto" or asked in _DTYPES,
        f"Unknown precision {asked}. Use auto, fp32, bf16 or fp16.",
    )
    require(
        asked != "fp16" or device.type != "cpu",
        "Precision fp16 needs a GPU. On a CPU use auto, bf16 or fp32.",
    )
    if asked != "auto":
        return asked
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # Emulated bf16 runs at half the speed of fp32.
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "fp32"


def autocast(device: torch.device, precision: str) -> torch.autocast:
    enabled = precision != "fp32"
    return torch.autocast(device.type, _DTYPES[precision] if enabled else None, enabled)


def can_compile(device: torch.device) -> bool:
    """Whether the tools that torch.compile calls are installed."""
    headers = (Path(sysconfig.get_path("include")) / "Python.h").exists()
    if device.type == "cuda":
        compiler = shutil.which(os.environ.get("CC", "gcc"))
        return bool(headers and compiler and importlib.util.find_spec("triton"))
    return bool(device.type == "cpu" and headers and shutil.which(os.environ.get("CXX", "g++")))
