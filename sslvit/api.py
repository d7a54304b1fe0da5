"""The Python API. The commands are thin covers over it."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import timm.data
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from sslvit import distributed, hardware, run
from sslvit.data.images import upright_rgb
from sslvit.data.locate import open_data
from sslvit.errors import require
from sslvit.evaluation import knn, labels
from sslvit.evaluation.features import Extractor
from sslvit.interchange.load import load_backbone
from sslvit.objectives.base import Objective as Objective


def load(
    model: str | Path, *, image_size: int | None = None, pool: str | None = None
) -> tuple[nn.Module, Callable[[Image.Image], Tensor]]:
    """A MODEL as a timm module in eval mode that gives pooled features, and its transform."""
    backbone = load_backbone(model, image_size, pool)
    transform = timm.data.create_transform(**backbone.spec.preprocessing())
    transform.transforms.insert(0, upright_rgb)
    return backbone.plain(), transform


def train(config: str | Path, overrides: Iterable[str] = ()) -> Path:
    """Runs or resumes a config file or shipped recipe, and returns the run folder.

    `overrides` are as on the command line: `["data.train=shards", "train.epochs=10"]`.
    """
    return run.run(run.load_config(config, overrides))


def embed(
    model: str | Path,
    data: str | Path,
    *,
    image_size: int | None = None,
    pool: str | None = None,
    precision: str = "auto",
    workers: int | None = None,
) -> dict[str, NDArray[Any]]:
    """`features` [N, D] and `keys` [N]; for labelled data also `labels` [N] and `classes`."""
    backbone = load_backbone(model, image_size, pool)
    source = open_data(data)
    features = _extractor(precision, workers).features(backbone, source)
    arrays = {"features": features.numpy(), "keys": np.array(source.keys())}
    if source.classes:
        arrays |= {"labels": source.labels(), "classes": np.array(source.classes)}
    return arrays


def score_knn(
    model: str | Path,
    train: str | Path,
    val: str | Path,
    *,
    k: int | Sequence[int] | None = None,
    image_size: int | None = None,
    pool: str | None = None,
    precision: str = "auto",
    workers: int | None = None,
) -> dict[str, Any]:
    """The result of `sslvit knn --json`. Of several k, the first gives `top1`."""
    ks = [k] if isinstance(k, int) else list(k or ())
    require(all(each > 0 for each in ks), "k must be at least 1.")
    backbone = load_backbone(model, image_size, pool)
    sets = labels.match(open_data(train, "--train"), open_data(val, "--val"))
    return knn.score(backbone, *sets, _extractor(precision, workers), ks)


def _extractor(precision: str, workers: int | None) -> Extractor:
    require((workers or 0) >= 0, "The number of workers must be 0 or more.")
    accelerator = distributed.start()
    return Extractor(accelerator, hardware.choose_precision(precision, accelerator.device), workers)
