"""Online evaluation: rank, spread and k-NN of the features of a fixed sample, during a run."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from sslvit import tasks
from sslvit.backbones.base import Backbone
from sslvit.data.sources.source import Source, Subset
from sslvit.evaluation import weighted_knn
from sslvit.evaluation.examples import Examples, examples_of
from sslvit.evaluation.labels import Labelled
from sslvit.features import embedding
from sslvit.features.extraction import Extractor, ample_resolution
from sslvit.runtime import seeds, storage
from sslvit.tasks.score import Metric
from sslvit.tasks.significance import GroupErrors, PairedTest, paired_test, sign_flip

_K = 20
_PER_CLASS = 20  # with fewer in the sample, most neighbours could not be of the right class
_LEAST_FOR_KNN = 20
_MOST_PATCH_VALUES = 1 << 21  # that vote on a mask


@dataclass(frozen=True)
class EvalSample:
    source: Source
    labelled: Labelled | None  # the same images, if they have labels


def choose(
    train: Source, labelled: Labelled | None, identity: str, size: int, seed: int, store: Path
) -> NDArray[np.int64]:
    """Call `draw` once and keep the result in `store`, since a later NumPy may draw otherwise."""
    request = f"{size} {'labelled' if labelled else 'images'} of {identity}, seed {seed}"
    stored = storage.read_json(store) if store.exists() else {}
    if request not in stored:
        stored[request] = draw(train, labelled, size, seed).tolist()
        storage.write_text(store, json.dumps(stored))
    return np.array(stored[request], dtype=np.int64)


def sample_of(train: Source, labelled: Labelled | None, chosen: NDArray[np.int64]) -> EvalSample:
    if labelled is None:
        return EvalSample(Subset(train, chosen), None)
    part = labelled.subset(chosen)
    return EvalSample(part.source, part)


def draw(train: Source, labelled: Labelled | None, size: int, seed: int) -> NDArray[np.int64]:
    """Draw up to `size` sample numbers of `labelled`, or else of `train`."""
    rng = np.random.default_rng(seeds.derive(seed, "monitor"))

    def pick(count: int) -> NDArray[np.int64]:
        return np.sort(rng.choice(count, min(size, count), replace=False))

    if labelled is None:
        return pick(_reachable(train, size))  # more would fetch every remote shard
    labels = labelled.labels.numpy()[: _reachable(labelled.source, 10 * size)]
    if labelled.targets.kind != "classes":
        return pick(len(labels))
    classes = rng.permutation(np.unique(labels))
    needed = np.searchsorted(np.bincount(labels)[classes].cumsum(), size) + 1
    pool = np.flatnonzero(np.isin(labels, classes[: max(2, size // _PER_CLASS, needed)]))
    return pool[pick(len(pool))]


def _reachable(source: Source, enough: int) -> int:
    """Count the leading samples to draw from: of remote data, the shards that hold `enough`."""
    ends = np.cumsum(source.shard_sizes)
    return int(ends[ends >= min(enough, ends[-1])][0] if source.is_fetched else ends[-1])


def measure(backbone: Backbone, sample: EvalSample, extractor: Extractor) -> storage.Json:
    """Return the fields of a line of checks.jsonl: rank, spread and, with enough labels, k-NN."""
    # Evaluations are compared only with each other, so large photos need not be decoded whole.
    # Broken weights are for the trainer to report, which knows what to advise.
    extractor = replace(extractor, resolution=ample_resolution(backbone), zero_nonfinite=True)
    if sample.labelled is None:
        return _geometry(embedding.features(backbone, sample.source, extractor).values)
    examples = examples_of(backbone, sample.labelled, extractor)
    labelled, x = examples.labelled, examples.features
    values = _geometry(x.read(backbone.dim) if labelled.task.dense else x)
    varied = labelled.task.dense or len(labelled.labels.unique(dim=0)) > 1
    least = 2 if labelled.task.dense else _LEAST_FOR_KNN
    if varied and len(labelled) >= least and len(np.unique(labelled.groups)) > 1:
        return values | _held_out_knn(examples, extractor)
    return values


def _geometry(features: Tensor) -> storage.Json:
    x = F.normalize(features)
    return {"images": len(x), "effective_rank": effective_rank(x), "spread": spread(x)}


def effective_rank(x: Tensor) -> float:
    """Return exp of the entropy of the centred features' singular values (Roy and Vetterli)."""
    singular = torch.linalg.svdvals(x - x.mean(dim=0))
    return math.exp(torch.special.entr(F.normalize(singular, p=1, dim=0)).sum())


def spread(x: Tensor) -> float:
    """Return the spread of unit vectors [N, D]: 0 if all are alike, 1 around the origin."""
    return float((x - x.mean(dim=0)).square().sum(dim=1).mean().sqrt())


def _held_out_knn(examples: Examples, extractor: Extractor) -> storage.Json:
    """Score each image by the vote of those outside its group."""
    labelled, task, world = examples.labelled, examples.labelled.task, extractor.world
    (predictions,) = weighted_knn.predict(examples, examples, [_K], world, _MOST_PATCH_VALUES)
    score, errors, replicates, _ = labelled.group_errors(predictions)
    classes = labelled.labels.unique() if labelled.targets.kind == "classes" else task.outputs
    return {
        "knn": score,
        "metric": task.metric.name,
        "classes": None if labelled.targets.kind == "numbers" else len(classes),
        "chance": task.chance(predictions, labelled.labels),
        "evidence": {"score": score, "errors": errors, "replicates": replicates},
    }


def knn_title(metric: Metric) -> str:
    return "k-NN" if metric.name == "top1" else f"k-NN {metric.title}"


@dataclass(frozen=True)
class OnlineKnn:
    """The k-NN score in a line of checks.jsonl. An old log may lack what has a default."""

    step: int
    value: float
    metric: Metric
    images: int
    errors: GroupErrors | None = None
    classes: int | None = None
    chance: float | None = None
    as_given: "OnlineKnn | None" = None  # of the pretrained weights, at their own size
    view: str = ""  # how those saw the images, if not as the run does

    @classmethod
    def from_json(cls, line: storage.Json) -> Self:
        metric = tasks.by_metric(line.get("metric", "top1")).metrics[0]
        errors = GroupErrors(**line["evidence"], metric=metric) if "evidence" in line else None
        given = line.get("as_given")
        as_given = cls.from_json({"step": 0, "metric": metric.name} | given) if given else None
        details = line.get("classes"), line.get("chance"), as_given, line.get("view", "")
        return cls(line["step"], line["knn"], metric, line["images"], errors, *details)

    def __str__(self) -> str:
        return self.metric.format(self.value)

    @property
    def merit(self) -> float:
        return self.metric.merit(self.value)

    def against(self, other: "OnlineKnn") -> PairedTest:
        if self.errors and other.errors and self.images == other.images:
            return paired_test(self.errors, other.errors)
        if not self.metric.is_percent:
            return PairedTest(0.0, 1.0)
        # With only their scores, the two are taken to err independently.
        ours, theirs = self.value / 100, other.value / 100
        changed = round(self.images * ours * (1 - theirs)), round(self.images * theirs * (1 - ours))
        return sign_flip(np.repeat([1, -1], changed))
