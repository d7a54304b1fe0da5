"""`sslvit compare`: models on the same labels, each tested against the first on the same images."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from accelerate import PartialState
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import create
from sslvit.backbones.spec import Size
from sslvit.errors import require
from sslvit.evaluation import linear_probe, weighted_knn
from sslvit.evaluation.comparison_result import Cell, ComparisonResult, Row
from sslvit.evaluation.eval_split import EvalSplit, FitPredict, Folds
from sslvit.evaluation.examples import MOST_VALUES, Examples, PatchExamples, examples_of
from sslvit.evaluation.labels import LabelBudget, Labelled
from sslvit.features import embedding
from sslvit.features.duplicates import SIDE
from sslvit.features.extraction import Extractor, decoder_for
from sslvit.features.row_file import RowFile
from sslvit.runtime import seeds
from sslvit.runtime.console import say

_FRACTIONS = LabelBudget(0.01), LabelBudget(0.1)
_SHOTS = LabelBudget(shots=1), LabelBudget(shots=5)  # where 1% is under an image for each class


class _Embedded(NamedTuple):
    """A model or a baseline, as its features."""

    name: str
    folds: Folds
    poolings: linear_probe.Poolings
    image_size: Size
    pool: str | None


def compare(
    backbones: list[tuple[str, Backbone]],
    with_own_size: bool,
    split: EvalSplit,
    extractor: Extractor,
    seed: int,
    other_poolings: bool,
) -> ComparisonResult:
    """Score named models, an untrained copy of the first and raw pixels, with few and all labels.

    Args:
        with_own_size: Whether the last model is the first one again, at its own image size.
        other_poolings: Whether the probe may also read the mean patch.
    """
    first_name, first = backbones[0]
    pixels = split.folds(partial(_thumbnails, first, extractor))
    split = replace(split, train=pixels.train.labelled, val=split.val and pixels.val.labelled)
    if len({backbone.image_size for _, backbone in backbones}) > 1:
        say("The models see the images at different sizes. --image-size gives all the same.")

    seeds.seed_all(seed, "init")
    untrained = [("untrained", create(first.spec))] if first.spec.architecture else []
    models = (_embed(*model, split, extractor, other_poolings) for model in backbones + untrained)
    budgets, rows = _label_budgets(pixels), []
    for model in itertools.chain(models, [_raw_pixels(pixels)]):  # one at a time, to spare memory
        require(
            len(model.folds.val.labelled) == len(pixels.val.labelled),
            f"{model.name} cannot read all the images that {first_name} can. Give --bands.",
        )
        cells = list(_cells(model, budgets, extractor.world))
        rows.append(Row(model.name, model.image_size, model.pool, cells))
    own_size = len(backbones) - 1 if with_own_size else None
    return ComparisonResult(rows, own_size, split.leaks, extractor.precision)


def methods(
    poolings: linear_probe.Poolings, world: PartialState, most_values: int = MOST_VALUES
) -> dict[str, FitPredict]:
    """Return k-NN, on the first pooling, and the probe. Of patches, `most_values` are fitted to."""
    first, ks = next(iter(poolings.values())), weighted_knn.DEFAULT_KS[:1]

    def knn(train: Examples, val: Examples) -> Tensor:
        if not val.labelled.task.dense:
            train, val = (replace(each, features=each.features[:, first]) for each in (train, val))
        return weighted_knn.predict(train, val, ks, world, most_values)

    def probe(train: Examples, val: Examples) -> Tensor:
        return linear_probe.fit(train, poolings, world.device, most_values).predict(val)

    return {"knn": knn, "probe": probe}


def _thumbnails(first: Backbone, extractor: Extractor, part: Labelled) -> Examples:
    found = embedding.thumbnails(part.source, decoder_for(first, part.source), SIDE, extractor)
    return Examples(part.subset(found.samples), found.values, found.unreadable)


def _label_budgets(folds: Folds) -> list[LabelBudget]:
    """Return up to three budgets, each with more labels than the one before."""
    train = folds.train.labelled
    sizes = np.unique(train.strata, return_counts=True)[1]
    small_classes = train.targets.kind == "classes" and np.median(sizes) < 100
    budgets = [*(_SHOTS if small_classes else _FRACTIONS), LabelBudget()]
    by_count = {round(np.mean(replace(folds, budget=b).train_sizes())): b for b in budgets}
    return list(by_count.values())


def _embed(
    name: str, backbone: Backbone, split: EvalSplit, extractor: Extractor, other_poolings: bool
) -> _Embedded:
    say(f"Scoring {name}")
    embed = partial(examples_of, backbone, extractor=extractor, with_mean=other_poolings)
    folds, pool = split.folds(embed), None if split.train.task.dense else backbone.spec.pool
    poolings = linear_probe.poolings_of(backbone.cpu(), folds.train)
    return _Embedded(name, folds, poolings, backbone.image_size, pool)


def _raw_pixels(pixels: Folds) -> _Embedded:
    mean = pixels.train.features.mean()

    def centred(part: Examples) -> Examples:
        if not part.labelled.task.dense:
            return replace(part, features=part.features - mean)
        # Each pixel of the thumbnail is a patch.
        values = (part.features - mean).unflatten(1, (-1, SIDE**2)).mT.flatten(1)
        rows = RowFile.temporary(*values.shape)
        rows.write(values)
        return PatchExamples(part.labelled, features=rows, grid=(SIDE, SIDE), pooled_width=0)

    folds = replace(pixels, train=centred(pixels.train), val=centred(pixels.val))
    return _Embedded("raw pixels", folds, {"pixels": slice(None)}, (SIDE, SIDE), None)


def _cells(model: _Embedded, budgets: list[LabelBudget], world: PartialState) -> Iterator[Cell]:
    available = round(np.mean(model.folds.train_sizes()))
    for (name, method), budget in itertools.product(
        methods(model.poolings, world).items(), budgets
    ):
        folds = replace(model.folds, budget=budget)
        (predictions,) = folds.predict(method)
        score, errors = folds.score(predictions), folds.val.labelled.group_errors(predictions)
        if budget.shots and score.train_samples:
            budget = budget._replace(fraction=score.train_samples / available)
        yield Cell(name, budget, score, errors)
