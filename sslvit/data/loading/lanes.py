"""How many shards are read side by side."""

from sslvit.data.sources.source import Source
from sslvit.runtime.console import say, warn

LANES = 128


def choose_lanes(source: Source, asked: int | None, batch_size: int, nodes: int) -> int:
    """Each lane needs room in its node's cache for the shard it reads and for the next."""
    at_once = source.shards_at_once()
    if at_once is None:
        return asked or LANES
    most = max(1, at_once // 2)
    if asked is None and most * nodes < LANES:
        # If the lanes divide the batch, no lane is ever shared between two nodes.
        fitting = (n * nodes for n in range(most, 0, -1) if batch_size % (n * nodes) == 0)
        asked = next(fitting, most * nodes)
        say(f"The cache holds {at_once} shards, so {asked} are read side by side (data.lanes).")
    elif (asked or LANES) > max(1, at_once) * nodes:
        warn(
            f"{asked} lanes need more than the {at_once} shards that the cache holds, so shards "
            "will be fetched again and again. Raise SSLVIT_CACHE_GB."
        )
    return asked or LANES
