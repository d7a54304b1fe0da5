"""The papers' linear probes: a linear layer on a frozen backbone, trained on augmented images."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import reconfigure
from sslvit.data.images.formats.base import Resolution
from sslvit.data.loading.batches import Batch, Transform
from sslvit.data.transforms.crops import RandomCrop
from sslvit.errors import require
from sslvit.objectives.base import ObjectiveConfig, OneView, Supervised
from sslvit.runtime.ranges import FractionInterval
from sslvit.runtime.schedules import Step
from sslvit.tasks.base import Task

_EPS = 1e-6
_MOMENTUM = 0.1


@dataclass
class LinearConfig(ObjectiveConfig):
    """The settings of the papers' linear probes.

    Attributes:
        last_blocks: Join the pooled outputs of the last so many blocks.
        mean_patch: Add the last block's mean patch.
        batch_norm: Apply BatchNorm to the features.
        resampling: Resize crops by `bicubic` or `bilinear` interpolation.
    """

    last_blocks: int = 1
    mean_patch: bool = False
    batch_norm: bool = False
    crop_area: FractionInterval = field(default_factory=lambda: [0.08, 1.0])
    flip: bool = True
    turns: bool = False
    resampling: Literal["bicubic", "bilinear"] = "bicubic"


class Linear(Supervised):
    Config = LinearConfig
    config: LinearConfig
    shardable = False
    default_loss_batch_size = 512  # MAE's, for each GPU
    moments: Tensor

    def __init__(self, config: LinearConfig, backbone: Backbone, task: Task) -> None:
        require(
            0 < config.last_blocks <= len(backbone.blocks()),
            f"objective.last_blocks must be from 1 to {len(backbone.blocks())}.",
        )
        # This head may see more than the pooled features, so it is no part of the backbone.
        super().__init__(config, reconfigure(backbone, classes=()).requires_grad_(False), task)
        self.couples_images = config.batch_norm
        blank = torch.zeros(1, *backbone.spec.input_size)
        width = self._features(blank).shape[1]
        self.head = nn.Linear(width, len(task.outputs))
        nn.init.normal_(self.head.weight, std=0.01)
        nn.init.zeros_(self.head.bias)
        # BatchNorm's running mean and variance, which `after_step` keeps equal on all ranks.
        self.register_buffer("moments", torch.stack([torch.zeros(width), torch.ones(width)]))

    def transform(self) -> Transform:
        config, size = self.config, self.backbone.image_size
        crop = RandomCrop(size, config.crop_area, config.flip, config.resampling, config.turns)
        return OneView(crop)

    def needed_resolution(self) -> Resolution:
        return RandomCrop(self.backbone.image_size, self.config.crop_area).resolution

    def forward(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        x = self._features(self.backbone.normalize(batch["images"]))
        variance, mean = torch.var_mean(x, dim=0, correction=0)
        logits = self._classify(x, mean, variance)
        unbiased = variance * len(x) / max(len(x) - 1, 1)
        return {
            "loss": self.task.training_loss(logits.float(), self.task.targets(batch["labels"])),
            "moments": torch.stack([mean, unbiased]),
        }

    def after_step(self, step: Step, means: dict[str, Tensor]) -> None:
        self.moments.lerp_(means["moments"], _MOMENTUM)

    def logits(self, images: Tensor) -> Tensor:
        x = self._features(images)
        with torch.autocast(x.device.type, enabled=False):  # half precision makes ties
            return self.task.unscale(self._classify(x, *self.moments))

    def _classify(self, x: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self.head((x - mean) * torch.rsqrt(variance + _EPS) if self.config.batch_norm else x)

    def _features(self, images: Tensor) -> Tensor:
        pooled, mean_patch = self.backbone.eval().pooled_by_block(images, self.config.last_blocks)
        return torch.cat([*pooled, *[mean_patch] * self.config.mean_patch], dim=1).float()
