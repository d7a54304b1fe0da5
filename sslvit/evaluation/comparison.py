"""Models side by side on the same labels, each tested against the first, image by image."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import create
from sslvit.backbones.spec import Size
from sslvit.evaluation import linear_probe, significance, weighted_knn
from sslvit.evaluation.duplicates import SIDE, duplicates
from sslvit.evaluation.features import Extractor, counts, decoder_for
from sslvit.evaluation.labels import Labelled
from sslvit.runtime import seeds
from sslvit.runtime.console import say, warn

FRACTIONS = (0.01, 0.1, 1.0)
METHODS = {"knn": "k-NN", "probe": "probe"}


class Candidate(NamedTuple):
    """A model or a baseline, as its features."""

    name: str
    train: Tensor
    val: Tensor
    heads: dict[str, int]  # see `linear_probe.heads_of`; k-NN uses the first
    image_size: Size
    pool: str | None


class Result(NamedTuple):
    """One method with one fraction of the labels."""

    score: dict[str, Any]
    hits: Tensor


def compare(
    backbones: list[tuple[str, Backbone]],
    first_as_given: Backbone | None,
    train: Labelled,
    val: Labelled,
    extractor: Extractor,
    seed: int,
    other_poolings: bool,
) -> dict[str, Any]:
    """If the first model was resized, `first_as_given` is it at its own size, and is tested too."""
    linear_probe.check_classes(train.task)
    first_name, first = backbones[0]
    train_pixels, val_pixels = (
        extractor.pixels(part.source, decoder_for(first, part.source), SIDE)
        for part in (train, val)
    )
    train, val = train.part(train_pixels.samples), val.part(val_pixels.samples)
    copies = _report_duplicates(train_pixels.values, val_pixels.values, val, extractor)
    if len({backbone.image_size for _, backbone in backbones}) > 1:
        say("The models see the images at different sizes. --image-size gives all the same.")

    seeds.seed_all(seed, "init")
    as_given = [(f"{first_name} at its own size", first_as_given)] if first_as_given else []
    twin = [("untrained", create(first.spec))] if first.spec.architecture else []
    models = [*backbones, *as_given, *twin]
    candidates = itertools.chain(
        (_embedded(*model, train, val, extractor, other_poolings) for model in models),
        [_raw_pixels(train_pixels.values, val_pixels.values)],
    )
    chosen = [train.chosen(fraction, seed) for fraction in FRACTIONS]
    rows: list[dict[str, Any]] = []
    results = []
    for candidate in candidates:  # one at a time, for the sake of memory
        results.append(list(_results(candidate, train, val, chosen, extractor, seed)))
        size = list(candidate.image_size)
        rows.append({"model": candidate.name, "image_size": size, "pool": candidate.pool})

    rows[0] |= {"verdict": None, "scores": [result.score for result in results[0]]}
    for row, own in zip(rows[1:], results[1:], strict=True):
        row |= _against(results[0], own)
    for i in range(1, len(backbones)) if as_given else ():
        rows[i]["verdict_at_own_size"] = _against(results[len(backbones)], results[i])["verdict"]
    result = {"duplicates": copies, "samples": len(val.labels), "precision": extractor.precision}
    return result | {"models": rows} | counts(train_pixels, val_pixels)


def _report_duplicates(
    train_pixels: Tensor, val_pixels: Tensor, val: Labelled, extractor: Extractor
) -> list[str]:
    repeated, keys = duplicates(train_pixels, val_pixels, extractor.world.device), val.source.keys()
    tell = warn if len(repeated) > len(keys) / 100 else say
    tell(
        f"{len(repeated):,} of {len(keys):,} val images are duplicates of train images."
        + (" They flatter every score." if repeated else "")
    )
    return [keys[sample] for sample in repeated]


def _embedded(
    name: str,
    backbone: Backbone,
    train: Labelled,
    val: Labelled,
    extractor: Extractor,
    other_poolings: bool,
) -> Candidate:
    say(f"Scoring {name}")
    heads = linear_probe.heads_of(backbone, other_poolings)
    known, unseen = (
        linear_probe.extract(backbone, heads, part.source, extractor).values
        for part in (train, val)
    )
    backbone.cpu()
    return Candidate(name, known, unseen, heads, backbone.image_size, backbone.spec.pool)


def _raw_pixels(train: Tensor, val: Tensor) -> Candidate:
    mean, heads = train.mean(), {"pixels": train.shape[1]}
    return Candidate("raw pixels", train - mean, val - mean, heads, (SIDE, SIDE), None)


def _results(
    candidate: Candidate,
    train: Labelled,
    val: Labelled,
    chosen: list[np.ndarray],
    extractor: Extractor,
    seed: int,
) -> Iterator[Result]:
    world, task, queries = extractor.world, train.task, candidate.val
    width = next(iter(candidate.heads.values()))
    kept = ("metric", "score", *task.figures, f"{task.metric}_interval")
    for method in METHODS:
        for fraction, samples in zip(FRACTIONS, chosen, strict=True):
            part = train.part(samples)
            bank = candidate.train if part is train else candidate.train[samples]
            if method == "knn":
                ks = [min(weighted_knn.DEFAULT_KS[0], len(bank))]
                (answers,) = weighted_knn.classify(
                    bank[:, :width], part.labels, queries[:, :width], ks, task, world
                )
            else:
                answers, _ = linear_probe.classify(
                    bank, part, queries, candidate.heads, world.device, seed
                )
            figures = val.score(answers)
            score = {"method": method, "label_fraction": fraction, "train_samples": len(bank)}
            yield Result(
                score | {key: figures[key] for key in kept}, task.hits(answers, val.labels)
            )


def _against(reference: list[Result], results: list[Result]) -> dict[str, Any]:
    """A model's `scores`, each with its paired test, and the `verdict` that they add up to."""
    tests = [significance.pair(a.hits, b.hits) for a, b in zip(results, reference, strict=True)]
    judgements = significance.judge(tests)
    scores = [
        result.score | {"won": test.won, "lost": test.lost, "p": test.p, "verdict": judgement}
        for result, test, judgement in zip(results, tests, judgements, strict=True)
    ]
    return {"verdict": significance.overall(judgements), "scores": scores}
