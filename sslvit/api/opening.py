"""The arguments that the public functions share: what they mean, and opening what they name."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import reconfigure, with_spec
from sslvit.backbones.spec import BackboneSpec, height_and_width
from sslvit.data.labels.attach import with_labels
from sslvit.data.labels.options import LabelKeywords, LabelOptions
from sslvit.data.sources.opening import LISTING, Data, open_data
from sslvit.data.sources.source import Source
from sslvit.errors import require
from sslvit.evaluation import labels
from sslvit.evaluation.eval_split import EvalSplit
from sslvit.features.extraction import SMALLER_JOB, Extractor
from sslvit.interchange.hints import Hints
from sslvit.interchange.load import load_backbone
from sslvit.runtime import distributed, faults, hardware

PRETRAINED = "facebook/dinov2-small"
ImageSize = int | str | tuple[int, int] | None  # 224, "224x320" or (224, 320)
F = TypeVar("F", bound=Callable)

_ARGUMENTS = {
    "model": "A run, a checkpoint, a model folder or a hub name.",
    "data": "A packed folder, WebDataset tars, a folder of images, or a list of image files.",
    "train": "The labelled images to fit to, in any form that `embed` takes.",
    "labelled": "A few labelled images, which score the models and are never trained on.",
    "val": "Other labelled images to score. Without them, the labels are cross-validated.",
    "labels": "A table of file names and labels, or a list of tables, for all of the datasets.",
    "masks": "A folder of masks, named after the images; a COCO file; or a list of either.",
    "task": '"class", "tags", "regression" or "segmentation", where the labels do not tell.',
    "file_column": "The table's column of file names, by title or by number from 1.",
    "label_column": 'Its column of labels; "a,b,c" or "a:c" for several; or "none".',
    "group_column": 'Its column of the patient, slide or scene, kept whole in splits; or "none".',
    "multi_label": "True for several tags an image, False for one class.",
    "ignore_label": 'The value or "#rrggbb" colour in masks that is neither learned nor scored.',
    "mask_orientation": '"upright", or "stored" if masks precede a photo\'s EXIF rotation.',
    "report": "An HTML file that gets each class's score, and the worst mistakes as pictures.",
    "label_fraction": "The share of each class of `train` to use, above 0 and at most 1.",
    "metric": 'For one class per image, "top1" or "balanced". By default the class sizes decide.',
    "keep_leaks": "Whether to score val images that copy a training image or share its group.",
    "seed": "Decides which labels are used or held out, and seeds any training.",
    "minutes": "The budget for all of the work, scoring included.",
    "image_size": 'Pixels, as 224, "224x320" or (224, 320). By default the model\'s own.',
    "crop": "Whether the model sees its centre crop, as in papers, rather than the whole image.",
    "pool": 'Either "cls", the class token, or "mean" of the patches. By default the model\'s own.',
    "bands": "The bands of the images to use, in order and counted from 1.",
    "precision": 'Of the forward pass: "auto", "fp32", "bf16" or "fp16".',
    "workers": "The number of loader processes. By default the cores decide.",
}


def with_shared_arguments(function: F) -> F:
    """Add the shared arguments that a function takes to the `Args` that end its docstring."""
    text = inspect.getdoc(function) or ""
    text += "" if "\nArgs:" in text else "\n\nArgs:"
    names = list(inspect.signature(function).parameters)
    if names[-1] == "label_options":
        names[-1:] = LabelKeywords.__annotations__
    shared = [name for name in names if f" {name}: " not in text]
    function.__doc__ = text + "".join(f"\n    {n}: {_ARGUMENTS.get(n, '')}" for n in shared)
    return function


def open_model(
    model: str | Path, image_size: ImageSize, pool: str | None, resize: bool = True
) -> Backbone:
    """Load a model. Without `resize`, the size is a hint for weights that store none."""
    require(pool in (None, "cls", "mean"), f"Unknown pooling {pool}. Use cls or mean.")
    size = None if image_size is None else height_and_width(image_size)
    changes = {"image_size": size} if size and resize else {}
    backbone = load_backbone(model, Hints(wanted_size=size), **changes)
    return (
        backbone if backbone.spec.pool.startswith(pool or "") else reconfigure(backbone, pool=pool)
    )


@contextmanager
def start_ranks(precision: str, workers: int | None) -> Iterator[Extractor]:
    """Yield the extractor to a block that opens models and data, then wait for all ranks."""
    require((workers or 0) >= 0, "The number of workers must be 0 or more.")
    with faults.explained(SMALLER_JOB):
        world = distributed.start()
        chosen = hardware.choose_precision(precision, world.device)
        falls_back = hardware.may_fall_back(precision, chosen)
        yield Extractor(world, chosen, workers, cached=True, falls_back=falls_back)
        distributed.wait_for_data()


def fit_input(
    backbone: Backbone,
    rule: Callable[..., BackboneSpec],
    source: Source,
    bands: Sequence[int] | None,
    whole: bool = False,
) -> Backbone:
    """Make a model read a dataset by one of the rules in `fitting`."""
    spec = backbone.spec.seen_whole() if whole else backbone.spec
    return with_spec(backbone, rule(spec, source, tuple(bands) if bands else None))


def as_options(keywords: LabelKeywords) -> LabelOptions:
    given: Any = keywords  # `LabelOptions` says `str` for the sake of configs, and takes a Path
    return LabelOptions(**given)


def open_split(
    train: Source,
    val: Data | None,
    keywords: LabelKeywords,
    seed: int,
    metric: str | None,
    fraction: float = 1.0,
    listing: int = LISTING,
) -> EvalSplit:
    """Open the labels of a command. Without `val`, it cross-validates."""
    sources = [train] if val is None else [train, open_data(val, "--val", listing)]
    train, *others = with_labels(sources, as_options(keywords))
    if others:
        split = EvalSplit(*labels.match(train, others[0], seed, metric), fraction, whole=train)
    else:
        split = EvalSplit(labels.labelled(train, seed, metric), None, fraction, whole=train)
    if metric is None:
        labels.report_metric(split.train.task, "add --metric top1")
    return split
