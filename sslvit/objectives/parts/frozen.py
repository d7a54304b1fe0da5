"""A model that an objective consults and never trains."""

import torch
from torch import Tensor

from sslvit.backbones.base import Backbone, Features


class Frozen:
    """It is no `nn.Module`, so the optimizer, DDP, FSDP and checkpoints never see its weights."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone.requires_grad_(False).eval()

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Features:
        """Of [B, C, H, W] between 0 and 255, which it normalises in its own way."""
        return self.backbone(self.backbone.normalize(images))
