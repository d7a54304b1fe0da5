"""An exact search by cosine similarity. Q queries, N bank entries."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.runtime.console import Progress

BANK_CHUNK = 32768
QUERY_CHUNK = 1024  # with BANK_CHUNK, 128 MB of similarities at a time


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
