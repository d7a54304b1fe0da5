"""A teacher whose weights are an exponential moving average (EMA) of the student's."""

import copy
from typing import Self

import torch
from torch import Tensor, nn

from sslvit.backbones.base import Backbone
from sslvit.runtime.torch_internals import lerp_, local_shard


class EMATeacher(nn.Module):
    """Its weights stay in fp32: half precision would round away updates this small."""

    def __init__(self, backbone: Backbone, heads: nn.ModuleDict) -> None:
        super().__init__()
        self.backbone, self.heads = copy.deepcopy(backbone), copy.deepcopy(heads)
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)  # so it never drops paths

    @torch.no_grad()
    def update(self, backbone: Backbone, heads: nn.ModuleDict, weight: Tensor | float) -> None:
        """Moves by `weight`, which is 1 - momentum, of its distance to the student."""
        teacher = [local_shard(p) for p in self.parameters()]
        student = [local_shard(p) for p in (*backbone.parameters(), *heads.parameters())]
        weight = torch.as_tensor(weight).to(teacher[0])
        if weight.is_cpu:  # one pass over memory, where a GPU needs three
            for ours, theirs in zip(teacher, student, strict=True):
                ours.lerp_(theirs, weight)
        else:
            lerp_(teacher, student, weight)
