"""Finds the grid of patches in what any timm model's `forward_features` returns."""

from typing import Any, NamedTuple

from torch import Tensor

from sslvit.backbones.spec import Size


class LastMap(NamedTuple):
    grid: Size
    prefix: int  # tokens before the patches
    width: int


def tokens_of(net: Any, features: Any) -> Tensor:  # [B, P + L, width]
    """From NCHW, NHWC or NLC. Of a model with several branches, the last."""
    x = features if isinstance(features, Tensor) else features[-1]
    if x.ndim == 3:
        return x
    return x.flatten(1, 2) if _channels_last(net) else x.flatten(2).mT


def find(net: Any, features: Any, size: Size) -> LastMap | None:
    """For images of that size. None if the model shows no map of them."""
    x = features if isinstance(features, Tensor) else features[-1]
    _, count, width = tokens_of(net, x).shape
    if x.ndim == 4:
        rows, columns = x.shape[1:3] if _channels_last(net) else x.shape[2:]
        return LastMap((rows, columns), 0, width)

    def misfit(found: LastMap) -> int:
        return abs(found.grid[0] * size[1] - found.grid[1] * size[0])

    # Tokens do not show their rows, so take the grid that has the image's shape.
    prefixes = [net.num_prefix_tokens] if hasattr(net, "num_prefix_tokens") else [0, 1]
    maps = [
        LastMap((rows, (count - prefix) // rows), prefix, width)
        for prefix in prefixes
        for rows in range(1, count - prefix + 1)
        if (count - prefix) % rows == 0 and count > 2  # PiT shows only its class tokens
    ]
    best = min(maps, key=misfit, default=None)
    return best if best and misfit(best) < sum(size) else None  # each side may be rounded


def _channels_last(net: Any) -> bool:
    return getattr(net, "output_fmt", None) == "NHWC"
