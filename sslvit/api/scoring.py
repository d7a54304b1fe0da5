"""Scoring models. Without `val`, each function cross-validates on `train`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sslvit.api.opening import ImageSize, backbone_of, fitted, preparing, protocol_of
from sslvit.backbones.base import Backbone
from sslvit.data.sources.opening import Data, open_data
from sslvit.errors import require
from sslvit.evaluation import (
    comparison,
    mask_pictures,
    probing,
    weighted_knn,
)
from sslvit.evaluation.features import Extractor, decoder_for
from sslvit.evaluation.protocol import Protocol
from sslvit.interchange import fitted_on, fitting, saving
from sslvit.interchange.descent import descent_of
from sslvit.runtime import outputs
from sslvit.runtime.console import is_main


def score_knn(
    model: str | Path,
    train: Data,
    val: Data | None = None,
    *,
    k: int | Sequence[int] | None = None,
    label_fraction: float = 1.0,
    metric: str | None = None,
    keep_leaks: bool = False,
    seed: int = 0,
    image_size: ImageSize = None,
    crop: bool = False,
    pool: str | None = None,
    bands: Sequence[int] | None = None,
    precision: str = "auto",
    workers: int | None = None,
) -> dict[str, Any]:
    """The result of `sslvit knn --json`. Of several k, the first gives `score`."""
    ks = [k] if isinstance(k, int) else list(k or ())
    require(min(ks, default=1) > 0, "k must be at least 1.")
    with preparing(precision, workers) as extractor:
        backbone = backbone_of(model, image_size, pool)
        protocol = protocol_of(open_data(train, "--train"), val, seed, metric, label_fraction)
        backbone = _for_scoring(backbone, protocol, bands, crop)
    protocol = protocol.without_leaks(extractor, keep_leaks)
    extractor = extractor.suited_to([backbone], protocol.train.source)
    result = weighted_knn.score(backbone, protocol, extractor, ks)
    return result | _conditions(backbone, protocol, extractor)


def score_probe(
    model: str | Path,
    train: Data,
    val: Data | None = None,
    *,
    head: str = "linear",
    save: str | Path | None = None,
    pictures: str | Path | None = None,
    label_fraction: float = 1.0,
    metric: str | None = None,
    keep_leaks: bool = False,
    seed: int = 0,
    image_size: ImageSize = None,
    crop: bool = False,
    pool: str | None = None,
    bands: Sequence[int] | None = None,
    precision: str = "auto",
    workers: int | None = None,
) -> dict[str, Any]:
    """The result of `sslvit probe --json`. With `pool`, no other pooling is tried."""
    out, sheet = (Path(path).expanduser() if path else None for path in (save, pictures))
    with preparing(precision, workers) as extractor:
        backbone = backbone_of(model, image_size, pool)
        protocol = protocol_of(open_data(train, "--train"), val, seed, metric, label_fraction)
        backbone = _for_scoring(backbone, protocol, bands, crop)
        probing.check(protocol, head)
        if out:
            saving.check(backbone, out, head == "attentive" or protocol.train.task.dense)
            descent = descent_of(model)  # now: a live run may save another checkpoint meanwhile
        if sheet:
            require(protocol.train.task.dense, "--pictures shows masks, and --train has none.")
            outputs.check_pictures(sheet)
    protocol = protocol.without_leaks(extractor, keep_leaks)
    extractor = extractor.suited_to([backbone], protocol.train.source)
    probed = probing.score(backbone, protocol, extractor, head, pool is None, to_save=bool(out))
    result = probed.score | _conditions(backbone, protocol, extractor)
    if result.get("head") == "mean":
        result["pool"] = "mean"
    if out and is_main():
        headed = probed.model(backbone)
        saving.save_probe(headed, out, descent, probed.labels_used, result)
        fitted_on.remember(headed, train, val)
    if sheet and is_main():
        probe, unseen = probed.last_round
        decoder = decoder_for(backbone, unseen.labelled.source)
        title = f"mIoU {result['score']:.1f}%"
        mask_pictures.write(sheet, unseen, probe.of_rows, decoder, title)
    return result


def compare(
    models: Sequence[str | Path],
    train: Data,
    val: Data | None = None,
    *,
    metric: str | None = None,
    keep_leaks: bool = False,
    seed: int = 0,
    image_size: ImageSize = None,
    crop: bool = False,
    pool: str | None = None,
    bands: Sequence[int] | None = None,
    precision: str = "auto",
    workers: int | None = None,
) -> dict[str, Any]:
    """The result of `sslvit compare --json`. The other models are tested against the first."""
    require(models and not isinstance(models, str | Path), "Give a list of one or more models.")
    with preparing(precision, workers) as extractor:
        sized = [_with_size(model, image_size) for model in models]
        backbones = [backbone_of(*each, pool) for each in sized]
        # A win over a model that was resized says little about the model as it was published.
        if sized[0][1] and len(models) > 1:
            as_given = backbone_of(*sized[0], pool, resize=False)
            if as_given.image_size != backbones[0].image_size:
                backbones.append(as_given)
        protocol = protocol_of(open_data(train, "--train"), val, seed, metric)
        backbones = [_for_scoring(backbone, protocol, bands, crop) for backbone in backbones]
        probing.check(protocol, "linear")
    names = [*map(str, models), f"{sized[0][0]} at its own size"]
    named = list(zip(names, backbones, strict=False))
    protocol = protocol.without_leaks(extractor, keep_leaks)
    extractor = extractor.suited_to(backbones, protocol.train.source)
    return comparison.compare(
        named, len(named) > len(models), protocol, extractor, seed, pool is None
    )


def _with_size(model: str | Path, otherwise: ImageSize) -> tuple[str | Path, ImageSize]:
    """Reads MODEL@SIZE."""
    found = re.fullmatch(r"(.+)@(\d+(?:[xX]\d+)?)", str(model))
    if found and not Path(model).expanduser().exists():
        return found[1], found[2]
    return model, otherwise


def _for_scoring(
    backbone: Backbone, protocol: Protocol, bands: Sequence[int] | None, crop: bool
) -> Backbone:
    train = protocol.train
    require(not (crop and train.task.dense), "A mask covers the whole image, so leave out --crop.")
    backbone = fitted(backbone, fitting.for_scoring, train.source, bands, whole=not crop)
    if protocol.val:
        fitting.check_second_dataset(backbone.spec, train.source, protocol.val.source)
    return backbone


def _conditions(backbone: Backbone, protocol: Protocol, extractor: Extractor) -> dict[str, Any]:
    return {
        "classes": len(protocol.train.task.outputs),
        "leaks": protocol.leaks.to_json(),
        "pool": backbone.spec.pool,
        "image_size": list(backbone.image_size),
        "precision": extractor.precision,
    }
