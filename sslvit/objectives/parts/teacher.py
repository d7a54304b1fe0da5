"""A teacher that follows the student as an exponential moving average."""

import copy
from typing import Self

import torch
from torch import Tensor, nn

from sslvit.backbones.base import Backbone
from sslvit.distributed import local


class Teacher(nn.Module):
    """Its weights stay in fp32: half precision would round away updates this small."""

    def __init__(self, backbone: Backbone, heads: nn.ModuleDict) -> None:
        super().__init__()
        self.backbone, self.heads = copy.deepcopy(backbone), copy.deepcopy(heads)
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)  # so it never drops paths

    @torch.no_grad()
    def follow(self, backbone: Backbone, heads: nn.ModuleDict, share: Tensor | float) -> None:
        """Moves by that share of its distance to the student."""
        ours = [local(each) for each in self.parameters()]
        theirs = [local(each) for module in (backbone, heads) for each in module.parameters()]
        share = torch.as_tensor(share).to(ours[0])
        if share.is_cpu:
            for each, target in zip(ours, theirs, strict=True):
                each.lerp_(target, share)
        else:  # reading it would stall the device, and lerp has no fused kernel for a 0-d weight
            moves = torch._foreach_sub(theirs, ours)
            torch._foreach_mul_(moves, share)
            torch._foreach_add_(ours, moves)
