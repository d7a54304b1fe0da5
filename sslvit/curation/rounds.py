"""One round of `select`: which images may be asked for, and which are."""

from dataclasses import dataclass, field

import numpy as np
import torch

from sslvit.curation import selection, suspects
from sslvit.curation.features import Embedder
from sslvit.data.loading.order import Ints
from sslvit.data.sources.source import Source, Subset
from sslvit.errors import require
from sslvit.evaluation import labels, leaks
from sslvit.features import duplicates
from sslvit.runtime import distributed, seeds
from sslvit.runtime.console import say

BY_CHANCE = 0.1  # the share that is drawn at random
_LEAST_CANDIDATES, _CANDIDATES_EACH = 50_000, 10  # in all, and for each that is asked for


@dataclass(frozen=True)
class Round:
    samples: list[int]  # best first
    by_chance: set[int]
    candidates: int
    labelled: dict[str, int] = field(default_factory=dict)  # the images of each class or tag so far


def check_count(data: Source, count: int, labelled: int) -> None:
    """Refuse a `count` above the images of `data`, of which so many are `labelled`."""
    without = " without a label" * bool(labelled)
    require(
        count <= len(data) - labelled,
        f"{data.name} has {len(data) - labelled:,} images{without}, so {count:,} cannot be chosen. "
        "Give a smaller --count.",
    )


def choose(
    data: Source, unlabelled: Ints, known: Source | None, count: int, seed: int, embedder: Embedder
) -> Round:
    """Choose among the `unlabelled` samples, given the labelled images that are `known`.

    Every rank must call it.
    """
    # The candidates are the same in every round, so their features and copies are cached.
    most = max(_LEAST_CANDIDATES, _CANDIDATES_EACH * count)
    order = labels.shuffle_keys(data, seed).argsort()
    candidates = np.sort(order[:most])
    if len(data) > most:
        say(f"Choosing among {most:,} of the images, which are drawn at random.")
    if np.isin(candidates, unlabelled).mean() < 0.5:  # then sparing the others is worth more
        candidates = np.sort(order[np.isin(order, unlabelled)][:most])
    found = embedder(Subset(data, candidates))
    samples = candidates[found.samples]
    is_open = _is_new_picture(Subset(data, samples), known, embedder) & np.isin(samples, unlabelled)
    require(
        count <= is_open.sum(),
        f"Only {is_open.sum():,} images in {data.name} are left to choose, apart from those that "
        "are unreadable, blank, labelled or copies. Give a smaller --count.",
    )
    samples, rows = samples[is_open], found.values[is_open]
    classes, so_far = np.empty(0, np.int64), {}
    del found
    if known:
        examples, targets = embedder(known), known.targets()
        classes, rows = (
            labels.strata_of(targets)[examples.samples],
            torch.cat([examples.values, rows]),
        )
        if targets.kind in ("classes", "tags"):
            so_far = dict(zip(targets.names, targets.counts().tolist(), strict=True))

    def pick() -> Round:
        generator = np.random.default_rng(seeds.derive(seed, "select", len(classes)))
        drawn = generator.choice(len(samples), round(BY_CHANCE * count), replace=False)
        is_free = torch.arange(len(rows)) >= len(classes)
        is_free[len(classes) + drawn] = False
        best = selection.choose(rows, embedder.backbone.dim, classes, is_free, count - len(drawn))
        order = selection.interleave([row - len(classes) for row in best], drawn.tolist())
        return Round(samples[order].tolist(), set(samples[drawn].tolist()), len(samples), so_far)

    return distributed.on_main(embedder.extractor.world, pick, reads_data=True)


def _is_new_picture(images: Source, known: Source | None, embedder: Embedder) -> np.ndarray:
    """Return which images [N] are not blank, and the first of a picture that has no label yet."""
    extractor, own = embedder.extractor, np.arange(len(images))
    picture = leaks.join_groups(own, duplicates.find(images, extractor))
    is_new = picture == own
    if known:
        is_new[picture[duplicates.find(known, extractor, among=images)[:, 1]]] = False
    is_new[suspects.blanks(images, extractor)] = False
    return is_new
