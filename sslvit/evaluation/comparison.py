"""Models side by side on the same labels, each tested against the first, image by image."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import binomtest
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import create
from sslvit.backbones.spec import Size
from sslvit.evaluation import linear_probe, metrics, weighted_knn
from sslvit.evaluation.features import Extractor, counts, decoder_for
from sslvit.evaluation.labels import Labelled
from sslvit.runtime import seeds
from sslvit.runtime.console import say, warn

FRACTIONS = (0.01, 0.1, 1.0)
_LEVEL = 0.05  # for all of a model's tests together
_SIDE = 16  # of the raw pixels
_SAME_PICTURE = 0.995  # correlation of two images' pixels
METHODS = {"knn": "k-NN", "probe": "probe"}


class Entrant(NamedTuple):
    name: str
    bank: Tensor
    queries: Tensor
    heads: dict[str, int]  # see `probe.heads_of`; k-NN uses the first
    image_size: Size
    pool: str | None


def compare(
    backbones: list[tuple[str, Backbone]],
    train: Labelled,
    val: Labelled,
    extractor: Extractor,
    seed: int,
    other_poolings: bool,
) -> dict[str, Any]:
    first = backbones[0][1]
    known, unseen = (
        extractor.pixels(each.source, decoder_for(first, each.source), _SIDE)
        for each in (train, val)
    )
    train, val = train.part(known.samples), val.part(unseen.samples)
    repeated = duplicates(known.values, unseen.values, extractor.world.device)
    (warn if len(repeated) > len(val.labels) / 100 else say)(
        f"{len(repeated):,} of {len(val.labels):,} val images are duplicates of train images."
        + (" They flatter every score." if len(repeated) else "")
    )

    if len({backbone.image_size for _, backbone in backbones}) > 1:
        say("The models see the images at different sizes. --image-size gives all the same.")

    def entrants() -> Iterator[Entrant]:
        seeds.seed_all(seed, "init")
        for name, backbone in [*backbones, ("untrained", create(first.spec))]:
            say(f"Scoring {name}")
            heads = linear_probe.heads_of(backbone, other_poolings)
            found = [
                linear_probe.extract(backbone, heads, each.source, extractor)
                for each in (train, val)
            ]
            backbone.cpu()
            yield Entrant(
                name,
                found[0].values,
                found[1].values,
                heads,
                backbone.image_size,
                backbone.spec.pool,
            )
        say("Scoring raw pixels")
        mean, width = known.values.mean(), known.values.shape[1]
        centred = known.values - mean, unseen.values - mean
        yield Entrant("raw pixels", *centred, {"pixels": width}, (_SIDE, _SIDE), None)

    chosen = [train.chosen(fraction, seed) for fraction in FRACTIONS]
    rows: list[dict[str, Any]] = []
    for entrant in entrants():
        scores, hits = zip(*_scores(entrant, train, val, chosen, extractor, seed), strict=True)
        if not rows:
            reference = hits
        verdict = _test(scores, hits, reference) if rows else None
        row = {"model": entrant.name, "image_size": list(entrant.image_size), "pool": entrant.pool}
        rows.append(row | {"verdict": verdict, "scores": list(scores)})
    keys = val.source.keys()
    copies = [keys[sample] for sample in repeated]
    result = {"duplicates": copies, "samples": len(keys), "precision": extractor.precision}
    return result | {"models": rows} | counts(known, unseen)


def duplicates(bank: Tensor, queries: Tensor, device: torch.device) -> list[int]:
    """The queries whose picture is in the bank, even if saved again or at another size."""
    # Each channel loses its mean, or any two faint pictures of one colour would correlate.
    channels = (each.unflatten(1, (-1, _SIDE**2)) for each in (queries, bank))
    shapes = ((each - each.mean(dim=2, keepdim=True)).flatten(1) for each in channels)
    similarity, index = weighted_knn.nearest(next(shapes), next(shapes), 1, device, quiet=True)
    close = (queries - bank[index[:, 0]]).abs().mean(dim=1) < 4  # of 255
    alike = ((similarity[:, 0] > _SAME_PICTURE) & close).tolist()
    known = {hash(row.tobytes()) for row in bank.numpy()}  # a blank picture has no correlation
    return [i for i, row in enumerate(queries.numpy()) if alike[i] or hash(row.tobytes()) in known]


def _scores(
    entrant: Entrant,
    train: Labelled,
    val: Labelled,
    chosen: list[np.ndarray],
    extractor: Extractor,
    seed: int,
) -> Iterator[tuple[dict[str, Any], Tensor]]:
    """Each method's score at each fraction, and which val images it got right."""
    world, queries = extractor.world, entrant.queries
    width = next(iter(entrant.heads.values()))
    for method, (fraction, samples) in itertools.product(
        METHODS, zip(FRACTIONS, chosen, strict=True)
    ):
        part = train.part(samples)
        bank = entrant.bank if part is train else entrant.bank[samples]
        if method == "knn":
            ks = [min(weighted_knn.DEFAULT_KS[0], len(bank))]
            (answers,) = weighted_knn.classify(
                bank[:, :width], part.labels, queries[:, :width], ks, world
            )
        else:
            answers, _ = linear_probe.classify(
                bank, part, queries, entrant.heads, world.device, seed
            )
        found = metrics.accuracies(answers, val)
        score = {"method": method, "label_fraction": fraction, "train_samples": len(bank)}
        score |= {key: found[key] for key in ("top1", "top1_interval", "balanced")}
        yield score, answers[:, 0] == val.labels


def _test(scores: Any, hits: Any, reference: Any) -> str:
    """Adds McNemar's exact test to each score, with Holm's correction, and sums them up."""
    for score, ours, theirs in zip(scores, hits, reference, strict=True):
        won, lost = int((ours & ~theirs).sum()), int((theirs & ~ours).sum())
        p = float(binomtest(won, won + lost).pvalue) if won + lost else 1.0
        score |= {"won": won, "lost": lost, "p": p, "verdict": "cannot tell"}
    for place, score in enumerate(sorted(scores, key=lambda score: score["p"])):
        if score["p"] > _LEVEL / (len(scores) - place):
            break
        score["verdict"] = "better" if score["won"] > score["lost"] else "worse"
    clear = {score["verdict"] for score in scores} - {"cannot tell"}
    return clear.pop() if len(clear) == 1 else "cannot tell"
