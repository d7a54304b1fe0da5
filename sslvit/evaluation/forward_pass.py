"""A frozen model's forward pass. It is never compiled, which would gain next to nothing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.backbones.layers.linear import held_in, use_onednn
from sslvit.runtime import hardware

_MOST_AT_ONCE = 8  # batches, each with activations of its own


@dataclass(frozen=True)
class ForwardPass:
    backbone: Backbone
    compute: Callable[[Tensor], Tensor]  # of normalised images
    device: torch.device
    precision: str
    forgiving: bool  # whether outputs that are not finite count as zeros

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:  # [B, width]
        with hardware.autocast(self.device, self.precision), _uncompiled():
            found = self.compute(self.backbone.normalize(images)).flatten(1)
        return found.nan_to_num(0, 0, 0) if self.forgiving else found

    @contextmanager
    def readied(self) -> Iterator[int]:
        """Gives how many batches may run at once. Afterwards the backbone can go on training."""
        # Of any other model, we know neither what stays in fp32 nor whether its pass has state.
        known = self.backbone.pretrains
        with ExitStack() as stack:
            stack.enter_context(_uncompiled())  # or one thread's pass would end it for the others
            if known and self.precision != "fp32":
                use_onednn(self.backbone)
                dtype = hardware.DTYPES[self.precision]
                stack.enter_context(held_in(dtype, self.backbone.blocks()))
            yield _MOST_AT_ONCE if known and self.device.type == "cpu" else 1


def _uncompiled() -> AbstractContextManager:
    """A run's checks find its blocks compiled, for other shapes."""
    return torch.compiler.set_stance("force_eager")
