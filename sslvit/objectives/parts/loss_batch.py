"""Where the images are that a loss compares: all on this rank, or spread over the ranks."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from sslvit.runtime import distributed


@dataclass(frozen=True)
class LossBatch:
    """The images that a loss compares, as one rank sees them."""

    spread: bool  # whether the other ranks hold some of them
    before: int = 0  # images on the lower ranks
    after: int = 0  # images on the higher ranks

    def gather(self, x: Tensor) -> Tensor:  # [B, ...] to [before + B + after, ...]
        """Join the rows of all ranks, with gradient."""
        if not (self.before or self.after):
            return x
        lower, higher = (x.new_zeros(count, *x.shape[1:]) for count in (self.before, self.after))
        mean, ranks = distributed.mean_over_ranks(torch.cat([lower, x, higher]).float(), 1)
        return mean * ranks

    def mean(self, mean: Tensor, count: int) -> tuple[Tensor, Tensor | int]:
        """Turn this rank's mean of `count` images into the mean of all, and their number."""
        return distributed.mean_over_ranks(mean, count) if self.spread else (mean, count)

    def reduce(self, tensor: Tensor, how: Literal["sum", "max"]) -> Tensor:
        """Reduce in place, without gradient, over the ranks that hold the images."""
        return distributed.over_ranks(tensor, how) if self.spread else tensor


# For runs that began without a `train.loss_batch_size`: their statistics cover one micro-batch of
# every rank, and they gather no features.
ON_EVERY_RANK = LossBatch(spread=True)
