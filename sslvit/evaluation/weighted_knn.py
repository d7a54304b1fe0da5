"""DINO's weighted k-nearest-neighbour vote, among images or, for masks, among patches."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from accelerate import PartialState
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.evaluation.eval_split import EvalSplit
from sslvit.evaluation.examples import MOST_VALUES, Examples, examples_of
from sslvit.features.extraction import Extractor
from sslvit.features.neighbours import BANK_CHUNK, QUERY_CHUNK, nearest
from sslvit.runtime import distributed
from sslvit.runtime.console import say
from sslvit.runtime.storage import Json
from sslvit.tasks.base import Task
from sslvit.tasks.score import Score

TEMPERATURE = 0.07
DEFAULT_KS = (20, 10, 100, 200)  # DINO's; the first is the headline


@dataclass(frozen=True)
class KnnResult:
    by_k: dict[int, Score]  # the first is the headline

    @property
    def score(self) -> Score:
        return next(iter(self.by_k.values()))

    def to_json(self) -> Json:
        by_k = {str(k): {"score": each.value, **each.figures} for k, each in self.by_k.items()}
        return self.score.to_json() | {"k": next(iter(self.by_k)), "by_k": by_k}

    def describe(self) -> str:
        score = self.score
        by_k = ", ".join(f"k={k} {score.metric.format(s.value, 2)}" for k, s in self.by_k.items())
        voting = f"{score.train_samples:,} voting"
        return f"k-NN on {score.describe_images()}, {voting}: {by_k}\n{score.describe()}"


def score(
    backbone: Backbone, split: EvalSplit, extractor: Extractor, ks: Sequence[int] | None = None
) -> KnnResult:
    """Embed the images, and score the vote of each number of neighbours in `ks`."""
    folds = split.folds(partial(examples_of, backbone, extractor=extractor))
    voters = min(folds.train_sizes()) * folds.train.rows_per_image
    ks = ks or [k for k in DEFAULT_KS if k <= voters or k == DEFAULT_KS[0]]
    if max(ks) > voters:
        say(f"Only {voters:,} train images can vote, so k stops there.")
    ks = list(dict.fromkeys(min(k, voters) for k in ks))
    by_k = folds.predict(partial(predict, ks=ks, world=extractor.world))
    return KnnResult(dict(zip(ks, map(folds.score, by_k), strict=True)))


def predict(
    train: Examples,
    val: Examples,
    ks: Sequence[int],
    world: PartialState,
    most_values: int = MOST_VALUES,
) -> Tensor:
    """Return predictions [len(ks), N, ...]. If `val` is `train`, its own group never votes."""
    bank, task = train.rows(most_values), train.labelled.task
    groups = torch.from_numpy(train.labelled.groups)

    def predict_rows(queries: Tensor, images: Tensor) -> Tensor:
        apart = (groups[images], groups[bank.images]) if val is train else None
        possible = [min(k, len(bank.images)) for k in ks]
        return vote(bank.features, bank.labels, queries, possible, task, world, apart)

    return val.predict(predict_rows)


def vote(
    bank: Tensor,
    labels: Tensor,
    queries: Tensor,
    ks: Sequence[int],
    task: Task,
    world: PartialState,
    groups: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Return predictions [len(ks), Q, ...] for queries [Q, D], of which each rank takes a part."""
    mine = torch.arange(len(queries))[world.process_index :: world.num_processes]
    groups, quiet = groups and (groups[0][mine], groups[1]), task.dense or len(bank) < BANK_CHUNK
    similarity, index = nearest(queries[mine], bank, max(ks), world.device, quiet, groups)
    width = task.vote(torch.ones(1, 1), labels[None, :1]).shape[1]
    found = torch.zeros(len(ks), len(queries), width)
    importance = task.weights(labels).log()  # or a rare class would be outvoted in its own region
    for start in range(0, len(mine), QUERY_CHUNK):
        rows = slice(start, start + QUERY_CHUNK)
        for i, k in enumerate(ks):
            voters = index[rows, :k]
            logits = similarity[rows, :k].double() / TEMPERATURE + importance[voters]
            found[i, mine[rows]] = task.vote(logits.softmax(dim=1).nan_to_num(), labels[voters])
    return distributed.all_reduce(found.to(world.device), "sum").cpu()
