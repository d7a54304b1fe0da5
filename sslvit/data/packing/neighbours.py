"""Groups the tiles or frames of a lone file, so that a split keeps neighbours on one side."""

import math
from collections.abc import Sequence
from typing import NamedTuple

# Enough groups for five even folds, and so few that most neighbours stay together.
_BLOCKS, _RUNS = 25, 10
_LEAST_GROUPS = 4


class Place(NamedTuple):
    """Where a tile lies in its file."""

    frame: int  # from 1
    y: int  # of its first row, in pixels
    x: int


def group_of_frame(file: str, frame: int, frames: int) -> str:
    """Name the run of consecutive frames that this one is in. Frames count from 1."""
    length = max(math.ceil(frames / _RUNS), 2 if frames >= 2 * _LEAST_GROUPS else 1)
    return f"{file}#frame={frame - (frame - 1) % length}"


def groups_of_tiles(file: str, places: Sequence[Place], side: int) -> list[str]:
    """Name the block of neighbours that each tile is in. Tiles that overlap share one.

    A block reaches through all frames, since those show the same things in the same place.
    """
    # A last tile that was moved back to be whole starts in the cell of the one that it overlaps.
    cells = [(place.y // side, place.x // side) for place in places]
    distinct = set(cells)

    def count(width: int) -> int:
        return len({(row // width, column // width) for row, column in distinct})

    frames = max((place.frame for place in places), default=1)
    if count(1) < min(_LEAST_GROUPS, frames):
        return [group_of_frame(file, place.frame, frames) for place in places]
    width = 2 if count(2) >= _LEAST_GROUPS else 1
    while count(width + 1) >= _BLOCKS:
        width += 1
    step = width * side
    return [f"{file}#y={row // width * step},x={column // width * step}" for row, column in cells]
