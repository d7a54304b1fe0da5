"""DINO's weighted k-nearest-neighbour vote, among images or, for masks, among patches."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from accelerate import PartialState
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.evaluation.examples import MOST_VALUES, Examples, examples_of
from sslvit.evaluation.features import Extractor
from sslvit.evaluation.neighbours import BANK_CHUNK, QUERY_CHUNK, nearest
from sslvit.evaluation.protocol import Protocol
from sslvit.runtime import distributed
from sslvit.runtime.console import say
from sslvit.tasks.base import Task

TEMPERATURE = 0.07
DEFAULT_KS = (20, 10, 100, 200)  # DINO's; the first is the headline


def score(
    backbone: Backbone, protocol: Protocol, extractor: Extractor, ks: Sequence[int] | None = None
) -> dict[str, Any]:
    rounds = protocol.rounds(partial(examples_of, backbone, extractor=extractor))
    voters = min(rounds.train_sizes()) * rounds.train.rows_per_image
    ks = ks or [k for k in DEFAULT_KS if k <= voters or k == DEFAULT_KS[0]]
    if max(ks) > voters:
        say(f"Only {voters:,} train images can vote, so k stops there.")
    ks = list(dict.fromkeys(min(k, voters) for k in ks))
    by_k = rounds.answers(partial(answers, ks=ks, world=extractor.world))
    results = [rounds.val.labelled.score(of_k) for of_k in by_k]
    figures = {
        str(k): {key: result[key] for key in ("score", *protocol.train.task.figures)}
        for k, result in zip(ks, results, strict=True)
    }
    return results[0] | {"k": ks[0], "by_k": figures} | rounds.facts()


def answers(
    train: Examples,
    val: Examples,
    ks: Sequence[int],
    world: PartialState,
    most_values: int = MOST_VALUES,
) -> Tensor:
    """[len(ks), N, ...]. If `val` is `train`, no image hears from its own group."""
    bank, task = train.rows(most_values), train.labelled.task
    groups = torch.from_numpy(train.labelled.groups)

    def of_rows(queries: Tensor, images: Tensor) -> Tensor:
        apart = (groups[images], groups[bank.images]) if val is train else None
        return classify(
            bank.features,
            bank.labels,
            queries,
            [min(k, len(bank.images)) for k in ks],
            task,
            world,
            apart,
        )

    return val.answers(of_rows)


def classify(
    bank: Tensor,
    labels: Tensor,
    queries: Tensor,
    ks: Sequence[int],
    task: Task,
    world: PartialState,
    groups: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """The task's answers, [len(ks), Q, ...]. Each rank searches for its part of the queries."""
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
    return distributed.over_ranks(found.to(world.device), "sum").cpu()
