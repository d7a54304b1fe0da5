"""A teacher that follows the student as an exponential moving average."""

import copy
from typing import Self

import torch
from torch import nn

from sslvit.backbones.base import Backbone


class Teacher(nn.Module):
    """Its weights stay in fp32: half precision would round away updates this small."""

    def __init__(self, backbone: Backbone, heads: nn.ModuleDict) -> None:
        super().__init__()
        self.backbone, self.heads = copy.deepcopy(backbone), copy.deepcopy(heads)
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)  # so it never drops paths

    @torch.no_grad()
    def follow(self, backbone: Backbone, heads: nn.ModuleDict, momentum: float) -> None:
        student = [*backbone.parameters(), *heads.parameters()]
        torch._foreach_lerp_(list(self.parameters()), student, 1 - momentum)  # type: ignore[arg-type]
