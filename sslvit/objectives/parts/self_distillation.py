"""What DINO and its successors share: heads, an EMA teacher and their schedules."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslvit.backbones.base import Backbone
from sslvit.objectives.base import ON_EVERY_RANK, Fused, LossBatch, ObjectiveConfig, ParamOptions
from sslvit.objectives.parts.multicrop import MultiCropConfig, MultiView
from sslvit.runtime.ranges import FIRST_AND_LAST, Count, Fraction, Positive, Range
from sslvit.runtime.schedules import Step, cosine, ramp
from sslvit.runtime.torch_internals import lerp_, local_shard, weight_norm

_MIN_INFORMATION = 0.05  # nats
_SINKHORN_ROUNDS = 3
_SEVERAL = Range("at least 2", lambda count: count > 1)
Temperatures = Annotated[Positive[list[float]], FIRST_AND_LAST]
Momenta = Annotated[Fraction[list[float]], FIRST_AND_LAST]  # of the EMA teacher


class ProjectionHead(nn.Module):
    """An MLP to a unit vector, then its cosine with each prototype, times that one's gain."""

    def __init__(
        self, dim: int, hidden: int, bottleneck: int, prototypes: int, train_gain: bool
    ) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(dim, hidden),
            nn.GELU(),
            nn.Linear(hidden, hidden),
            nn.GELU(),
            nn.Linear(hidden, bottleneck),
        )
        for linear in (layer for layer in self.mlp if isinstance(layer, nn.Linear)):
            nn.init.normal_(linear.weight, std=0.02)
            nn.init.zeros_(linear.bias)
        self.last_layer = _Prototypes(bottleneck, prototypes, train_gain)

    def forward(self, features: Tensor) -> Tensor:  # [..., D] to [..., K]
        return self.last_layer(F.normalize(self.mlp(features).float(), dim=-1))


class _Prototypes(nn.Module):
    """A weight-normalised linear layer without bias."""

    def __init__(self, dim: int, count: int, train_gain: bool) -> None:
        super().__init__()
        self.direction = nn.Linear(dim, count, bias=False).weight
        self.gain = nn.Parameter(torch.ones(count, 1), requires_grad=train_gain)
        self.product = Fused(_product)

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.direction, self.gain)


def _product(x: Tensor, direction: Tensor, gain: Tensor) -> Tensor:
    return F.linear(x, weight_norm(direction, gain))


class EMATeacher(nn.Module):
    """A moving average of the student, in fp32: half precision would round its updates away."""

    def __init__(self, backbone: Backbone, heads: nn.ModuleDict) -> None:
        super().__init__()
        self.backbone, self.heads = copy.deepcopy(backbone), copy.deepcopy(heads)
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)  # so it never drops paths

    @torch.no_grad()
    def update(self, backbone: Backbone, heads: nn.ModuleDict, weight: Tensor | float) -> None:
        """Move towards the student by the fraction `weight`, which is 1 - momentum."""
        teacher = [local_shard(p) for p in self.parameters()]
        student = [local_shard(p) for p in (*backbone.parameters(), *heads.parameters())]
        weight = torch.as_tensor(weight).to(teacher[0])
        if weight.is_cpu:  # one pass over memory, where a GPU needs three
            for ours, theirs in zip(teacher, student, strict=True):
                ours.lerp_(theirs, weight)
        else:
            lerp_(teacher, student, weight)


class Centre(nn.Module):
    """A running mean of the teacher's logits, which is taken off before sharpening."""

    value: Tensor

    def __init__(self, prototypes: int, momentum: float) -> None:
        super().__init__()
        self.momentum = momentum
        self.register_buffer("value", torch.zeros(prototypes))

    def forward(self, logits: Tensor, temperature: float) -> Tensor:  # [..., K]
        return (logits - self.value).div_(temperature).softmax(dim=-1)

    def update(self, mean_logits: Tensor) -> None:
        self.value.lerp_(mean_logits, 1 - self.momentum)


def sinkhorn(
    logits: Tensor,
    temperature: float,
    real: Tensor | None = None,
    loss_batch: LossBatch = ON_EVERY_RANK,
) -> Tensor:  # [..., K]
    """Return distributions that use the prototypes about equally over the loss batch.

    Rows where `real` is false are padding and take no part.
    """
    scores = logits.flatten(0, -2).float() / temperature
    if real is not None:
        scores.masked_fill_(~real.reshape(-1, 1), torch.finfo(scores.dtype).min)
    # The first round cancels any factor per prototype, so this one only prevents overflow.
    q = scores.sub_(loss_batch.reduce(scores.amax(dim=0), "max")).exp_()
    for _ in range(_SINKHORN_ROUNDS):
        q /= loss_batch.reduce(q.sum(dim=0), "sum")
        q /= q.sum(dim=1, keepdim=True).clamp_min(torch.finfo(q.dtype).tiny)
    return q.view(logits.shape)


