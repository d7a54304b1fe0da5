"""From the teacher's logits to the distributions that the student learns, without collapse."""

import torch
from torch import Tensor, nn

from sslvit.objectives.parts.loss_batch import ON_EVERY_RANK, LossBatch


class Centre(nn.Module):
    """A running mean of the teacher's logits, which is taken off before sharpening."""

    value: Tensor

    def __init__(self, prototypes: int, momentum: float) -> None:
        super().__init__()
        self.momentum = momentum
        self.register_buffer("value", torch.zeros(prototypes))

    def forward(self, logits: Tensor, temperature: float) -> Tensor:  # [..., K]
        return (logits - self.value).div_(temperature).softmax(dim=-1)

    def update(self, mean_logits: Tensor) -> None:
        self.value.lerp_(mean_logits, 1 - self.momentum)


def sinkhorn(
    logits: Tensor,
    temperature: float,
    real: Tensor | None = None,
    rounds: int = 3,
    loss_batch: LossBatch = ON_EVERY_RANK,
) -> Tensor:  # [..., K]
    """Return distributions that use the prototypes about equally over the loss batch.

    Rows where `real` is false are padding and take no part.
    """
    scores = logits.flatten(0, -2).float() / temperature
    if real is not None:
        scores.masked_fill_(~real.reshape(-1, 1), torch.finfo(scores.dtype).min)
    # The first round cancels any factor per prototype, so this one only prevents overflow.
    q = scores.sub_(loss_batch.reduce(scores.amax(dim=0), "max")).exp_()
    for _ in range(rounds):
        q /= loss_batch.reduce(q.sum(dim=0), "sum")
        q /= q.sum(dim=1, keepdim=True).clamp_min(torch.finfo(q.dtype).tiny)
    return q.view(logits.shape)
