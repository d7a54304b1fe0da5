"""DINO's weighted k-nearest-neighbour vote. Q queries, N bank entries, D width."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import PartialState
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.evaluation.features import Extractor, counts
from sslvit.evaluation.labels import Labelled
from sslvit.runtime import distributed
from sslvit.runtime.console import Progress, warn
from sslvit.tasks.base import Task

TEMPERATURE = 0.07
DEFAULT_KS = (20, 10, 100, 200)  # DINO's; the first is the headline
BANK_CHUNK = 32768
QUERY_CHUNK = 1024  # with BANK_CHUNK, 128 MB of similarities at a time


def score(
    backbone: Backbone,
    train: Labelled,
    val: Labelled,
    extractor: Extractor,
    ks: Sequence[int] | None = None,
) -> dict[str, Any]:
    known, unseen = (extractor.features(backbone, part.source) for part in (train, val))
    train, val = train.part(known.samples), val.part(unseen.samples)
    bank, queries = known.values, unseen.values
    ks = ks or [k for k in DEFAULT_KS if k <= len(bank) or k == DEFAULT_KS[0]]
    if max(ks) > len(bank):
        warn(f"Only {len(bank):,} train images can vote, so k stops there.")
    ks = list(dict.fromkeys(min(k, len(bank)) for k in ks))
    answers = classify(bank, train.labels, queries, ks, train.task, extractor.world)
    results = [val.score(of_k) for of_k in answers]
    by_k = {
        str(k): {key: result[key] for key in ("score", *train.task.figures)}
        for k, result in zip(ks, results, strict=True)
    }
    return results[0] | {"k": ks[0], "by_k": by_k} | counts(known, unseen)


def classify(
    bank: Tensor,
    labels: Tensor,
    queries: Tensor,
    ks: Sequence[int],
    task: Task,
    world: PartialState,
) -> Tensor:
    """The task's answers, [len(ks), Q, ...]. Each rank searches for its part of the queries."""
    mine = torch.arange(len(queries))[world.process_index :: world.num_processes]
    similarity, index = nearest(queries[mine], bank, max(ks), world.device)
    example = task.answers_of_votes(torch.ones(1, len(task.classes)))
    answers = example.new_zeros(len(ks), len(queries), example.shape[1])
    for start in range(0, len(mine), QUERY_CHUNK):
        rows = slice(start, start + QUERY_CHUNK)
        for i, k in enumerate(ks):
            votes = vote(similarity[rows, :k], labels[index[rows, :k]], len(task.classes))
            answers[i, mine[rows]] = task.answers_of_votes(votes).to(answers)
    return distributed.over_ranks(answers.to(world.device), "sum").cpu()


def nearest(
    queries: Tensor, bank: Tensor, k: int, device: torch.device, quiet: bool = False
) -> tuple[Tensor, Tensor]:
    """Cosine similarity and bank index [Q, k] of the k nearest, nearest first.

    The bank passes through the device a chunk at a time, and is never copied whole.
    """
    queries = F.normalize(queries.to(device))
    best = torch.full((len(queries), k), -torch.inf, device=device)
    where = torch.zeros((len(queries), k), dtype=torch.long, device=device)
    with Progress("Searching", len(bank), quiet=quiet) as progress:
        for first in range(0, len(bank), BANK_CHUNK):
            chunk = F.normalize(bank[first : first + BANK_CHUNK].to(device))
            for start in range(0, len(queries), QUERY_CHUNK):
                rows = slice(start, start + QUERY_CHUNK)
                similarity, index = (queries[rows] @ chunk.T).topk(min(k, len(chunk)))
                best[rows], winners = torch.cat([best[rows], similarity], dim=1).topk(k)
                where[rows] = torch.cat([where[rows], index + first], dim=1).gather(1, winners)
            progress.advance(len(chunk))
    return best.cpu(), where.cpu()


def vote(similarity: Tensor, labels: Tensor, classes: int) -> Tensor:  # [Q, classes]
    weights = (similarity.double() / TEMPERATURE).exp()
    return weights.new_zeros(len(weights), classes).scatter_add_(1, labels, weights)
