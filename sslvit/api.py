"""The Python API. The commands are thin covers over it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import normalize

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import adapt, with_spec
from sslvit.backbones.preprocessing import evaluation_view
from sslvit.backbones.spec import BackboneSpec, height_and_width
from sslvit.data.images.decoder import Decoder
from sslvit.data.images.raster import Raster
from sslvit.data.sources.opening import open_data
from sslvit.data.sources.source import Source
from sslvit.errors import require
from sslvit.evaluation import classifier, comparison, labels, linear_probe, weighted_knn
from sslvit.evaluation.features import SMALLER_JOB, Extractor
from sslvit.interchange import fitting
from sslvit.interchange.load import load_backbone
from sslvit.objectives.base import Objective as Objective
from sslvit.run import runner
from sslvit.run.config import load_config
from sslvit.runtime import distributed, faults, hardware

ImageSize = int | str | tuple[int, int] | None  # 224, "224x320" or (224, 320)


@faults.explained_paths()
def load(
    model: str | Path, *, image_size: ImageSize = None, pool: str | None = None
) -> tuple[nn.Module, Callable[..., Tensor]]:
    """A MODEL as a timm module in eval mode that gives pooled features, and its transform."""
    backbone = adapt(_backbone(model, image_size, pool), classes=())
    return backbone.plain(), _Transform(backbone.spec)


@dataclass(frozen=True)
class _Transform:
    spec: BackboneSpec

    def __call__(self, image: Image.Image | NDArray[Any] | str | Path) -> Tensor:
        """Takes a PIL image, an array of a file's own values, or a file."""
        decoder = Decoder(**self.spec.decoding())
        # Pillow would keep only 8 bits of deeper colours, so an unread file is read by its name.
        unread = getattr(image, "tile", None) and getattr(image, "filename", None)
        image = unread if unread and (decoder.band_ranges or decoder.value_range) else image
        if isinstance(image, str | Path):
            pixels = decoder(Path(image).read_bytes())
        else:
            pixels = decoder.convert(
                Raster.of_array(image) if isinstance(image, np.ndarray) else image
            )
        view = evaluation_view(self.spec)(pixels)
        return normalize(view / 255, list(self.spec.mean), list(self.spec.std))


@faults.explained_paths()
def train(config: str | Path, overrides: Iterable[str] = ()) -> Path:
    """Runs or resumes a config file or shipped recipe, and returns the run folder.

    `overrides` are as on the command line: `["data.train=shards", "train.epochs=10"]`.
    """
    return runner.run(load_config(config, overrides))


def embed(
    model: str | Path,
    data: str | Path,
    *,
    image_size: ImageSize = None,
    pool: str | None = None,
    bands: Sequence[int] | None = None,
    precision: str = "auto",
    workers: int | None = None,
) -> dict[str, NDArray[Any]]:
    """`features` [N, D] and `keys` [N]; for labelled data also `labels` [N] and `classes`."""
    with _preparing(precision, workers) as extractor:
        backbone, source = _backbone(model, image_size, pool), open_data(data)
        backbone = _fitted(backbone, fitting.for_inference, source, bands)
    found = extractor.features(backbone, source)
    arrays = {
        "features": found.values.numpy(),
        "keys": np.array(source.unique_keys())[found.samples],
    }
    if found.unreadable:
        arrays["unreadable"] = np.array(found.unreadable)
    if source.classes:
        arrays |= {"labels": source.labels()[found.samples], "classes": np.array(source.classes)}
    return arrays


def predict(
    model: str | Path,
    data: str | Path,
    *,
    image_size: ImageSize = None,
    bands: Sequence[int] | None = None,
    precision: str = "auto",
    workers: int | None = None,
) -> list[tuple[str, str, float]]:
    """Each image's key, class name and confidence, by a MODEL that has a classifier."""
    with _preparing(precision, workers) as extractor:
        backbone = _backbone(model, image_size, None)
        require(
            backbone.spec.classes,
            f"{model} has no classifier. Train one with `sslvit finetune` and a finetune recipe.",
        )
        source = open_data(data)
        backbone = _fitted(backbone, fitting.for_inference, source, bands)
    return classifier.predict(backbone, source, extractor)


