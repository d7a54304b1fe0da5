"""LeJEPA (Balestriero and LeCun, 2025): an image's views agree, and all images form a Gaussian.

There is no teacher. The Gaussian, and the projector's BatchNorm, see one loss batch.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sslvit.backbones.base import Backbone
from sslvit.data.loading.batches import Batch
from sslvit.objectives.base import Fused, LossBatch, ObjectiveConfig
from sslvit.objectives.parts.multicrop import MultiCropConfig, MultiView, by_image
from sslvit.runtime import hardware
from sslvit.runtime.ranges import Count, ProperFraction
from sslvit.runtime.schedules import Step

_KNOTS, _LAST_KNOT = 17, 3.0  # the values of t at which characteristic functions are compared


@dataclass
class LeJEPAConfig(MultiCropConfig, ObjectiveConfig):
    """The settings of LeJEPA.

    Attributes:
        sigreg_weight: SIGReg's share of the loss: the paper's λ.
        directions: The random directions that it tests in a step.
    """

    sigreg_weight: ProperFraction[float] = 0.05
    directions: Count[int] = 1024
    head_width: Count[int] = 2048
    bottleneck: Count[int] = 128


class LeJEPA(MultiView):
    Config = LeJEPAConfig
    config: LeJEPAConfig
    pretrains = True
    couples_images = gathers = True
    default_loss_batch_size = None

    def __init__(self, config: LeJEPAConfig, backbone: Backbone) -> None:
        super().__init__(config, backbone, config)
        hidden = config.head_width
        self.projector = nn.Sequential(
            nn.Linear(backbone.dim, hidden, bias=False),
            BatchNorm(hidden),
            nn.ReLU(),
            nn.Linear(hidden, hidden, bias=False),
            BatchNorm(hidden),
            nn.ReLU(),
            nn.Linear(hidden, config.bottleneck),
        )
        self.characteristic = Fused(characteristic)

    def forward(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        pooled = [self.backbone.pooled(same_size) for same_size in self.views(batch)]
        z = self.project(by_image(pooled, len(batch["global"]))).float()  # [B, V, K]
        invariance = (z - z[:, :2].mean(dim=1, keepdim=True)).square().mean()
        with torch.autocast(z.device.type, enabled=False):
            sigreg = self.sigreg(z @ hardware.to_device(self.directions(step), z.device))
        loss = torch.lerp(invariance, sigreg, self.config.sigreg_weight)
        return {"loss": loss, "invariance_loss": invariance, "sigreg_loss": sigreg}

    def project(self, x: Tensor) -> Tensor:  # [B, V, D] to [B, V, K]
        for layer in self.projector:
            x = layer(x, self.loss_batch) if isinstance(layer, BatchNorm) else layer(x)
        return x

    def directions(self, step: Step) -> Tensor:  # [K, M]
        """Draw unit vectors that are new at each step, and the same on every rank."""
        shape = self.config.bottleneck, self.config.directions
        drawn = torch.randn(shape, generator=torch.Generator().manual_seed(step.index))
        return drawn / drawn.norm(dim=0)

    def sigreg(self, x: Tensor) -> Tensor:
        """Return the Epps-Pulley statistic of [B, V, M] against N(0, 1), averaged over V and M."""
        t = torch.linspace(0, _LAST_KNOT, _KNOTS, device=x.device)
        (real, imaginary), images = self.loss_batch.mean(self.characteristic(x, t), len(x))
        gaussian = (-t.square() / 2).exp()
        error = (real - gaussian).square() + imaginary.square()  # [V, M, T]
        return images * 2 * torch.trapezoid(error * gaussian, t).mean()  # twice, for t below 0


def characteristic(x: Tensor, t: Tensor) -> Tensor:  # [B, ...] and [T] to [2, ..., T]
    """Return the real and imaginary parts of the mean of exp(itx)."""
    angles = x[..., None] * t
    return torch.stack([angles.cos().mean(dim=0), angles.sin().mean(dim=0)])


class BatchNorm(nn.Module):
    """A BatchNorm that can span ranks, as torch's can only on GPUs. It never runs in eval."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, loss_batch: LossBatch) -> Tensor:  # [B, V, D]
        x = x.float()
        x = x - loss_batch.mean(x.mean(dim=(0, 1)), len(x))[0]
        variance, _ = loss_batch.mean(x.square().mean(dim=(0, 1)), len(x))
        return torch.addcmul(self.bias, x, self.weight * (variance + 1e-5).rsqrt())
