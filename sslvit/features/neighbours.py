"""Searches for nearest neighbours. Q queries, N bank entries."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.runtime.console import Progress

BANK_CHUNK = 32768
QUERY_CHUNK = 1024  # with BANK_CHUNK, 128 MB of similarities at a time
_MOST_PAIRS = 1 << 31  # that `among` compares one by one, in about 10 s on two cores
_PROBED = 16  # cells of an index


def nearest(
    queries: Tensor,
    bank: Tensor,
    k: int,
    device: torch.device,
    quiet: bool = False,
    groups: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the cosine similarity and bank index [Q, k] of the k nearest, nearest first.

    With `groups` [Q] and [N], entries of a query's own group get a similarity of -inf.
    The bank passes through the device a chunk at a time, and is never copied whole.
    """
    queries = F.normalize(queries.to(device))
    best = torch.full((len(queries), k), -torch.inf, device=device)
    where = torch.zeros((len(queries), k), dtype=torch.long, device=device)
    own, others = (each.to(device) for each in groups) if groups else (None, None)
    with Progress("Searching", len(bank), quiet=quiet) as progress:
        for first in range(0, len(bank), BANK_CHUNK):
            columns = slice(first, first + BANK_CHUNK)
            chunk = F.normalize(bank[columns].to(device))
            for start in range(0, len(queries), QUERY_CHUNK):
                rows = slice(start, start + QUERY_CHUNK)
                similarity = queries[rows] @ chunk.T
                if own is not None and others is not None:
                    similarity.masked_fill_(own[rows, None] == others[columns], -torch.inf)
                similarity, index = similarity.topk(min(k, len(chunk)))
                best[rows], winners = torch.cat([best[rows], similarity], dim=1).topk(k)
                where[rows] = torch.cat([where[rows], index + first], dim=1).gather(1, winners)
            progress.advance(len(chunk))
    return best.cpu(), where.cpu()


def among(points: Tensor, k: int, queries: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the Euclidean distance and index [Q, k] of the nearest other `points` [N, D].

    The `queries` [Q] number some of the points, by default all. Among very many, a few of the
    neighbours are only nearly the nearest. Among k or fewer, each gets all the others.
    """
    own, k = torch.arange(len(points)) if queries is None else queries, min(k, len(points) - 1)
    if len(own) * len(points) > _MOST_PAIRS:
        distances, index = _by_index(points, points[own], k + 1)
    else:
        parts = points[own].split(max(QUERY_CHUNK * BANK_CHUNK // 8 // len(points), 64))
        found = [torch.cdist(part, points).topk(k + 1, largest=False) for part in parts]
        distances, index = map(torch.cat, zip(*found, strict=True))
    # Where points coincide, a query need not be its own first neighbour, nor among them at all.
    others = (index == own[:, None]).byte().argsort(stable=True)[:, :k]
    return distances.gather(1, others), index.gather(1, others)


def _by_index(points: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    import faiss

    cells = round(2 * math.sqrt(len(points)))
    index = faiss.IndexIVFFlat(faiss.IndexFlatL2(points.shape[1]), points.shape[1], cells)
    index.cp.max_points_per_centroid, index.cp.min_points_per_centroid = 64, 1
    index.train(points.numpy())
    index.add(points.numpy())
    index.nprobe = _PROBED
    squares, found = index.search(queries.numpy(), k)
    if (short := found[:, -1] < 0).any():  # their cells hold too few points
        index.nprobe = cells
        squares[short], found[short] = index.search(queries.numpy()[short], k)
    return torch.from_numpy(squares).clamp_min(0).sqrt(), torch.from_numpy(found)
