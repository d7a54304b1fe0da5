"""DINOv2 (Oquab et al., 2024): DINO, iBOT's loss on masked patches, and KoLeo's spreading."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn

from sslvit.backbones.base import Backbone, Features, enlarge
from sslvit.backbones.spec import Size
from sslvit.data.images.decoder import Pixels
from sslvit.data.loading.batches import Batch, Transform
from sslvit.errors import require
from sslvit.objectives.base import Fused
from sslvit.objectives.parts.masks import random_blocks, random_cells
from sslvit.objectives.parts.multicrop import by_image
from sslvit.objectives.parts.self_distillation import (
    Centre,
    SelfDistillation,
    SelfDistillationConfig,
    koleo_loss,
    patch_loss,
    sinkhorn,
    target_statistics,
)
from sslvit.runtime.ranges import FractionInterval, NonNegative
from sslvit.runtime.schedules import Step


@dataclass
class DINOv2Config(SelfDistillationConfig):
    """The settings of DINOv2.

    Attributes:
        targets: Balance the teacher's targets by `centring` or `sinkhorn`.
        shared_head: Use one head for the DINO and iBOT losses.
        mask_shape: Mask rectangular `blocks`, or single `cells`.
        patch_weight: The weight of iBOT's loss.
        koleo_weight: The weight of the KoLeo loss.
    """

    train_gain: bool = True
    targets: Literal["centring", "sinkhorn"] = "centring"
    shared_head: bool = True
    mask_ratio: FractionInterval = field(default_factory=lambda: [0.1, 0.5])
    mask_shape: Literal["blocks", "cells"] = "blocks"
    patch_weight: NonNegative[float] = 1.0
    koleo_weight: NonNegative[float] = 0.1


class DINOv2(SelfDistillation):
    Config = DINOv2Config
    config: DINOv2Config
    gathers = True

    def __init__(self, config: DINOv2Config, backbone: Backbone) -> None:
        super().__init__(config, backbone, ["view"] if config.shared_head else ["view", "patch"])
        self.couples_images = config.targets == "sinkhorn" or config.koleo_weight > 0
        # The authors' Sinkhorn sees the whole batch, and their KoLeo the 64 images of one GPU.
        self.default_loss_batch_size = None if config.targets == "sinkhorn" else 64
        self.patch_head = "view" if config.shared_head else "patch"
        self.mask_token = nn.Parameter(torch.zeros(1, backbone.stem_dim))
        self.view_centre = Centre(config.prototypes, config.centre_momentum)
        self.patch_centre = Centre(config.prototypes, config.centre_momentum)
        self.patch_loss = Fused(patch_loss)
        self.transform()  # which refuses masks that do not fit

    def transform_at(self, size: Size) -> Transform:
        grid = self.backbone.grid_at(size)
        require(
            self._most_masked(grid) > 0 and (min(grid) > 2 or self.config.mask_shape == "cells"),
            "objective.mask_ratio and objective.mask_shape would mask nothing in a grid of "
            f"{grid[0]}x{grid[1]} patches. Use larger views or a smaller backbone.patch_size.",
        )
        return MaskedMultiCrop(super().transform_at(size), grid, self.config)

    def _most_masked(self, grid: Sequence[int]) -> int:
        return int(grid[0] * grid[1] * self.config.mask_ratio[1])

    def forward(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        config, views, masks = self.config, self.views(batch), batch["masks"]
        images = len(masks)
        teacher = self.teacher.backbone(views[0])
        student = self.backbone(views[0], masks.flatten(0, 1), self.mask_token)
        local = [self.backbone.pooled(same_size) for same_size in views[1:]]

        # The masked patches of an image, padded to one length so that no shape depends on data.
        real, places = masks.flatten(1).byte().topk(self._most_masked(masks.shape[2:]))  # [B, M]
        real = real.bool()

        def masked_patches(features: Features) -> Tensor:  # [B, M, D]
            both_views = features.patches.reshape(images, -1, self.backbone.dim)
            return both_views.take_along_dim(places[..., None], dim=1)

        view_logits = self.teacher.heads["view"](by_image([teacher.pooled], images))  # [B, 2, K]
        patch_logits = self.teacher.heads[self.patch_head](masked_patches(teacher))  # [B, M, K]
        view_targets, patch_targets = self._targets(view_logits, patch_logits, real, step)

        pooled = by_image([student.pooled, *local], images)  # [B, V, D]
        view = self.view_loss(self.heads["view"](pooled), view_targets, config.student_temp)
        logits = self.heads[self.patch_head](masked_patches(student))
        # The mean is over both global views, of which the clean one adds nothing.
        patch = self.patch_loss(logits, patch_targets, real, config.student_temp).mean() / 2
        first, second = self.loss_batch.gather(pooled[:, :2]).unbind(1)
        koleo = koleo_loss(first) + koleo_loss(second)
        return {
            "loss": view + config.patch_weight * patch + config.koleo_weight * koleo,
            "view_loss": view,
            "patch_loss": patch,
            "koleo_loss": koleo,
            "view": view_logits.mean(dim=(0, 1), dtype=torch.float32),
            "patch": (patch_logits * real[..., None]).mean(dim=(0, 1), dtype=torch.float32),
            "real": real.float().mean()[None],
            **target_statistics(view_targets),
        }

    def _targets(
        self, views: Tensor, patches: Tensor, real: Tensor, step: Step
    ) -> tuple[Tensor, Tensor]:
        temperature = self.teacher_temp(step)
        if self.config.targets == "sinkhorn":
            return (
                sinkhorn(views, temperature, loss_batch=self.loss_batch),
                sinkhorn(patches, temperature, real, loss_batch=self.loss_batch),
            )
        return self.view_centre(views, temperature), self.patch_centre(patches, temperature)

    def after_step(self, step: Step, means: dict[str, Tensor]) -> dict[str, Tensor]:
        self.view_centre.update(means["view"])
        self.patch_centre.update(means["patch"] / means["real"].clamp_min(1e-12))
        return super().after_step(step, means)

    def pictures(self, batch: Batch) -> dict[str, Tensor]:
        rows = super().pictures(batch)
        for title, mask in zip(rows, batch["masks"].unbind(1), strict=False):
            rows[title] = rows[title] * ~enlarge(mask, self.backbone.image_size)[:, None]
        return rows


@dataclass(frozen=True)
class MaskedMultiCrop:
    """The crops, with a mask over one of the two global ones: half of those in any batch."""

    multicrop: Transform
    grid: Size
    config: DINOv2Config

    def __call__(self, image: Pixels) -> Batch:
        draw = random_blocks if self.config.mask_shape == "blocks" else random_cells
        count = int(self.grid[0] * self.grid[1] * random.uniform(*self.config.mask_ratio))
        masks = torch.zeros(2, *self.grid, dtype=torch.bool)
        masks[random.randrange(2)] = draw(self.grid, count)
        return self.multicrop(image) | {"masks": masks}
