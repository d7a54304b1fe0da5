"""Models side by side on the same labels, each tested against the first on the same images."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from accelerate import PartialState
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import create
from sslvit.backbones.spec import Size
from sslvit.errors import require
from sslvit.evaluation import embedding, linear_probe, weighted_knn
from sslvit.evaluation.duplicates import SIDE
from sslvit.evaluation.examples import MOST_VALUES, Examples, PatchExamples, examples_of
from sslvit.evaluation.features import Extractor, decoder_for
from sslvit.evaluation.labels import Few, Labelled
from sslvit.evaluation.protocol import Method, Protocol, Rounds
from sslvit.evaluation.row_file import RowFile
from sslvit.runtime import seeds
from sslvit.runtime.console import say
from sslvit.tasks import significance
from sslvit.tasks.classification import Classification
from sslvit.tasks.significance import Evidence

METHODS = {"knn": "k-NN", "probe": "probe"}
_FRACTIONS = (Few(0.01), Few(0.1))
_SHOTS = (Few(shots=1), Few(shots=5))  # in their place, where 1% is under an image for each class


class Candidate(NamedTuple):
    """A model or a baseline, as its features."""

    name: str
    rounds: Rounds
    heads: linear_probe.Heads  # k-NN uses the first
    image_size: Size
    pool: str | None


class Result(NamedTuple):
    """One method with one number of labels."""

    score: dict[str, Any]
    evidence: Evidence


def compare(
    backbones: list[tuple[str, Backbone]],
    with_as_given: bool,
    protocol: Protocol,
    extractor: Extractor,
    seed: int,
    other_poolings: bool,
) -> dict[str, Any]:
    """`with_as_given`, the last is the first at its own size, and the others meet that too."""
    first_name, first = backbones[0]
    pixels = protocol.rounds(partial(_thumbnails, first, extractor))
    protocol = replace(protocol, train=pixels.train.labelled)
    protocol = replace(protocol, val=protocol.val and pixels.val.labelled)
    if len({backbone.image_size for _, backbone in backbones}) > 1:
        say("The models see the images at different sizes. --image-size gives all the same.")

    seeds.seed_all(seed, "init")
    twin = [("untrained", create(first.spec))] if first.spec.architecture else []
    models = [*backbones, *twin]
    candidates = itertools.chain(
        (_embedded(*model, protocol, extractor, other_poolings) for model in models),
        [_raw_pixels(pixels)],
    )
    amounts, results = _amounts(pixels), []
    rows: list[dict[str, Any]] = []
    for candidate in candidates:  # one at a time, for the sake of memory
        require(
            len(candidate.rounds.val.labelled) == len(pixels.val.labelled),
            f"{candidate.name} cannot read all the images that {first_name} can. Give --bands.",
        )
        results.append(list(_results(candidate, amounts, extractor.world)))
        size = list(candidate.image_size)
        rows.append({"model": candidate.name, "image_size": size, "pool": candidate.pool})

    rows[0] |= {"verdict": None, "scores": _with_room(results[0])}
    for row, own in zip(rows[1:], results[1:], strict=True):
        row |= _against(results[0], own)
    if with_as_given:
        as_given = len(backbones) - 1
        for i in range(1, as_given):
            rows[i]["verdict_at_own_size"] = _against(results[as_given], results[i])["verdict"]
    val = pixels.val.labelled
    copies = [key for key, _ in protocol.leaks.pairs] if protocol.val else []
    result: dict[str, Any]
    result = {"duplicates": list(dict.fromkeys(copies)), "leaks": protocol.leaks.to_json()}
    result |= {"precision": extractor.precision, "models": rows}
    return result | val.counts() | pixels.facts()


def _thumbnails(first: Backbone, extractor: Extractor, part: Labelled) -> Examples:
    found = embedding.thumbnails(part.source, decoder_for(first, part.source), SIDE, extractor)
    return Examples(part.part(found.samples), found.values, found.unreadable)


def _amounts(rounds: Rounds) -> list[Few]:
    """Of labels, each one larger than the one before."""
    train = rounds.train.labelled
    sizes = np.unique(train.strata, return_counts=True)[1]
    few = isinstance(train.task, Classification) and np.median(sizes) < 100
    amounts = [*(_SHOTS if few else _FRACTIONS), Few()]
    by_count = {replace(rounds, few=each).facts()["train_samples"]: each for each in amounts}
    return list(by_count.values())


def _embedded(
    name: str, backbone: Backbone, protocol: Protocol, extractor: Extractor, other_poolings: bool
) -> Candidate:
    say(f"Scoring {name}")
    embed = partial(examples_of, backbone, extractor=extractor, with_mean=other_poolings)
    rounds = protocol.rounds(embed)
    backbone.cpu()
    pool = None if protocol.train.task.dense else backbone.spec.pool
    heads = linear_probe.heads_of(backbone, rounds.train)
    return Candidate(name, rounds, heads, backbone.image_size, pool)


def _raw_pixels(pixels: Rounds) -> Candidate:
    mean = pixels.train.features.mean()

    def centred(part: Examples) -> Examples:
        if not part.labelled.task.dense:
            return replace(part, features=part.features - mean)
        # Each pixel of the thumbnail is a patch.
        values = (part.features - mean).unflatten(1, (-1, SIDE**2)).mT.flatten(1)
        rows = RowFile.temporary(*values.shape)
        rows.write(values)
        return PatchExamples(part.labelled, features=rows, grid=(SIDE, SIDE), pooled_width=0)

    rounds = replace(pixels, train=centred(pixels.train), val=centred(pixels.val))
    return Candidate("raw pixels", rounds, {"pixels": slice(None)}, (SIDE, SIDE), None)


def methods(
    heads: linear_probe.Heads, world: PartialState, most_values: int = MOST_VALUES
) -> dict[str, Method]:
    """By the names in `METHODS`. Of patches, at most that many values teach."""
    first, ks = next(iter(heads.values())), weighted_knn.DEFAULT_KS[:1]

    def knn(train: Examples, val: Examples) -> Tensor:
        if not val.labelled.task.dense:
            train, val = (replace(each, features=each.features[:, first]) for each in (train, val))
        return weighted_knn.answers(train, val, ks, world, most_values)

    def probe(train: Examples, val: Examples) -> Tensor:
        return linear_probe.fit(train, heads, world.device, most_values).answers(val)

    return {"knn": knn, "probe": probe}


def _results(candidate: Candidate, amounts: list[Few], world: PartialState) -> Iterator[Result]:
    val = candidate.rounds.val.labelled
    kept = ("metric", "score", *val.task.figures, f"{val.task.metric}_interval")
    available = candidate.rounds.facts()["train_samples"]
    for (name, method), few in itertools.product(methods(candidate.heads, world).items(), amounts):
        rounds = replace(candidate.rounds, few=few)
        (answers,), used = rounds.answers(method), rounds.facts()["train_samples"]
        figures, fraction = val.score(answers), used / available if few.shots else few.fraction
        score = {
            "method": name,
            "label_fraction": fraction,
            "shots": few.shots,
            "train_samples": used,
        }
        yield Result(score | {key: figures[key] for key in kept}, val.evidence(answers))


def _with_room(results: list[Result]) -> list[dict[str, Any]]:
    return [
        each.score | {"room": significance.has_room(each.evidence, len(results))}
        for each in results
    ]


def _against(reference: list[Result], results: list[Result]) -> dict[str, Any]:
    """Return a model's `scores`, each with its paired test, and the `verdict` that they give."""
    ours, theirs = ({name_of(r.score): r.evidence for r in each} for each in (results, reference))
    comparison, scores = significance.compare(ours, [theirs]), []
    for result, test in zip(results, comparison.tests.values(), strict=True):
        _, p, won, lost = test.paired
        scores.append(result.score | {"won": won, "lost": lost, "p": p, "verdict": test.judgement})
    outcome = {"verdict": comparison.verdict, "won": comparison.won, "lost": comparison.lost}
    return outcome | {"scores": scores}


def name_of(score: dict[str, Any]) -> str:
    """Return the name of one of a model's `scores`, such as "k-NN with 200 labels"."""
    return f"{METHODS[score['method']]} with {score['train_samples']:,} labels"