@dataclass
class SelfDistillationConfig(MultiCropConfig, ObjectiveConfig):
    """The settings of the projection head and the EMA teacher.

    Attributes:
        prototypes: The outputs of the projection head.
        head_width: Its hidden width.
        bottleneck: The narrow width after that.
        train_gain: Train the prototypes' norms: the opposite of the authors' `norm_last_layer`.
        freeze_last_layer: The share of the run in which the prototypes stay as they are.
        student_temp: The student's softmax temperature.
        teacher_temp: The teacher's first and last temperature.
        temp_warmup: The share of the run that takes it from one to the other.
        temp_stairs: The levels of that warm-up, if it is not to change at every step.
        momentum: The EMA teacher's first and last momentum, on a cosine.
        centre_momentum: That of the centre of the teacher's logits.
    """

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
        if logged["teacher_information"] > _MIN_INFORMATION:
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

    def param_options(self, name: str, parameter: nn.Parameter) -> ParamOptions:
        frozen = self.config.freeze_last_layer if ".last_layer." in name else 0.0
        return super().param_options(name, parameter) | {"frozen_until": frozen}

    def encoder(self) -> Backbone:
        return self.teacher.backbone


def target_statistics(targets: Tensor) -> dict[str, Tensor]:
    """Summarise the teacher's targets [B, 2, K] for `SelfDistillation.after_step`."""
    entropy = -(targets * targets.clamp_min(1e-30).log()).sum(dim=-1).mean()
    return {"targets": targets.mean(dim=(0, 1)), "entropy": entropy[None]}


def log_probabilities(logits: Tensor, temperature: float) -> Tensor:
    return (logits.float() / temperature).log_softmax(dim=-1)


def view_loss(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Return the mean cross-entropy of [B, V, K] to [B, 2, K], over pairs of different views."""
    log_p, views = log_probabilities(logits, temperature), logits.shape[1]
    # Cross-entropy is linear in each side, so all pairs cost one product of two sums.
    every_pair = (targets.sum(dim=1) * log_p.sum(dim=1)).sum(dim=-1)
    same_view = (targets * log_p[:, :2]).sum(dim=(1, 2))
    return (same_view - every_pair).mean() / (2 * (views - 1))


def region_loss(
    logits: Tensor, regions: Tensor, targets: Tensor, teacher_regions: Tensor, temperature: float
) -> Tensor:  # [B, V, 2]
    """Return EsViT's loss: each region learns from the most similar one of each teacher view.

    `logits` [B, V, R, K] and `regions` [B, V, R, D] are the student's; the teacher has
    `targets` [B, 2, L, K] and `teacher_regions` [B, 2, L, D].
    """
    with torch.no_grad(), torch.autocast(logits.device.type, enabled=False):
        theirs = F.normalize(teacher_regions.float(), dim=-1)
        match = torch.einsum("bvrd,btld->bvrtl", regions.float(), theirs).argmax(-1, keepdim=True)
    with torch.autocast(logits.device.type, enabled=False):
        # Scoring every pair of regions takes less memory than copying K targets for each match.
        log_p = log_probabilities(logits, temperature)
        entropy = -torch.einsum("bvrk,btlk->bvrtl", log_p, targets)
    return entropy.gather(-1, match)[..., 0].mean(dim=2)


def patch_loss(logits: Tensor, targets: Tensor, real: Tensor, temperature: float) -> Tensor:  # [B]
    """Return iBOT's cross-entropy of [B, M, K], averaged over the `real` [B, M] masked patches."""
    entropy = -(targets * log_probabilities(logits, temperature)).sum(dim=-1)
    return (entropy * real).sum(dim=1) / real.sum(dim=1).clamp_min(1)


def koleo_loss(features: Tensor) -> Tensor:
    """Return the KoLeo loss, which spreads [B, D] over the sphere by repelling nearest pairs."""
    if len(features) < 2:
        return features.new_zeros((), dtype=torch.float32)
    with torch.autocast(features.device.type, enabled=False):
        x = F.normalize(features.float(), dim=-1)
        nearest = (x @ x.T).detach().fill_diagonal_(-2).argmax(dim=1)
        return -((x - x.index_select(0, nearest)).norm(dim=-1) + 1e-8).log().mean()
