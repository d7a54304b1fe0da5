"""SimCLR's loss (Chen et al., 2020) on the backbone's own features.

There is no head to learn first and no teacher to run, so every step goes into the features that
are scored. Each view of a ViT keeps only some of its patches, as in FLIP (Li et al., 2023).
"""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.backbones.layers.patches import put_patches, take_patches
from sslvit.backbones.spec import Size
from sslvit.data.images.decoder import Pixels
from sslvit.data.loading.batches import Batch, Transform
from sslvit.errors import require
from sslvit.objectives.base import ObjectiveConfig
from sslvit.objectives.parts.multicrop import Jitter, MultiCropConfig, MultiView
from sslvit.runtime.ranges import BelowOne, Fraction, FractionInterval, Positive
from sslvit.runtime.schedules import Step


@dataclass
class InfoNCEConfig(ObjectiveConfig):
    """The settings of InfoNCE.

    Attributes:
        temperature: Divides the cosines. A higher one makes coarser clusters.
    """

    temperature: Positive[float] = 0.15
    mask_ratio: BelowOne[float] = 0.5
    crop_area: FractionInterval = field(default_factory=lambda: [0.5, 1.0])
    flip: bool = True
    turns: bool = False
    jitter: Jitter = field(default_factory=lambda: [0.2, 0.2, 0.1, 0.02])
    grey_prob: Fraction[float] = 0.0


class InfoNCE(MultiView):
    Config = InfoNCEConfig
    config: InfoNCEConfig
    couples_images = gathers = True
    default_loss_batch_size = None

    def __init__(self, config: InfoNCEConfig, backbone: Backbone) -> None:
        crops = MultiCropConfig(
            crop_area=config.crop_area,
            local_crops=0,
            flip=config.flip,
            turns=config.turns,
            jitter=config.jitter,
            grey_prob=config.grey_prob,
            blur_prob=[0, 0, 0],
            solarize_prob=[0, 0, 0],
        )
        super().__init__(config, backbone, crops)
        self.drops = backbone.drops_patches and config.mask_ratio > 0

    def transform_at(self, size: Size) -> Transform:
        require(
            self.backbone.pretrains or size == self.backbone.image_size,
            f"{self.backbone.spec.architecture} trains at one size. Set train.resolutions=null.",
        )
        return TwoViews(super().transform_at(size), math.prod(self.backbone.grid_at(size)))

    def forward(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        (views,) = self.views(batch)
        if self.drops:
            keep, _ = self.kept_and_dropped(batch["shuffles"].flatten(0, 1))
            features = self.backbone.pooled_kept(views, keep)
        else:
            features = self.backbone.pooled(views)
        features = self.loss_batch.gather(features.unflatten(0, (-1, 2))).flatten(0, 1)
        return {"loss": info_nce(features, self.config.temperature)}

    def kept_and_dropped(self, shuffles: Tensor) -> tuple[Tensor, Tensor]:
        kept = max(1, round(shuffles.shape[1] * (1 - self.config.mask_ratio)))
        return shuffles[:, :kept], shuffles[:, kept:]

    def pictures(self, batch: Batch) -> dict[str, Tensor]:
        first, second = super().pictures(batch).values()
        rows = {"First view": first, "Second view": second}
        if self.drops:
            _, dropped = self.kept_and_dropped(batch["shuffles"][:, 1])
            blank = torch.zeros_like(take_patches(second, self.backbone.patch_size, dropped))
            rows["What the encoder sees of that"] = put_patches(second, dropped, blank)
        return rows


@dataclass(frozen=True)
class TwoViews:
    """Two views, each with its patches in a random order, of which the first are kept."""

    multicrop: Transform
    patches: int

    def __call__(self, image: Pixels) -> Batch:
        return self.multicrop(image) | {"shuffles": torch.rand(2, self.patches).argsort()}


def info_nce(features: Tensor, temperature: float) -> Tensor:
    """Return the loss of each view in [B·2, D] picking its partner from the others, by cosine."""
    with torch.autocast(features.device.type, enabled=False):
        z = F.normalize(features.float())
        logits = (z @ z.T / temperature).fill_diagonal_(-torch.inf)
    partners = torch.arange(len(z), device=z.device) ^ 1
    return F.cross_entropy(logits, partners)
