"""The running statistics of a backbone's BatchNorms, which change in `forward`."""

import torch
from torch import Tensor, nn

from sslvit.runtime import distributed

_RUNNING = ("running_mean", "running_var", "num_batches_tracked")


def statistics_of(backbone: nn.Module) -> list[Tensor]:
    return [buffer for name, buffer in backbone.named_buffers() if name.endswith(_RUNNING)]


def couple_images(backbone: nn.Module) -> bool:
    """Whether the backbone trains with BatchNorms, which make its images depend on each other."""
    return bool(statistics_of(backbone)) and any(p.requires_grad for p in backbone.parameters())


class Snapshot:
    """Taken before a step. After it, every rank has the same statistics, as a checkpoint does."""

    def __init__(self, backbone: nn.Module) -> None:
        self.buffers = statistics_of(backbone)
        self.before = self._joined() if self.buffers else torch.empty(0)

    def undo(self) -> None:
        self._set(self.before)

    def keep_if(self, applied: Tensor, ranks: int) -> None:
        """Averages the change over the ranks, or undoes it if the step was skipped."""
        if self.buffers:
            change = distributed.over_ranks(self._joined() - self.before, "sum") / ranks
            self._set((self.before + change).where(applied, self.before))

    def _joined(self) -> Tensor:
        return torch.cat([buffer.flatten().float() for buffer in self.buffers])

    def _set(self, joined: Tensor) -> None:
        parts = joined.split([buffer.numel() for buffer in self.buffers]) if self.buffers else ()
        for buffer, part in zip(self.buffers, parts, strict=True):
            buffer.copy_(part.view_as(buffer))
