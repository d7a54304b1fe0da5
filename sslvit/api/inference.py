"""Applying a model to images."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ImageFile import ImageFile
from torch import Tensor, nn
from torchvision.transforms.functional import normalize

from sslvit import tasks
from sslvit.api.opening import (
    ImageSize,
    as_options,
    fit_input,
    open_model,
    start_ranks,
    with_shared_arguments,
)
from sslvit.backbones.build import reconfigure
from sslvit.backbones.preprocessing import evaluation_view
from sslvit.backbones.spec import BackboneSpec
from sslvit.data.images.decoder import Decoder
from sslvit.data.images.files import read_file
from sslvit.data.images.raster import Raster
from sslvit.data.images.reading import open_image
from sslvit.data.labels.attach import with_labels
from sslvit.data.labels.options import LabelKeywords
from sslvit.data.sources.large_scenes import Excerpts
from sslvit.data.sources.opening import Data, open_data
from sslvit.data.sources.source import Source
from sslvit.data.targets import UNLABELLED
from sslvit.errors import InputError, require
from sslvit.evaluation import labels, pictures
from sslvit.evaluation.labels import Labelled
from sslvit.evaluation.output_files import Patches
from sslvit.evaluation.predictions import MaskPredictor, Prediction, Predictor
from sslvit.features import embedding, fitting
from sslvit.runtime import faults, outputs
from sslvit.runtime.console import is_main, say
from sslvit.tasks.base import CategoricalTask


@faults.explained_paths()
@with_shared_arguments
def load(
    model: str | Path,
    *,
    data: Data | None = None,
    image_size: ImageSize = None,
    pool: str | None = None,
    bands: Sequence[int] | None = None,
) -> tuple[nn.Module, Callable[..., Tensor]]:
    """Return a plain timm module in eval mode that gives pooled features, and its transform.

    Args:
        data: A dataset, whose bands and scale the transform then has, as in `embed`.
    """
    backbone = reconfigure(open_model(model, image_size, pool), classes=())
    spec, chosen = backbone.spec, tuple(bands) if bands else None
    if data is not None:
        spec = fitting.for_embedding(spec, open_data(data), chosen)
    return backbone.to_timm(), _Transform(spec, chosen, is_fitted=data is not None)


@dataclass(frozen=True)
class _Transform:
    spec: BackboneSpec
    bands: tuple[int, ...] | None
    is_fitted: bool  # to a dataset, and then not to each image

    def __call__(self, image: Image.Image | NDArray[Any] | str | Path) -> Tensor:
        """Normalise a PIL image, an array of a file's own values or a file, as [C, H, W]."""
        read = _opened(image)
        spec = self.spec if self.is_fitted else fitting.for_image(self.spec, read, self.bands)
        view = evaluation_view(spec)(Decoder(**spec.decoding()).convert(read))
        return normalize(view / 255, list(spec.mean), list(spec.std))


def _opened(image: Image.Image | NDArray[Any] | str | Path) -> Image.Image | Raster:
    if isinstance(image, np.ndarray):
        return Raster.of_array(image).simplified()
    # Pillow would drop further bands and bits of these, so an unread file is read by its name.
    if isinstance(image, ImageFile) and image.format in ("PNG", "TIFF", "JPEG2000"):
        unread_first_frame = image.tile and image.filename and image.tell() == 0
        image = os.fsdecode(image.filename) if unread_first_frame else image
    return open_image(read_file(str(image)))[0] if isinstance(image, str | Path) else image


@dataclass(frozen=True)
class Embeddings:
    arrays: dict[str, np.ndarray]
    patches: Patches | None  # still on disk

    def to_arrays(self) -> dict[str, np.ndarray]:
        return self.arrays | ({"patches": self.patches.mapped()} if self.patches else {})


