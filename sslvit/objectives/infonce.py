"""SimCLR's loss (Chen et al., 2020) on the backbone's own features, to adapt pretrained ones.

There is no head to learn first and no teacher to run, so every step goes into the features that
are scored. Each view of a ViT keeps only some of its patches, as in FLIP (Li et al., 2023).
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.backbones.layers.patches import put_patches, take_patches
from sslvit.data.images.decoder import Pixels
from sslvit.data.images.formats.base import Resolution
from sslvit.data.loading.batches import Batch, Transform
from sslvit.objectives.base import Objective, ObjectiveConfig
from sslvit.objectives.parts.fused import Fused
from sslvit.objectives.parts.multicrop import Jitter, MultiCrop, MultiCropConfig
from sslvit.runtime.ranges import BelowOne, Fraction, FractionInterval, Positive
from sslvit.runtime.schedules import Step


@dataclass
class InfoNCEConfig(ObjectiveConfig):
    temperature: Positive[float] = 0.15
    mask_ratio: BelowOne[float] = 0.5
    crop_area: FractionInterval = field(default_factory=lambda: [0.5, 1.0])
    flip: bool = True
    turns: bool = False
    jitter: Jitter = field(default_factory=lambda: [0.2, 0.2, 0.1, 0.02])
    grey_prob: Fraction[float] = 0.0


class InfoNCE(Objective):
    Config = InfoNCEConfig
    config: InfoNCEConfig
    reads_labels = False
    takes_tensors = takes_uint8 = True
    couples_images = True

    def __init__(self, config: InfoNCEConfig, backbone: Backbone) -> None:
        super().__init__(config, backbone)
        views = MultiCropConfig(
            crop_area=config.crop_area,
            local_crops=0,
            flip=config.flip,
            turns=config.turns,
            jitter=config.jitter,
            grey_prob=config.grey_prob,
            blur_prob=[0, 0, 0],
            solarize_prob=[0, 0, 0],
        )
        self.multicrop = MultiCrop(views, backbone)
        self.colour = Fused(self.multicrop.colour.apply)
        self.kept = max(1, round(backbone.num_patches * (1 - config.mask_ratio)))
        self.drops = backbone.drops_patches and config.mask_ratio > 0

    def transform(self) -> Transform:
        return TwoViews(self.multicrop, self.backbone.num_patches)

    def needed_resolution(self) -> Resolution:
        return self.multicrop.crops["global"].resolution

    def forward(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        views = self.views(batch)
        if self.drops:
            keep = batch["shuffles"].flatten(0, 1)[:, : self.kept]
            features = self.backbone.pooled_kept(views, keep)
        else:
            features = self.backbone.pooled(views)
        return {"loss": info_nce(features, self.config.temperature)}

    def views(self, batch: Batch) -> Tensor:
        """[B·2, C, H, W]; an image's two views are adjacent."""
        (crops,) = self.multicrop.crops_in(batch)
        return self.backbone.normalize(self.colour(*crops))

    def pictures(self, batch: Batch) -> dict[str, Tensor]:
        views = self.views(batch)
        rows = {"First view": views[0::2], "Second view": views[1::2]}
        if self.drops:
            second, left_out = views[1::2], batch["shuffles"][:, 1, self.kept :]
            blank = torch.zeros_like(take_patches(second, self.backbone.patch_size, left_out))
            rows["What the encoder sees of that"] = put_patches(second, left_out, blank)
        return rows


@dataclass(frozen=True)
class TwoViews:
    """Each with its patches in a random order, of which the first are kept."""

    multicrop: MultiCrop
    patches: int

    def __call__(self, image: Pixels) -> Batch:
        return self.multicrop(image) | {"shuffles": torch.rand(2, self.patches).argsort()}


def info_nce(features: Tensor, temperature: float) -> Tensor:
    """Each of [B·2, D] must pick its partner from all the other views, by their cosines."""
    with torch.autocast(features.device.type, enabled=False):
        z = F.normalize(features.float())
        logits = (z @ z.T / temperature).fill_diagonal_(-torch.inf)
    partners = torch.arange(len(z), device=z.device) ^ 1
    return F.cross_entropy(logits, partners)
