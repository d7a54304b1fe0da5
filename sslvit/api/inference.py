"""Applying a model to images."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from PIL.ImageFile import ImageFile
from torch import Tensor, nn
from torchvision.transforms.functional import normalize

from sslvit import tasks
from sslvit.api.opening import ImageSize, backbone_of, fitted, preparing
from sslvit.backbones.build import adapt
from sslvit.backbones.preprocessing import evaluation_view
from sslvit.backbones.spec import BackboneSpec
from sslvit.data.images.decoder import Decoder
from sslvit.data.images.raster import Raster
from sslvit.data.images.reading import open_image
from sslvit.data.sources.opening import Data, open_data
from sslvit.data.sources.source import UNLABELLED, Source
from sslvit.data.sources.tag_sets import tags_in
from sslvit.errors import require
from sslvit.evaluation import (
    embedding,
    predictions,
)
from sslvit.evaluation.output_files import Patches
from sslvit.interchange import fitting
from sslvit.runtime import faults
from sslvit.tasks.tags import Tags


@faults.explained_paths()
def load(
    model: str | Path,
    *,
    data: Data | None = None,
    image_size: ImageSize = None,
    pool: str | None = None,
    bands: Sequence[int] | None = None,
) -> tuple[nn.Module, Callable[..., Tensor]]:
    """A MODEL as a timm module in eval mode that gives pooled features, and its transform.

    With `data`, the transform has the bands and scale that `embed` takes for that dataset.
    """
    backbone = adapt(backbone_of(model, image_size, pool), classes=())
    spec, chosen = backbone.spec, tuple(bands) if bands else None
    if data is not None:
        spec = fitting.for_embedding(spec, open_data(data), chosen)
    return backbone.plain(), _Transform(spec, chosen, is_fitted=data is not None)


@dataclass(frozen=True)
class _Transform:
    spec: BackboneSpec
    bands: tuple[int, ...] | None
    is_fitted: bool  # to a dataset, and then not to each image

    def __call__(self, image: Image.Image | NDArray[Any] | str | Path) -> Tensor:
        """Takes a PIL image, an array of a file's own values, or a file."""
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
    return open_image(Path(image).read_bytes())[0] if isinstance(image, str | Path) else image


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
) -> dict[str, NDArray[Any]]:
    """`features` [N, D] and `keys` [N]; for labelled data also `labels` and `classes`.

    `patches` [N, h, w, D] are mapped from a temporary file.
    """
    arrays = embedded(model, data, patches, image_size, pool, bands, precision, workers)
    return arrays | ({"patches": arrays["patches"].mapped()} if patches else {})


def embedded(
    model: str | Path,
    data: Data,
    patches: bool,
    image_size: ImageSize,
    pool: str | None,
    bands: Sequence[int] | None,
    precision: str,
    workers: int | None,
) -> dict[str, Any]:
    """As `embed`, with any patches still in their file."""
    with preparing(precision, workers) as extractor:
        backbone, source = backbone_of(model, image_size, pool), open_data(data)
        backbone = fitted(backbone, fitting.for_embedding, source, bands)
    extractor = extractor.suited_to([backbone], source)
    arrays: dict[str, Any]
    if patches:
        rows, samples, unreadable = embedding.patches(backbone, source, extractor, whole=False)
        shape = len(rows), *backbone.grid, (rows.width - backbone.dim) // backbone.num_patches
        arrays = {"features": rows.read(backbone.dim).numpy(), "patches": Patches(rows, shape)}
    else:
        values, samples, unreadable = embedding.features(backbone, source, extractor)
        arrays = {"features": values.numpy()}
    arrays["keys"] = np.array(source.unique_keys())[samples]
    if unreadable:
        arrays["unreadable"] = np.array(unreadable)
    return arrays | _labels(source, samples)


def _labels(source: Source, samples: NDArray[np.int64]) -> dict[str, NDArray[Any]]:
    groups = source.groups()
    arrays = {"groups": np.array(groups)[samples]} if groups else {}
    if not source.classes or source.has_masks:
        return arrays
    numbers, names = source.labels()[samples], source.classes
    if Tags.claims(source):
        task = Tags(sorted(tags_in(source.classes)), source.classes)
        tags = task.targets(torch.from_numpy(numbers)).long().numpy()
        numbers, names = np.where(numbers[:, None] == UNLABELLED, UNLABELLED, tags), task.outputs
    return arrays | {"labels": numbers, "classes": np.array(names)}


def predict(
    model: str | Path,
    data: Data,
    *,
    probabilities: bool = False,
    image_size: ImageSize = None,
    bands: Sequence[int] | None = None,
    precision: str = "auto",
    workers: int | None = None,
) -> list[predictions.Prediction]:
    """Each image's key, answer and confidence; with `probabilities`, also a dict of those."""
    return list(predicting(model, data, probabilities, image_size, bands, precision, workers)[1])


def predicting(
    model: str | Path,
    data: Data,
    probabilities: bool,
    image_size: ImageSize,
    bands: Sequence[int] | None,
    precision: str,
    workers: int | None,
) -> tuple[BackboneSpec, Iterator[predictions.Prediction]]:
    """The long work starts when the first prediction is asked for."""
    with preparing(precision, workers) as extractor:
        backbone = backbone_of(model, image_size, None)
        require(
            backbone.spec.classes,
            f"{model} has no classifier. Make one with `sslvit probe --save` or `sslvit finetune`.",
        )
        require(
            not (probabilities and tasks.named(backbone.spec.task).dense),
            f"{model} answers with masks, which have no columns for --probabilities.",
        )
        source = open_data(data)
        backbone = fitted(backbone, fitting.for_predicting, source, bands)
    extractor = extractor.suited_to([backbone], source)
    return backbone.spec, predictions.predict(backbone, source, extractor, probabilities)
