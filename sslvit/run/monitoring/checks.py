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

from sslvit import tasks
from sslvit.backbones.base import Backbone
from sslvit.data.sources.source import Source
from sslvit.data.sources.subset import Subset
from sslvit.evaluation import embedding, weighted_knn
from sslvit.evaluation.examples import Examples, examples_of
from sslvit.evaluation.features import Extractor, ample_resolution
from sslvit.evaluation.labels import Labelled
from sslvit.runtime import seeds, storage
from sslvit.tasks.classification import Classification
from sslvit.tasks.significance import Evidence, Paired, pair, sign_flip

_K = 20
_PER_CLASS = 20  # with fewer in the sample, most neighbours could not be of the right class
_LEAST_FOR_KNN = 20
_MOST_PATCH_VALUES = 1 << 21  # that vote on a mask


@dataclass(frozen=True)
class Sample:
    source: Source
    labelled: Labelled | None  # the same images, if they have labels


def choose(
    train: Source, labelled: Labelled | None, identity: str, size: int, seed: int, store: Path
) -> NDArray[np.int64]:
    """What `draw` gave the first time. It is stored, because a later NumPy may draw others."""
    request = f"{size} {'labelled' if labelled else 'images'} of {identity}, seed {seed}"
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
    if not isinstance(labelled.task, Classification):
        return some(len(labels))
    classes = rng.permutation(np.unique(labels))
    needed = np.searchsorted(np.bincount(labels)[classes].cumsum(), size) + 1
    pool = np.flatnonzero(np.isin(labels, classes[: max(2, size // _PER_CLASS, needed)]))
    return pool[some(len(pool))]


def _nearby(source: Source, enough: int) -> int:
    ends = np.cumsum(source.shard_sizes)
    return int(ends[ends >= min(enough, ends[-1])][0] if source.is_fetched else ends[-1])


def measure(backbone: Backbone, sample: Sample, extractor: Extractor) -> dict[str, Any]:
    # Checks are compared only with each other, so large photos need not be decoded whole.
    # Broken weights are for the trainer to report, which knows the cure.
    extractor = replace(extractor, resolution=ample_resolution(backbone), forgiving=True)
    if sample.labelled is None:
        return _shape(embedding.features(backbone, sample.source, extractor).values)
    examples = examples_of(backbone, sample.labelled, extractor)
    labelled, x = examples.labelled, examples.features
    values = _shape(x.read(backbone.dim) if labelled.task.dense else x)
    varied = labelled.task.dense or len(labelled.labels.unique()) > 1
    least = 2 if labelled.task.dense else _LEAST_FOR_KNN
    if varied and len(labelled) >= least and len(np.unique(labelled.groups)) > 1:
        return values | _held_out_knn(examples, extractor)
    return values


def _shape(features: Tensor) -> dict[str, Any]:
    x = F.normalize(features)
    return {"images": len(x), "effective_rank": effective_rank(x), "spread": spread(x)}


def effective_rank(x: Tensor) -> float:
    """The exponential of the entropy of the centred features' singular values (Roy, Vetterli)."""
    singular = torch.linalg.svdvals(x - x.mean(dim=0))
    return math.exp(torch.special.entr(F.normalize(singular, p=1, dim=0)).sum())


def spread(x: Tensor) -> float:
    """Of unit vectors: 0 if all are alike, 1 if they surround the origin."""
    return float((x - x.mean(dim=0)).square().sum(dim=1).mean().sqrt())


def _held_out_knn(examples: Examples, extractor: Extractor) -> dict[str, Any]:
    """In percent, with each image and its group held out in turn from the vote of the others."""
    labelled, task = examples.labelled, examples.labelled.task
    (answers,) = weighted_knn.answers(examples, examples, [_K], extractor.world, _MOST_PATCH_VALUES)
    evidence = labelled.evidence(answers)
    classes = labelled.labels.unique() if isinstance(task, Classification) else task.outputs
    return {
        "knn": evidence.score,
        "metric": task.metric,
        "classes": len(classes),
        "chance": task.chance(answers, labelled.labels),
        "evidence": evidence._asdict(),
    }


def knn_title(score: dict[str, Any]) -> str:
    top1 = score.get("metric", "top1") == "top1"
    return "k-NN" if top1 else f"k-NN {tasks.of_score(score).title}"


def paired(check: dict[str, Any], reference: dict[str, Any]) -> Paired:
    """Two results of `measure` on one sample."""
    if "evidence" in check and "evidence" in reference and check["images"] == reference["images"]:
        return pair(Evidence(**check["evidence"]), Evidence(**reference["evidence"]))
    # A log may hold only the scores. The two are then taken to err independently.
    ours, theirs, images = check["knn"] / 100, reference["knn"] / 100, check["images"]
    changed = round(images * ours * (1 - theirs)), round(images * theirs * (1 - ours))
    return sign_flip(np.repeat([1, -1], changed))