def score_knn(
    model: str | Path,
    train: str | Path,
    val: str | Path,
    *,
    k: int | Sequence[int] | None = None,
    label_fraction: float = 1.0,
    seed: int = 0,
    image_size: ImageSize = None,
    pool: str | None = None,
    bands: Sequence[int] | None = None,
    precision: str = "auto",
    workers: int | None = None,
) -> dict[str, Any]:
    """The result of `sslvit knn --json`. Of several k, the first gives `top1`."""
    ks = [k] if isinstance(k, int) else list(k or ())
    require(min(ks, default=1) > 0, "k must be at least 1.")
    with _preparing(precision, workers) as extractor:
        backbone, sets = _backbone(model, image_size, pool), _sets(train, val, label_fraction, seed)
        backbone = _fitted(backbone, fitting.for_scoring, sets[0].source, bands)
    return weighted_knn.score(backbone, *sets, extractor, ks) | _conditions(
        backbone, sets[0], extractor
    )


def score_probe(
    model: str | Path,
    train: str | Path,
    val: str | Path,
    *,
    label_fraction: float = 1.0,
    seed: int = 0,
    image_size: ImageSize = None,
    pool: str | None = None,
    bands: Sequence[int] | None = None,
    precision: str = "auto",
    workers: int | None = None,
) -> dict[str, Any]:
    """The result of `sslvit probe --json`. With `pool`, no other pooling is tried."""
    with _preparing(precision, workers) as extractor:
        backbone, sets = _backbone(model, image_size, pool), _sets(train, val, label_fraction, seed)
        backbone = _fitted(backbone, fitting.for_scoring, sets[0].source, bands)
    result = linear_probe.score(backbone, *sets, extractor, seed, other_poolings=pool is None)
    return result | _conditions(backbone, sets[0], extractor)


def compare(
    models: Sequence[str | Path],
    train: str | Path,
    val: str | Path,
    *,
    seed: int = 0,
    image_size: ImageSize = None,
    pool: str | None = None,
    bands: Sequence[int] | None = None,
    precision: str = "auto",
    workers: int | None = None,
) -> dict[str, Any]:
    """The result of `sslvit compare --json`. The other models are tested against the first."""
    require(models and not isinstance(models, str | Path), "Give a list of one or more models.")
    with _preparing(precision, workers) as extractor:
        backbones = [(str(model), _backbone(model, image_size, pool)) for model in models]
        # A win over a model that was resized says little about the model as it was published.
        as_given = _backbone(models[0], None, pool) if image_size and len(models) > 1 else None
        if as_given and as_given.image_size == backbones[0][1].image_size:
            as_given = None
        sets = _sets(train, val, 1.0, seed)
        fit = partial(_fitted, rule=fitting.for_scoring, source=sets[0].source, bands=bands)
        backbones = [(name, fit(backbone)) for name, backbone in backbones]
        as_given = fit(as_given) if as_given else None
    return comparison.compare(backbones, as_given, *sets, extractor, seed, pool is None)


def _backbone(model: str | Path, image_size: ImageSize, pool: str | None) -> Backbone:
    require(pool in (None, "cls", "mean"), f"Unknown pooling {pool}. Use cls or mean.")
    changes = {} if image_size is None else {"image_size": height_and_width(image_size)}
    backbone = load_backbone(model, **changes)
    return backbone if backbone.spec.pool.startswith(pool or "") else adapt(backbone, pool=pool)


def _fitted(
    backbone: Backbone,
    rule: Callable[..., BackboneSpec],
    source: Source,
    bands: Sequence[int] | None,
) -> Backbone:
    return with_spec(backbone, rule(backbone.spec, source, tuple(bands) if bands else None))


def _sets(
    train: str | Path, val: str | Path, fraction: float, seed: int
) -> tuple[labels.Labelled, labels.Labelled]:
    known, unseen = labels.match(open_data(train, "--train"), open_data(val, "--val"))
    return known.fraction(fraction, seed), unseen


@contextmanager
def _preparing(precision: str, workers: int | None) -> Iterator[Extractor]:
    """The settings are checked before the block opens models and data. The ranks meet after it."""
    require((workers or 0) >= 0, "The number of workers must be 0 or more.")
    with faults.explained(SMALLER_JOB):
        world = distributed.start()
        yield Extractor(world, hardware.choose_precision(precision, world.device), workers)
        distributed.wait_for_data()


def _conditions(backbone: Backbone, train: labels.Labelled, extractor: Extractor) -> dict[str, Any]:
    return {
        "classes": len(train.task.outputs),
        "pool": backbone.spec.pool,
        "image_size": list(backbone.image_size),
        "precision": extractor.precision,
    }