@with_shared_arguments
def embed(
    model: str | Path,
    data: Data,
    *,
    patches: bool = False,
    image_size: ImageSize = None,
    pool: str | None = None,
    bands: Sequence[int] | None = None,
    precision: str = "auto",
    workers: int | None = None,
    **label_options: Unpack[LabelKeywords],
) -> Embeddings:
    """Return arrays of `features` [N, D] and `keys` [N], and any `labels`, `classes` and `groups`.

    Args:
        patches: Whether to add `patches` [N, h, w, D], which are mapped from a temporary file.
    """
    with start_ranks(precision, workers) as extractor:
        backbone, source = open_model(model, image_size, pool), open_data(data)
        backbone = fit_input(backbone, fitting.for_embedding, source, bands)
        (source,) = with_labels([source], as_options(label_options))
    extractor = extractor.with_safe_precision([backbone], source)
    on_disk = None
    if patches:
        rows, samples, unreadable = embedding.patches(backbone, source, extractor, whole=False)
        shape = len(rows), *backbone.grid, (rows.width - backbone.dim) // backbone.num_patches
        values, on_disk = rows.read(backbone.dim), Patches(rows, shape)
    else:
        values, samples, unreadable = embedding.features(backbone, source, extractor)
    arrays = {"features": values.numpy(), "keys": np.array(source.unique_keys())[samples]}
    if unreadable:
        arrays["unreadable"] = np.array(unreadable)
    if groups := source.groups():
        arrays["groups"] = np.array(groups)[samples]
    targets = source.targets().subset(samples)
    if targets.names and targets.kind != "masks":
        numbers = targets.values
        if targets.kind != "numbers":  # whose missing ones are NaN
            numbers = numbers.astype(np.int64)
            numbers[~targets.known] = UNLABELLED
        arrays |= {"labels": numbers, "classes": np.array(targets.names)}
    return Embeddings(arrays, on_disk)


@dataclass(frozen=True)
class Predictions:
    """A `predictor` that has yet to run, and the files that its score goes to."""

    predictor: Predictor
    json: Path | None
    report: Path | None

    def to_list(self) -> list[Prediction]:
        self.predictor.run()
        self.write_score()
        return list(self.predictor.rows())

    def write_score(self) -> None:
        """Print the score on any labelled images, and write it."""
        section = self.predictor.report(with_pictures=bool(self.report)) if is_main() else None
        if section:
            say(f"On the {section.score.describe_images()} that have a label:")
            say(section.score.describe())
            if self.json:
                outputs.write_score(self.json, section.score.to_json())
            if self.report:
                pictures.write_report(self.report, "sslvit predict", section)
                say(f"The report is {self.report}.")


@with_shared_arguments
def predict(
    model: str | Path,
    data: Data,
    *,
    probabilities: bool = False,
    json: str | Path | None = None,
    report: str | Path | None = None,
    metric: str | None = None,
    image_size: ImageSize = None,
    bands: Sequence[int] | None = None,
    precision: str = "auto",
    workers: int | None = None,
    **label_options: Unpack[LabelKeywords],
) -> Predictions:
    """Return each image's key, prediction and confidence, or its key and measurements.

    A mask is an array [H, W] of class numbers. Labelled images are also scored.

    Args:
        model: A saved probe, a fine-tuned run, or any other model with a head.
        probabilities: Whether each also gets a fourth item, a dict by class.
        json: A file for the model's score on the labelled images.
    """
    score_file, report_file = (Path(path).expanduser() if path else None for path in (json, report))
    with start_ranks(precision, workers) as extractor:
        for path, output in ((score_file, outputs.SCORE), (report_file, outputs.REPORT)):
            if path:
                outputs.check(path, output)
        backbone = open_model(model, image_size, None)
        require(
            backbone.spec.classes,
            f"{model} has no classifier. Make one with `sslvit probe --save` or `sslvit finetune`.",
        )
        kind = tasks.by_name(backbone.spec.task)
        require(
            not probabilities or (issubclass(kind, CategoricalTask) and not kind.dense),
            f"{model} predicts {'masks' if kind.dense else 'numbers'}, which have no columns for "
            "--probabilities.",
        )
        source = open_data(data)
        seen = Excerpts(source) if backbone.spec.decoder else source
        backbone = fit_input(backbone, fitting.for_predicting, seen, bands)
        asked = bool(json or report or metric or any(label_options.values()))
        try:
            source, labelled = _with_labels_for(backbone.spec, source, label_options, metric)
        except InputError:
            if asked:
                raise
            labelled = None  # subfolders may be dates or cameras
        if labelled and not asked and set(source.targets().names).isdisjoint(backbone.spec.classes):
            labelled = None  # and so may their numbers
    extractor = extractor.with_safe_precision([backbone], seen)
    predictor = MaskPredictor if kind.dense else Predictor
    return Predictions(
        predictor(backbone, source, extractor, probabilities, labelled), score_file, report_file
    )


def _with_labels_for(
    spec: BackboneSpec, source: Source, keywords: LabelKeywords, metric: str | None
) -> tuple[Source, Labelled]:
    """Read a dataset's labels as those of a model's task."""
    options = as_options(keywords)
    if not options.task and options.multi_label is None and not options.masks:
        task = {"classification": "class", "regression": "regression"}
        task |= {"tags": "tags"} if options.labels else {}  # a subfolder is not all of the tags
        options = replace(options, task=task.get(spec.task))
    titles = spec.classes if spec.task == "regression" else ()
    (source,) = with_labels([source], options, titles)
    return source, labels.for_model(source, spec, metric)
