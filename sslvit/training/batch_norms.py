"""The running statistics of a backbone's BatchNorms, which change in `forward`."""

import torch
from torch import Tensor, nn

from sslvit.runtime import distributed

_RUNNING = ("running_mean", "running_var", "num_batches_tracked")


def running_stats(backbone: nn.Module) -> list[Tensor]:
    return [buffer for name, buffer in backbone.named_buffers() if name.endswith(_RUNNING)]


def couple_images(backbone: nn.Module) -> bool:
    """Return whether the backbone trains with BatchNorms, which make images interdependent."""
    return bool(running_stats(backbone)) and any(p.requires_grad for p in backbone.parameters())


class Snapshot:
    """The statistics before a step. After it, all ranks hold the same, as a checkpoint does."""

    def __init__(self, backbone: nn.Module) -> None:
        self.buffers = running_stats(backbone)
        self.before = self._flatten() if self.buffers else torch.empty(0)

    def undo(self) -> None:
        self._assign(self.before)

    def keep_if(self, applied: Tensor, ranks: int) -> None:
        """Average the step's change over the ranks, or undo it if the step was skipped."""
        if self.buffers:
            change = distributed.all_reduce(self._flatten() - self.before, "sum") / ranks
            self._assign((self.before + change).where(applied, self.before))

    def _flatten(self) -> Tensor:
        return torch.cat([buffer.flatten().float() for buffer in self.buffers])

    def _assign(self, flat: Tensor) -> None:
        parts = flat.split([buffer.numel() for buffer in self.buffers]) if self.buffers else ()
        for buffer, part in zip(self.buffers, parts, strict=True):
            buffer.copy_(part.view_as(buffer))
