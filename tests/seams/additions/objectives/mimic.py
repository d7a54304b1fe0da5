"""Regresses a frozen model's pooled features."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import nn

from sslvit.data.transforms.crops import RandomCrop
from sslvit.objectives.base import Objective, ObjectiveConfig, OneView


@dataclass
class MimicConfig(ObjectiveConfig):
    teacher: str | None = None


class Mimic(Objective):
    Config = MimicConfig
    frozen_models = ("teacher",)

    def __init__(self, config, backbone, teacher):
        super().__init__(config, backbone)
        self.teacher, self.head = teacher, nn.Linear(backbone.dim, teacher.backbone.dim)

    def transform(self):
        return OneView(RandomCrop(self.backbone.image_size, (0.5, 1)))

    def forward(self, batch, step):
        pooled = self.backbone.pooled(self.backbone.normalize(batch["images"]))
        return {"loss": F.mse_loss(self.head(pooled), self.teacher(batch["images"]).pooled)}
