"""The arguments and flags that several commands share. Each flag is declared once."""

import atexit
import functools
import gc
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from sslvit.data.labels.options import LabelKeywords
from sslvit.errors import InputError, require
from sslvit.runtime.console import warn

Command = Callable[..., None]

PRETRAINED = "facebook/dinov2-small"
_DATA = "A packed folder, WebDataset tars, a folder of images or one image."
Model = Annotated[
    str, Argument(metavar="MODEL", help="A run, a checkpoint, a model folder or a hub name.")
]
Data = Annotated[str, Argument(metavar="DATA", help=_DATA)]
Train = Annotated[str, Option(metavar="DATA", help=f"Labelled images to learn from. {_DATA}")]
JsonFile = Annotated[Path | None, Option(metavar="FILE", help="Also write the score here.")]

# By keyword: the type, the default, the placeholder in --help, and the help.
_FLAGS: dict[str, tuple[Any, Any, str | None, str]] = {
    "labelled": (str, None, "DATA", "A few labelled images. Never trained on."),
    "val": (str, None, "DATA", "Labelled images to score.  [default: cross-validate]"),
    "labels": (list[str], None, "FILE", "A table of file names and labels. It may repeat."),
    "masks": (list[str], None, "DIR|FILE", "Masks named after the images, or COCO. It may repeat."),
    "task": (
        str,
        None,
        "TASK",
        "class, tags, regression or segmentation.  [default: by the labels]",
    ),
    "file_column": (str, None, "NAME", "Title or number of the table's column of file names."),
    "label_column": (str, None, "NAME", "The label column; a,b,c for several; or none."),
    "group_column": (str, None, "NAME", "The patient, slide or scene column; or none."),
    "multi_label": (bool | None, None, None, "Whether an image may have several tags."),
    "ignore_label": (str, None, "N", "The value or #rrggbb of no class in the masks."),
    "mask_orientation": (str, None, "HOW", "upright, or stored: before a photo's EXIF rotation."),
    "label_fraction": (float, 1.0, "SHARE", "Use only this share of each class of --train."),
    "metric": (str, None, "NAME", "top1 or balanced.  [default: balanced, if a class is rare]"),
    "keep_leaks": (bool, False, None, "Score val images that copy train images or share a group."),
    "seed": (int, 0, "N", "Decides which labels are used or held out, and seeds any training."),
    "minutes": (float, 20, "N", "The whole time budget, scoring included."),
    "image_size": (str, None, "N|HxW", "Use this size; positions are resized to fit."),
    "crop": (bool, False, None, "See the model's centre crop, as papers do, not the whole image."),
    "pool": (Literal["cls", "mean"], None, None, "Class token or mean patch.  [default: its own]"),
    "bands": (str, None, "4,3,2", "The bands to use, in order, counted from 1."),
    "precision": (Literal["auto", "fp32", "bf16", "fp16"], "auto", None, "Of the forward pass."),
    "workers": (int, None, "N", "Loader processes.  [default: by the cores]"),
}
MODEL_FLAGS = "image_size", "bands", "precision", "workers"
LABEL_FLAGS = tuple(LabelKeywords.__annotations__)


def with_flags(*names: str) -> Callable[[Command], Command]:
    """Give a command those shared flags, which reach it as its `**flags`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def parsed(**given: Any) -> None:
            command(**given | ({"bands": _parse_bands(given["bands"])} if "bands" in given else {}))

        *own, _ = inspect.signature(command).parameters.values()
        parameters = [*own, *map(_parameter, names)]
        parsed.__dict__["__signature__"] = inspect.Signature(parameters)
        parsed.__annotations__ = {each.name: each.annotation for each in parameters}
        return parsed

    return decorate


def default_report_path(path: Path) -> Path | None:
    """Return the place for a report that nobody asked for, or None if that is not free."""
    from sslvit.runtime import outputs

    try:
        outputs.check(path, outputs.REPORT)
    except InputError as error:
        warn(f"No report is written: {error} Or name a place with --report.")
        return None
    return path


def _parameter(name: str) -> inspect.Parameter:
    kind, default, metavar, text = _FLAGS[name]
    flag = [f"--{name.replace('_', '-')}"] * (default is False)  # with no --no-... beside it
    annotation = Annotated[kind, Option(*flag, metavar=metavar, help=text)]  # type: ignore[valid-type]
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, keyword, default=default, annotation=annotation)


def _parse_bands(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    numbers = re.split(r"[,;\s]+", text.strip("[]() "))
    require(all(map(str.isdecimal, numbers)), f"--bands takes numbers such as 4,3,2, not {text!r}.")
    return tuple(map(int, numbers))


@contextmanager
def quick_imports() -> Iterator[None]:
    """Hide what the block imports from the garbage collector, which would spend a second on it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@atexit.register
def _let_triton_be_collected() -> None:
    """Its bindings would otherwise print a page of leaks as the process ends."""
    if "triton" in sys.modules:
        gc.unfreeze()
