"""Refuses weights and image sizes that do not fit an architecture."""

from collections.abc import Callable

from torch import Tensor, nn

from sslvit.errors import InputError, require, some_of


def load_strictly(net: nn.Module, given: dict[str, Tensor]) -> None:
    needed = net.state_dict()
    faults = {
        "Missing": sorted(needed.keys() - given.keys()),
        "Left over": sorted(given.keys() - needed.keys()),
        "Of the wrong shape": [
            n for n in needed if given.get(n, needed[n]).shape != needed[n].shape
        ],
    }
    found = [f"{fault}: {some_of(names)}." for fault, names in faults.items() if names]
    require(not found, " ".join(["The weights do not fit their architecture.", *found]))
    net.load_state_dict(given)


def check_side(side: int, works: Callable[[int], bool], why: str, cure: str = "") -> None:
    """Refuses an image side that does not work, naming the nearest that do."""
    if not works(side):
        smaller, larger = range(side, 0, -1), range(side, side + 4096)
        nearest = [next(filter(works, sides), None) for sides in (smaller, larger)]
        choices = " or ".join(str(choice) for choice in nearest if choice)
        raise InputError(f"An image size of {side} {why}. Use {choices}{cure}.")
