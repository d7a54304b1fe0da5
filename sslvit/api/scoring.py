"""Scoring models. Without `val`, each function cross-validates on `train`.

The functions return typed results, which `public` turns into JSON for users.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from sslvit.api.opening import (
    ImageSize,
    fit_input,
    open_model,
    open_split,
    start_ranks,
    with_shared_arguments,
)
from sslvit.backbones.base import Backbone
from sslvit.data.labels.options import LabelKeywords
from sslvit.data.sources.opening import Data, open_data
from sslvit.errors import require
from sslvit.evaluation import (
    comparison,
    probing,
    weighted_knn,
)
from sslvit.evaluation import pictures as drawing
from sslvit.evaluation.comparison_result import ComparisonResult
from sslvit.evaluation.eval_split import EvalSplit
from sslvit.features import fitting
from sslvit.interchange import check_images, saving
from sslvit.interchange.provenance import provenance_of
from sslvit.report import as_uri
from sslvit.report.scores import ScoreSection
from sslvit.runtime import outputs
from sslvit.runtime.console import is_main
from sslvit.runtime.storage import Json


@dataclass(frozen=True)
class Evaluation:
    """A model's score by k-NN or a probe, with the conditions that it was taken under."""

    result: weighted_knn.KnnResult | probing.ProbeResult
    backbone: Backbone
    split: EvalSplit
    precision: str

    def describe(self) -> str:
        return self.result.describe()

    def write_report(self, path: Path) -> None:
        """Write the report that explains a probe's score."""
        result, val = self.result, self.split.val or self.split.train
        assert isinstance(result, probing.ProbeResult)
        if val.task.dense:
            masks = as_uri(result.draw_masks(self.backbone, worst=True), "png")
            section = ScoreSection(result.score, masks=masks)
        else:
            shown = drawing.of_mistakes(result.score, val.source, self.backbone)
            section = ScoreSection(result.score, shown)
        drawing.write_report(path, "sslvit probe", section)

    def to_json(self) -> Json:
        content = self.result.to_json()
        return content | {
            "classes": len(self.split.train.task.outputs),
            "leaks": self.split.leaks.to_json(),
            "pool": "mean" if content.get("head") == "mean" else self.backbone.spec.pool,
            "image_size": list(self.backbone.spec.image_size),
            "precision": self.precision,
        }


@with_shared_arguments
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
    **label_options: Unpack[LabelKeywords],
) -> Evaluation:
    """Score a model by a weighted k-NN vote, and return what `sslvit knn --json` writes.

    Args:
        k: The numbers of neighbours, of which the first gives `score`. By default 20, and more.
    """
    ks = [k] if isinstance(k, int) else list(k or ())
    require(min(ks, default=1) > 0, "k must be at least 1.")
    with start_ranks(precision, workers) as extractor:
        backbone = open_model(model, image_size, pool)
        split = open_split(
            open_data(train, "--train"), val, label_options, seed, metric, label_fraction
        )
        backbone = _for_scoring(backbone, split, bands, crop)
    split = split.without_leaks(extractor, keep_leaks)
    extractor = extractor.with_safe_precision([backbone], split.train.source)
    result = weighted_knn.score(backbone, split, extractor, ks)
    return Evaluation(result, backbone, split, extractor.precision)


@with_shared_arguments
def score_probe(
    model: str | Path,
    train: Data,
    val: Data | None = None,
    *,
    head: str = "linear",
    save: str | Path | None = None,
    pictures: str | Path | None = None,
    report: str | Path | None = None,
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
    **label_options: Unpack[LabelKeywords],
) -> Evaluation:
    """Score a model by a head on its frozen features, and return what `sslvit probe --json` writes.

    Args:
        head: Either "linear" or "attentive", which is fairer to masked models.
        save: A new folder for the model with its head.
        pictures: For masks, a PNG file that gets some predictions to look at.
        pool: Either "cls" or "mean". By default the probe also tries the two together.
    """
    out, pictures_file, report_file = (
        Path(p).expanduser() if p else None for p in (save, pictures, report)
    )
    with start_ranks(precision, workers) as extractor:
        backbone = open_model(model, image_size, pool)
        split = open_split(
            open_data(train, "--train"), val, label_options, seed, metric, label_fraction
        )
        backbone = _for_scoring(backbone, split, bands, crop)
        probing.check(split, head)
        if out:
            saving.check(backbone, out, head == "attentive" or split.train.task.dense)
            provenance = provenance_of(
                model
            )  # now: a live run may save another checkpoint meanwhile
        if pictures_file:
            require(split.train.task.dense, "--pictures shows masks, and --train has none.")
            outputs.check_pictures(pictures_file)
        if report_file:
            outputs.check(report_file, outputs.REPORT)
    split = split.without_leaks(extractor, keep_leaks)
    extractor = extractor.with_safe_precision([backbone], split.train.source)
    result = probing.score(
        backbone, split, extractor, head, other_poolings=pool is None, to_save=bool(out)
    )
    if out and is_main():
        classifier = result.probe.attach_to(backbone.cpu())
        saving.save(classifier, out, [*provenance, result.describe_origin(backbone.image_size)])
        check_images.remember_data(classifier, train, val)
    if pictures_file and is_main():
        with outputs.new_file(pictures_file, outputs.PICTURES) as partial:
            partial.write_bytes(result.draw_masks(backbone, worst=False))
    evaluation = Evaluation(result, backbone, split, extractor.precision)
    if report_file and is_main():
        evaluation.write_report(report_file)
    return evaluation


@with_shared_arguments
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
    **label_options: Unpack[LabelKeywords],
) -> ComparisonResult:
    """Score models by k-NN and probes, and return what `sslvit compare --json` writes.

    Args:
        models: Each is as `score_knn` takes it, and may end in @SIZE. The first is the baseline.
    """
    require(models and not isinstance(models, str | Path), "Give a list of one or more models.")
    with start_ranks(precision, workers) as extractor:
        sized = [_with_size(model, image_size) for model in models]
        backbones = [open_model(*each, pool) for each in sized]
        # A win over a model that was resized says little about the model as it was published.
        if sized[0][1] and len(models) > 1:
            as_given = open_model(*sized[0], pool, resize=False)
            if as_given.image_size != backbones[0].image_size:
                backbones.append(as_given)
        split = open_split(open_data(train, "--train"), val, label_options, seed, metric)
        backbones = [_for_scoring(backbone, split, bands, crop) for backbone in backbones]
        probing.check(split, "linear")
    names = [*map(str, models), f"{sized[0][0]} at its own size"]
    named = list(zip(names, backbones, strict=False))
    split = split.without_leaks(extractor, keep_leaks)
    extractor = extractor.with_safe_precision(backbones, split.train.source)
    return comparison.compare(named, len(named) > len(models), split, extractor, seed, pool is None)


def _with_size(model: str | Path, otherwise: ImageSize) -> tuple[str | Path, ImageSize]:
    """Split MODEL@SIZE into the two."""
    found = re.fullmatch(r"(.+)@(\d+(?:[xX]\d+)?)", str(model))
    if found and not Path(model).expanduser().exists():
        return found[1], found[2]
    return model, otherwise


def _for_scoring(
    backbone: Backbone, split: EvalSplit, bands: Sequence[int] | None, crop: bool
) -> Backbone:
    train = split.train
    require(not (crop and train.task.dense), "A mask covers the whole image, so leave out --crop.")
    backbone = fit_input(backbone, fitting.for_scoring, train.source, bands, whole=not crop)
    if split.val:
        fitting.check_second_dataset(backbone.spec, train.source, split.val.source)
    return backbone
