"""Turns the libraries' words for a machine's failures into messages that name the cure."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from sslvit.errors import RunError

_IN_TRAINING = (
    "Lower train.micro_batch_size, or set train.gradient_checkpointing=true or train.fsdp=true."
)
_CAUSES = {
    r"DataLoader worker \(pid|unable to (allocate|write to file|open) .*(shared memory|torch_)": (
        "A loader process died, usually for lack of memory or of room in /dev/shm. "
        "Lower data.workers or --workers."
    ),
    r"connectFullMesh|Unable to find address for": (
        "The machines of this run cannot reach each other by their host names. Name the network "
        "interface that joins them in GLOO_SOCKET_IFNAME."
    ),
    r"Connection (closed|reset) by peer|Timed out waiting|NCCL|[Gg]loo": (
        "Lost contact with another process of this run. Its own output should say why."
    ),
}


@contextmanager
def explained(for_memory: str = _IN_TRAINING) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        text = "out of memory" if isinstance(error, MemoryError) else str(error)
        causes = {"out of memory|can't allocate memory": f"Out of memory. {for_memory}"} | _CAUSES
        cause = next((cause for sign, cause in causes.items() if re.search(sign, text)), None)
        if cause is None:
            raise
        raise RunError(f"{cause}\n({text.strip()[:2000]})") from None
