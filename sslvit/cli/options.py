"""The arguments and flags that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from sslvit.errors import require

DATA_HELP = "A packed folder, WebDataset tars, a folder of images or one image."
Model = Annotated[
    str, Argument(metavar="MODEL", help="A run, a checkpoint, a model folder or a hub name.")
]
Data = Annotated[str, Argument(metavar="DATA", help=DATA_HELP)]
NewFolder = Annotated[Path, Argument(metavar="OUT", help="A new folder.")]
ImageSize = Annotated[
    str | None, Option(metavar="N|HxW", help="Use this size; positions are resized to fit.")
]
Pool = Annotated[
    Literal["cls", "mean"] | None,
    Option(help="Class token or mean of the patches.  [default: the model's]"),
]
Precision = Annotated[Literal["auto", "fp32", "bf16", "fp16"], Option(help="Of the forward pass.")]
Bands = Annotated[
    str | None, Option(metavar="4,3,2", help="The bands to use, in order, counted from 1.")
]
Metric = Annotated[
    str | None,
    Option(metavar="NAME", help="top1 or balanced.  [default: balanced, if some classes are rare]"),
]
KeepLeaks = Annotated[
    bool,
    Option("--keep-leaks", help="Score val images that copy, or share a group with, train images."),
]
Workers = Annotated[int | None, Option(help="Loader processes.  [default: by the cores]")]


def bands_of(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    numbers = re.split(r"[,;\s]+", text.strip("[]() "))
    require(all(map(str.isdecimal, numbers)), f"--bands takes numbers such as 4,3,2, not {text!r}.")
    return tuple(map(int, numbers))
