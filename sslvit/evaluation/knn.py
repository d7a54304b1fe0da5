"""DINO's weighted k-nearest-neighbour vote. Q queries, N bank entries, D width."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.console import Progress, warn
from sslvit.evaluation.features import Extractor
from sslvit.evaluation.labels import Labelled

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
    accelerator = extractor.accelerator
    bank = extractor.features(backbone, train.source, train.samples)
    queries = extractor.features(backbone, val.source, val.samples)
    ks = ks or [k for k in DEFAULT_KS if k <= len(bank) or k == DEFAULT_KS[0]]
    if max(ks) > len(bank):
        warn(f"Only {len(bank):,} train images can vote, so k stops there.")
    ks = list(dict.fromkeys(min(k, len(bank)) for k in ks))

    mine = torch.arange(len(queries))[accelerator.process_index :: accelerator.num_processes]
    similarity, index = nearest(queries[mine], bank, max(ks), accelerator.device)
    hits = count_hits(similarity, train.labels[index], val.labels[mine], ks)
    hits = accelerator.reduce(hits.to(accelerator.device), "sum")
    by_k = {
        str(k): {"top1": 100 * top1 / len(queries), "top5": 100 * top5 / len(queries)}
        for k, (top1, top5) in zip(ks, hits.tolist(), strict=True)
    }
    return {
        **by_k[str(ks[0])],
        "k": ks[0],
        "samples": len(queries),
        "train_samples": len(bank),
        "classes": len(train.source.classes),
        "pool": backbone.spec.pool,
        "image_size": list(backbone.spec.image_size),
        "precision": extractor.precision,
        "by_k": by_k,
    }


def nearest(queries: Tensor, bank: Tensor, k: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Cosine similarity and bank index [Q, k] of the k nearest, nearest first.

    The bank passes through the device a chunk at a time, and is never copied whole.
    """
    queries = F.normalize(queries.to(device))
    best = torch.full((len(queries), k), -torch.inf, device=device)
    where = torch.zeros((len(queries), k), dtype=torch.long, device=device)
    with Progress("Searching", len(bank)) as progress:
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


def count_hits(similarity: Tensor, labels: Tensor, truth: Tensor, ks: Sequence[int]) -> Tensor:
    """Right answers [len(ks), 2] in first place and in the first five."""
    hits = torch.zeros(len(ks), 2, dtype=torch.long)
    for start in range(0, len(truth), QUERY_CHUNK):
        rows = slice(start, start + QUERY_CHUNK)
        classes = int(labels[rows].max()) + 1
        for i, k in enumerate(ks):
            votes = vote(similarity[rows, :k], labels[rows, :k], classes)
            weight, ranked = votes.sort(dim=1, descending=True, stable=True)
            # A class that no neighbour named is no answer, even if it fills a place.
            right = (ranked[:, :5] == truth[rows, None]) & (weight[:, :5] > 0)
            hits[i] += torch.stack([right[:, 0].sum(), right.sum()])
    return hits
