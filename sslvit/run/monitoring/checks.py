"""A quick look at a backbone's features on a fixed sample, cheap enough to repeat in a run."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.data.images.formats.base import Resolution
from sslvit.data.sources.source import Source
from sslvit.data.sources.subset import Subset
from sslvit.evaluation import weighted_knn
from sslvit.evaluation.features import Extractor
from sslvit.evaluation.labels import Labelled
from sslvit.evaluation.significance import Paired, pair
from sslvit.runtime import seeds, storage

_K = 20
_PER_CLASS = 20  # with fewer in the sample, most neighbours could not be of the right class
_LEAST_FOR_KNN = 20


@dataclass(frozen=True)
class Sample:
    source: Source
    labelled: Labelled | None  # the same images, if they have labels


def choose(
    train: Source, labelled: Labelled | None, size: int, seed: int, store: Path
) -> NDArray[np.int64]:
    """What `draw` gave the first time. It is stored, because a later NumPy may draw others."""
    pool = labelled.source if labelled else train
    request = f"{size} {'labelled' if labelled else 'images'} of {pool.fingerprint()}, seed {seed}"
    stored = storage.read_json(store) if store.exists() else {}
    if request not in stored:
        stored[request] = draw(train, labelled, size, seed).tolist()
        storage.write_text(store, json.dumps(stored))
    return np.array(stored[request], dtype=np.int64)


def sample_of(train: Source, labelled: Labelled | None, chosen: NDArray[np.int64]) -> Sample:
    if labelled is None:
        return Sample(Subset(train, chosen), None)
    part = labelled.part(chosen)
    return Sample(part.source, part)


def draw(train: Source, labelled: Labelled | None, size: int, seed: int) -> NDArray[np.int64]:
    """Some samples of `labelled`, or else of `train`, for `sample_of`."""
    rng = np.random.default_rng(seeds.derive(seed, "monitor"))

    def some(count: int) -> NDArray[np.int64]:
        return np.sort(rng.choice(count, min(size, count), replace=False))

    if labelled is None:
        return some(_nearby(train, size))  # of remote data, more would fetch every shard
    labels = labelled.labels.numpy()[: _nearby(labelled.source, 10 * size)]
    classes = rng.permutation(np.unique(labels))
    needed = np.searchsorted(np.bincount(labels)[classes].cumsum(), size) + 1
    pool = np.flatnonzero(np.isin(labels, classes[: max(2, size // _PER_CLASS, needed)]))
    return pool[some(len(pool))]


def _nearby(source: Source, enough: int) -> int:
    ends = np.cumsum(source.shard_sizes)
    return int(ends[ends >= min(enough, ends[-1])][0] if source.is_fetched else ends[-1])


def measure(backbone: Backbone, sample: Sample, extractor: Extractor) -> dict[str, Any]:
    # Checks are compared only with each other, so large photos need not be decoded whole.
    extractor = replace(extractor, resolution=Resolution(0, 2 * max(backbone.image_size)))
    # Broken weights are for the trainer to report, which knows the cure.
    found = extractor.outputs(
        backbone, sample.source, lambda images: backbone.pooled(images).nan_to_num(0, 0, 0)
    )
    x = F.normalize(found.values)
    values = {"images": len(x), "effective_rank": effective_rank(x), "spread": spread(x)}
    labelled = sample.labelled and sample.labelled.part(found.samples)
    if labelled and len(x) >= _LEAST_FOR_KNN and len(labelled.labels.unique()) > 1:
        return values | _leave_one_out(x, labelled)
    return values


def effective_rank(x: Tensor) -> float:
    """The exponential of the entropy of the centred features' singular values (Roy, Vetterli)."""
    singular = torch.linalg.svdvals(x - x.mean(dim=0))
    return math.exp(torch.special.entr(F.normalize(singular, p=1, dim=0)).sum())


def spread(x: Tensor) -> float:
    """Of unit vectors: 0 if all are alike, 1 if they surround the origin."""
    return float((x - x.mean(dim=0)).square().sum(dim=1).mean().sqrt())


def _leave_one_out(x: Tensor, labelled: Labelled) -> dict[str, Any]:
    """k-NN in percent, with each image held out in turn from the vote of the others."""
    task, labels = labelled.task, labelled.labels
    similarity, index = weighted_knn.nearest(x, x, min(_K + 1, len(x)), x.device, quiet=True)
    similarity[index == torch.arange(len(x))[:, None]] = -torch.inf
    answers = task.answers_of_votes(weighted_knn.vote(similarity, labels[index], len(task.classes)))
    return {
        "knn": labelled.score(answers)["score"],
        "classes": len(labels.unique()),
        "chance": task.chance(labels),
        "hits": np.packbits(task.hits(answers, labels).numpy()).tobytes().hex(),
    }


def paired(check: dict[str, Any], reference: dict[str, Any]) -> Paired:
    """Two results of `measure` on one sample."""
    if "hits" in check and "hits" in reference and check["images"] == reference["images"]:
        bits = (np.frombuffer(bytes.fromhex(c["hits"]), np.uint8) for c in (check, reference))
        return pair(*map(np.unpackbits, bits))
    # A log may hold only the scores. The two are then taken to err independently.
    ours, theirs, images = check["knn"] / 100, reference["knn"] / 100, check["images"]
    return Paired(round(images * ours * (1 - theirs)), round(images * theirs * (1 - ours)))
