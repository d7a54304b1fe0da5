"""What DINO and its successors share: heads, an EMA teacher and their schedules."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from sslvit.backbones.base import Backbone
from sslvit.objectives.base import ObjectiveConfig
from sslvit.objectives.parts.fused import Fused
from sslvit.objectives.parts.head import ProjectionHead
from sslvit.objectives.parts.losses import view_loss
from sslvit.objectives.parts.multicrop import MultiCropConfig
from sslvit.objectives.parts.multiview import MultiView
from sslvit.objectives.parts.teacher import EMATeacher
from sslvit.runtime.ranges import FIRST_AND_LAST, Count, Fraction, Positive, Range
from sslvit.runtime.schedules import Step, cosine, ramp

_LEAST_INFORMATION = 0.05  # nats
_SEVERAL = Range("at least 2", lambda count: count > 1)
Temperatures = Annotated[Positive[list[float]], FIRST_AND_LAST]
Momenta = Annotated[Fraction[list[float]], FIRST_AND_LAST]  # of the EMA teacher


@dataclass
class SelfDistillationConfig(MultiCropConfig, ObjectiveConfig):
    prototypes: Annotated[int, _SEVERAL] = 65536
    head_width: Count[int] = 2048
    bottleneck: Count[int] = 256
    train_gain: bool = False
    freeze_last_layer: Fraction[float] = 0.01
    student_temp: Positive[float] = 0.1
    teacher_temp: Temperatures = field(default_factory=lambda: [0.04, 0.04])
    temp_warmup: Fraction[float] = 0.3
    temp_stairs: Annotated[int | None, _SEVERAL] = None
    momentum: Momenta = field(default_factory=lambda: [0.996, 1.0])
    centre_momentum: Fraction[float] = 0.9


class SelfDistillation(MultiView):
    config: SelfDistillationConfig
    pretrains = True
    loss_should_fall = False

    def __init__(
        self, config: SelfDistillationConfig, backbone: Backbone, heads: list[str]
    ) -> None:
        super().__init__(config, backbone, config)
        shape = backbone.dim, config.head_width, config.bottleneck, config.prototypes
        self.heads = nn.ModuleDict(
            {name: ProjectionHead(*shape, config.train_gain) for name in heads}
        )
        self.teacher = EMATeacher(backbone, self.heads)
        self.view_loss = Fused(view_loss)

    def teacher_temp(self, step: Step) -> float:
        first, last = self.config.teacher_temp
        return ramp(first, last, self.config.temp_warmup, step.progress, self.config.temp_stairs)

    def after_step(self, step: Step, means: dict[str, Tensor]) -> dict[str, Tensor]:
        first, last = self.config.momentum
        weight = (1 - cosine(first, last, step.progress)) * step.applied
        self.teacher.update(self.backbone, self.heads, weight)
        # A collapsed teacher, flat or sharp, is as sure of the batch as of any one image in it.
        of_batch, of_one = torch.special.entr(means["targets"]).sum(), means["entropy"][0]
        return {
            "teacher_entropy": of_one / math.log(self.config.prototypes),
            "teacher_information": of_batch - of_one,
            "prototypes_used": of_batch.exp(),
        }

    @staticmethod
    def diagnose(logged: Mapping[str, float]) -> str | None:
        if logged["teacher_information"] > _LEAST_INFORMATION:
            return None
        if logged["teacher_entropy"] > 0.5:
            return (
                "Collapse to uniform: the teacher gives every image the same flat answer. Try a "
                "lower objective.teacher_temp, or in a short run a lower objective.momentum."
            )
        return (
            "Collapse to one prototype: the teacher gives every image the same sharp answer. Try "
            "a lower objective.centre_momentum, or a lower optim.lr."
        )

    def param_options(self, name: str, parameter: nn.Parameter) -> dict[str, Any]:
        frozen = self.config.freeze_last_layer if ".last_layer." in name else 0.0
        return super().param_options(name, parameter) | {"frozen_until": frozen}

    def encoder(self) -> Backbone:
        return self.teacher.backbone


def target_statistics(targets: Tensor) -> dict[str, Tensor]:
    """Of the teacher's [B, 2, K], for `SelfDistillation.after_step`."""
    entropy = -(targets * targets.clamp_min(1e-30).log()).sum(dim=-1).mean()
    return {"targets": targets.mean(dim=(0, 1)), "entropy": entropy[None]}
