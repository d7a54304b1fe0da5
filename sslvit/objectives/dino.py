"""DINO (Caron et al., 2021): from any view, predict what an EMA teacher sees in another.

With `region_loss`, EsViT (Li et al., 2022) asks the same of each region of a view.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sslvit.backbones.base import Backbone, Features
from sslvit.data.loading.batches import Batch
from sslvit.objectives.parts.multicrop import by_image
from sslvit.objectives.parts.self_distillation import (
    Centre,
    SelfDistillation,
    SelfDistillationConfig,
    region_loss,
    target_statistics,
)
from sslvit.runtime.schedules import Step


@dataclass
class DINOConfig(SelfDistillationConfig):
    """The settings of DINO.

    Attributes:
        region_loss: Add EsViT's region loss.
    """

    region_loss: bool = False


class DINO(SelfDistillation):
    Config = DINOConfig
    config: DINOConfig
    thread_safe = True

    def __init__(self, config: DINOConfig, backbone: Backbone) -> None:
        if not backbone.pretrained:
            backbone.init_class_token(std=0.02)
        heads = ["view", "region"] if config.region_loss else ["view"]
        super().__init__(config, backbone, heads)
        self.centres = nn.ModuleDict(
            {name: Centre(config.prototypes, config.centre_momentum) for name in heads}
        )

    def forward(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        views, images = self.views(batch), len(batch["global"])
        if not self.config.region_loss:
            teacher_pooled = self.teacher.backbone.pooled(views[0])
            student_pooled = [self.backbone.pooled(same_size) for same_size in views]
            return self._view_loss(student_pooled, teacher_pooled, images, step)

        teacher = self.teacher.backbone(views[0])
        student = [self.backbone(same_size) for same_size in views]
        outputs = self._view_loss([view.pooled for view in student], teacher.pooled, images, step)
        regions, mean_regions = self._region_loss(student, teacher, images, step)
        return outputs | {
            "loss": (outputs["loss"] + regions) / 2,
            "view_loss": outputs["loss"],
            "region_loss": regions,
            "region": mean_regions,
        }

    def _view_loss(
        self, student: list[Tensor], teacher: Tensor, images: int, step: Step
    ) -> dict[str, Tensor]:
        targets, mean_logits = self._targets("view", by_image([teacher], images), step)
        logits = self.heads["view"](by_image(student, images))
        loss = self.view_loss(logits, targets, self.config.student_temp)
        return {"loss": loss, "view": mean_logits, **target_statistics(targets)}

    def _targets(self, head: str, features: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        logits = self.teacher.heads[head](features)
        mean = logits.flatten(0, -2).mean(dim=0, dtype=torch.float32)
        return self.centres[head](logits, self.teacher_temp(step)), mean

    def _region_loss(
        self, student: list[Features], teacher: Features, images: int, step: Step
    ) -> tuple[Tensor, Tensor]:
        teacher_regions = by_image([teacher.patches], images)  # [B, 2, L, D]
        targets, mean_logits = self._targets("region", teacher_regions, step)
        head, temperature = self.heads["region"], self.config.student_temp
        losses = []
        for same_size in student:
            regions = by_image([same_size.patches], images)
            loss = region_loss(head(regions), regions, targets, teacher_regions, temperature)
            losses.append(loss)
        pairs = torch.cat(losses, dim=1).mean(dim=0)  # [V, 2]
        return (pairs.sum() - pairs.diagonal().sum()) / (pairs.numel() - 2), mean_logits

    def after_step(self, step: Step, means: dict[str, Tensor]) -> dict[str, Tensor]:
        for name, centre in self.centres.items():
            centre.update(means[name])  # type: ignore[operator]
        return super().after_step(step, means)
