"""The pooling of an attentive probe (Psomas et al., 2025). Q queries."""

import math

import torch
from torch import Tensor, nn

_MOST_QUERIES = 32


class AttentivePool(nn.Module):
    """A pooling in which each learned query gives one slice of the output. It starts as a mean."""

    def __init__(self, width: int) -> None:
        super().__init__()
        queries = math.gcd(width, _MOST_QUERIES)
        self.queries = nn.Parameter(torch.zeros(queries, width))
        self.values = nn.Parameter(torch.eye(width).unflatten(0, (queries, -1)))  # [Q, D/Q, D]

    def forward(self, patches: Tensor) -> Tensor:  # [B, L, D] to [B, D]
        attention = (patches @ self.queries.T / math.sqrt(patches.shape[2])).softmax(dim=1)
        # Pooling first spares a projection of every patch.
        return torch.einsum("bqd,qed->bqe", attention.mT @ patches, self.values).flatten(1)
