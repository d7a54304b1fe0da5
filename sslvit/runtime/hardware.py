"""This machine's GPUs, cores and memory, and the precision that suits them."""

import ctypes
import os
import platform
import re
from pathlib import Path
from typing import Literal

import joblib
import psutil
import torch

from sslvit.errors import InputError, require
from sslvit.runtime import cards, launcher

Precision = Literal["auto", "fp32", "bf16", "fp16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def processes_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def node() -> tuple[int, int]:
    """Return this machine's index among the run's machines, and their number."""
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    return rank // processes_here(), max(1, ranks // processes_here())


def cores(physical: bool = False) -> int:
    """Count this process's share of the cores that affinity and container limits leave."""
    count = joblib.cpu_count(only_physical_cores=physical)
    if launcher.pins_cores():  # then these are one socket's, which only some of the ranks share
        return max(1, min(count, psutil.cpu_count(logical=not physical) // processes_here()))
    return max(1, count // processes_here())


def check_cards() -> None:
    """Refuse NVIDIA cards that this PyTorch cannot use, rather than go on without them."""
    if torch.version.hip or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    if torch.cuda.is_available():
        capability = torch.cuda.get_device_capability()
        if _has_kernels(capability):
            return
        fault = "has no kernels for this GPU's compute capability, {}.{}".format(*capability)
    elif torch.version.cuda and torch.cuda.device_count():
        fault = f"cannot start CUDA {torch.version.cuda} with this machine's NVIDIA driver"
    elif not torch.version.cuda and cards.installed():
        fault = "was built without CUDA, and this machine has an NVIDIA GPU"
    else:
        return
    raise InputError(
        f"PyTorch {torch.__version__} {fault}. {cards.install_advice()}\n"
        "To use the CPU instead, put CUDA_VISIBLE_DEVICES= before the command."
    )


def _has_kernels(capability: tuple[int, int]) -> bool:
    # Machine code (`sm_80`) serves its own major version; PTX (`compute_80`) all later ones.
    for kind, major, minor in re.findall(r"(\w+)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list())):
        built = int(major), int(minor)
        if built <= capability and (kind == "compute" or built[0] == capability[0]):
            return True
    return False


def use_threads(threads: int | None = None) -> None:
    """Set torch's threads, or undo a launcher's default of one. A user's OMP_NUM_THREADS stays."""
    if threads is not None:
        torch.set_num_threads(threads)
    elif launcher.left_one_thread():
        torch.set_num_threads(cores(physical=True))


def keep_freed_memory(most: int = -1) -> None:
    """Make glibc keep `most` freed bytes (-1 for all), rather than page them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_max = -1, -2, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, most)
        libc.mallopt(mmap_max, 0)
        if most < 0:  # other threads have heaps of this size, which only such a pad keeps
            libc.mallopt(top_pad, 64 << 20)


def default_workers(device: torch.device) -> int:
    # On a CPU, loading is a few percent of a step, and a worker takes a core from the model.
    return cores() // 8 if device.type == "cpu" else max(cores() - 1, 1)


def memory(device: torch.device) -> int:
    """Return the bytes that this process may count on."""
    # Total and not free memory, because a restart must get the same answer.
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    total, container = psutil.virtual_memory().total, Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (limit := container.read_text().strip()).isdigit():
        total = min(total, int(limit))
    return total // (2 * processes_here())


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a host tensor to the device, on CUDA without waiting for the copy.

    Elsewhere a copy that does not block may read its source after that has been freed.
    """
    return tensor.to(device, non_blocking=device.type == "cuda")


def choose_precision(asked: str, device: torch.device) -> str:
    if asked == "auto":
        asked = launcher.precision() or "auto"
    require(asked in ("auto", *DTYPES), f"Unknown precision {asked}. Use auto, fp32, bf16 or fp16.")
    require(
        asked != "fp16" or device.type != "cpu",
        "Precision fp16 needs a GPU. On a CPU use bf16 or fp32, also in Accelerate's "
        "mixed_precision.",
    )
    if asked != "auto":
        return asked
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if device.type == "cpu" and cpu_has_bf16() else "fp32"


def may_fall_back(asked: str, chosen: str) -> bool:
    """Return whether nobody asked for fp16, so that fp32 may replace it where it overflows."""
    return chosen == "fp16" and asked == "auto" and not launcher.precision()


def cpu_has_bf16() -> bool:
    """Return whether the CPU has native bf16. Emulated, that runs at half the speed of fp32."""
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def autocast(device: torch.device, precision: str, cache: bool = True) -> torch.autocast:
    enabled = precision != "fp32"
    return torch.autocast(device.type, DTYPES[precision] if enabled else None, enabled, cache)
