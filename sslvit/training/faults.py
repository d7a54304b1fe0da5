"""Turns the libraries' words for a machine's failures into messages that name the cure."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from sslvit.errors import RunError

_KEPT = "The last checkpoint is whole: run the command again to resume."
_CAUSES = {
    r"out of memory|can't allocate memory": (
        "Out of memory. Lower train.micro_batch_size, or set train.gradient_checkpointing=true "
        "or train.fsdp=true."
    ),
    r"DataLoader worker|unable to (allocate|write to file|open) .*(shared memory|torch_)": (
        "A loader process died, usually for lack of memory or of room in /dev/shm. "
        "Lower data.workers."
    ),
    r"Connection (closed|reset) by peer|Timed out waiting|NCCL|[Gg]loo": (
        "Lost contact with another process of this run. Its own output should say why."
    ),
}


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        text = "out of memory" if isinstance(error, MemoryError) else str(error)
        cause = next((cause for sign, cause in _CAUSES.items() if re.search(sign, text)), None)
        if cause is None:
            raise
        raise RunError(f"{cause} {_KEPT}\n({text.strip().splitlines()[0][:300]})") from None
