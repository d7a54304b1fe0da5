"""Seeds, derived from the run's seed and a position so that no random state has to be saved."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch

_generator = ContextVar[torch.Generator | None]("generator", default=None)


def derive(*parts: int | str) -> int:
    """Return a 64-bit seed that depends on every part, the same on every platform and version."""
    text = "/".join(map(str, parts)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def seed_host(*parts: int | str) -> None:
    """Seed the global generators that torchvision's and timm's transforms draw from."""
    seed = derive(*parts)
    random.seed(seed)
    np.random.seed(seed >> 32)  # NumPy and torch share an algorithm: give each half of the seed
    torch.default_generator.manual_seed(seed)


def seed_all(*parts: int | str) -> None:
    """Seed the accelerator as well as the host, which is too slow to do for every sample."""
    torch.manual_seed(derive(*parts))
    seed_host(*parts)


@contextmanager
def own_generator(*parts: int | str) -> Iterator[None]:
    """Give this thread's `rand` the numbers that `seed_all` would, whatever other threads draw."""
    token = _generator.set(torch.Generator().manual_seed(derive(*parts)))
    try:
        yield
    finally:
        _generator.reset(token)


def rand(*shape: int, device: torch.device) -> torch.Tensor:
    """Draw as `torch.rand` does, but from the thread's own generator if it has one."""
    if torch.compiler.is_compiling():
        return torch.rand(shape, device=device)
    return torch.rand(shape, device=device, generator=_generator.get())
