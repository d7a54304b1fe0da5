"""timm's BEiT, at its own size."""

from typing import ClassVar

import torch
from timm.models.beit import Beit

from sslvit.backbones.base import Backbone, Features


class BEiT(Backbone):
    family = "BEiT"
    timm_class, timm_modules = Beit, ("beit",)
    pools = ("cls",)
    shape_args: ClassVar = {
        "patch_size": "patch_size",
        "width": "embed_dim",
        "heads": "num_heads",
        "depth": "depth",
        "layer_scale": "init_values",
    }

    def __init__(self, spec, weights=None):
        super().__init__(spec, weights)
        self.stride = self.patch_size

    def forward(self, images, mask=None, mask_token=None):
        x = self._stem(images, mask, mask_token).flatten(1, 2)
        x = torch.cat([self.net.cls_token.expand(len(x), -1, -1), x], dim=1)
        for block in self.blocks():
            x = block(x)
        x = self.net.norm(x)
        return Features(x[:, 0], x[:, 1:], x[:, :1])

    def blocks(self):
        return list(self.net.blocks)

    def layer_of(self, name):
        part, *rest = name.split(".")
        if part == "blocks":
            return int(rest[0]) + 1
        return len(self.net.blocks) + 1 if part in ("norm", "head") else 0

    def weights_for(self, spec):
        return self.net.state_dict()
