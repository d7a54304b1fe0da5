"""Hints after a file's name, as in `file.pth#heads=12`, for what bare tensors do not show."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from sslvit.backbones.spec import PositionResize, Size, height_and_width
from sslvit.errors import require, suggestion

STATS: dict[str, tuple[tuple[float, ...], ...]] = {  # mean and standard deviation
    "imagenet": (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD),
    "half": ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    "sat493m": ((0.430, 0.411, 0.296), (0.213, 0.156, 0.143)),
}
_FORMS = {
    "heads": ("[1-9][0-9]*", "a number"),
    "size": (".+", "N or HxW"),
    "network": (".*", "a name"),
    "pool": ("cls|mean", "cls or mean"),
    "skip": (r"[^+]+(\+[^+]+)*", "names joined by +"),
    "stats": ("|".join(STATS), " or ".join(STATS)),
    "resize": ("bicubic|offset|antialias|geometric", "bicubic, offset, antialias or geometric"),
}


@dataclass(frozen=True)
class Hints:
    heads: int | None = None
    size: Size | None = None  # in pixels, of the images that the positions are for
    network: str | None = None
    pool: str | None = None
    skip: tuple[str, ...] = ()  # modules that are not loaded
    stats: str | None = None
    resize: PositionResize | None = None
    # From a config or a flag, which may describe another model:
    width: int | None = None  # the one that `heads` is meant for
    wanted_size: Size | None = None  # taken for `size` if it fits


def split(model: str | Path) -> tuple[str, str]:
    """Split a MODEL into its name and what follows its `#`, unless the whole names a file."""
    name, _, suffix = str(model).rpartition("#")
    whole, before = map(os.path.exists, map(os.path.expanduser, (str(model), name)))  # never raise
    if name and not whole and (before or re.match(r"\w+=", suffix)):
        return name, suffix
    return str(model), ""


def parse(suffix: str, known: Hints) -> Hints:
    """Return `known` updated by the `key=value` pairs of `suffix`."""
    given: dict[str, Any] = {}
    for part in suffix.split(",") if suffix else ():
        key, _, value = map(str.strip, part.partition("="))
        require(
            key in _FORMS,
            f"After the #, {key!r} is unknown.{suggestion(key, _FORMS)} Set {', '.join(_FORMS)}, "
            "as in file.pth#heads=12,size=32x48.",
        )
        pattern, form = _FORMS[key]
        require(re.fullmatch(pattern, value), f"After the #, {key} is {form}, not {value!r}.")
        given[key] = height_and_width(value) if key == "size" else value
    if "skip" in given:
        given["skip"] = tuple(given["skip"].split("+"))
    if "heads" in given:
        given |= {"heads": int(given["heads"]), "width": None}
    return replace(known, **given)
