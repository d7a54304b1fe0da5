"""SimMIM (Xie et al., 2022): hide cells behind a token, and regress their pixels linearly."""

import math
from dataclasses import dataclass, field
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslvit.backbones.base import Backbone, enlarge
from sslvit.backbones.spec import Size
from sslvit.data.images.decoder import Pixels
from sslvit.data.images.formats.base import Resolution
from sslvit.data.loading.batches import Batch, Transform
from sslvit.data.transforms.crops import RandomCrop
from sslvit.errors import require
from sslvit.objectives.base import Objective, ObjectiveConfig, ParamOptions
from sslvit.objectives.parts.masks import random_cells
from sslvit.runtime.ranges import Count, FractionInterval, ProperFraction, Range
from sslvit.runtime.schedules import Step

_ODD = Range("an odd number of pixels, at least 3", lambda side: side > 1 and side % 2 == 1)


@dataclass
class SimMIMConfig(ObjectiveConfig):
    """The settings of SimMIM.

    Attributes:
        mask_size: The side of a masked square, in pixels.
        norm_window: Standardise each target pixel within a window of this side. SwinV2 uses 47.
    """

    mask_ratio: ProperFraction[float] = 0.6
    mask_size: Count[int] = 32
    norm_window: Annotated[int | None, _ODD] = None
    crop_area: FractionInterval = field(default_factory=lambda: [0.67, 1.0])
    flip: bool = True
    turns: bool = False


class SimMIM(Objective):
    Config = SimMIMConfig
    config: SimMIMConfig
    decoder_settings = ("norm_window",)
    pretrains = thread_safe = True
    reads_labels = knn_should_rise = False
    takes_tensors = takes_uint8 = True

    def __init__(self, config: SimMIMConfig, backbone: Backbone) -> None:
        super().__init__(config, backbone)
        self.transform()  # which refuses masks that do not fit
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, backbone.stem_dim))
        self.predict = nn.Linear(backbone.dim, backbone.spec.channels * backbone.stride**2)
        if not backbone.hierarchical:  # the paper takes its ViT from BEiT
            nn.init.trunc_normal_(self.mask_token, std=0.02, a=-0.02, b=0.02)
            if not backbone.pretrained:
                backbone.init_class_token(std=0.02)
                nn.init.normal_(backbone.net.patch_embed.proj.weight, std=0.02)
                backbone.shrink_residuals()

    def transform(self) -> Transform:
        return self.transform_at(self.backbone.image_size)

    def transform_at(self, size: Size) -> Transform:
        config, cell, (height, width) = self.config, self.config.mask_size, size
        require(
            cell % self.backbone.patch_size == 0 and height % cell == 0 and width % cell == 0,
            f"objective.mask_size {cell} must be a multiple of the patch size, "
            f"{self.backbone.patch_size}, and divide the image size, {height}x{width}.",
        )
        cells = height // cell, width // cell
        masked = math.ceil(math.prod(cells) * config.mask_ratio)
        require(
            masked < math.prod(cells),
            f"objective.mask_ratio {config.mask_ratio} hides all {masked} cells of an image of "
            f"{height}x{width}. Lower it or objective.mask_size.",
        )
        crop = RandomCrop(size, config.crop_area, config.flip, "bilinear", config.turns)
        return SimMIMView(crop, cells, masked)

    def needed_resolution(self) -> Resolution:
        return RandomCrop(self.backbone.image_size, self.config.crop_area).resolution

    def forward(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        images, mask = self.backbone.normalize(batch["images"]), batch["mask"]
        predicted = self._pixels(images, mask)
        window = self.config.norm_window
        target = images if window is None else standardize_locally(images, window)
        hidden = enlarge(mask, images.shape[2:])
        error = (predicted - target).abs().mean(dim=1)
        return {"loss": (error * hidden).sum() / hidden.sum()}

    def _pixels(self, images: Tensor, mask: Tensor) -> Tensor:  # [B, C, H, W]
        patches = self.backbone(images, mask, self.mask_token).patches  # [B, L, D]
        predicted = self.predict(patches).mT.unflatten(2, self.backbone.grid_at(images.shape[2:]))
        return F.pixel_shuffle(predicted, self.backbone.stride)

    def pictures(self, batch: Batch) -> dict[str, Tensor]:
        images, title = self.backbone.normalize(batch["images"]), "Reconstruction"
        predicted = self._pixels(images, batch["mask"])
        hidden = enlarge(batch["mask"], images.shape[2:])[:, None]
        if self.config.norm_window:
            mean, std = _local_moments(images, self.config.norm_window)
            predicted = predicted * std + mean
            title += ", given the true local mean and contrast"
        return {
            "View": images,
            "What the encoder sees": images * ~hidden,
            title: predicted.where(hidden, images),
        }

    def param_options(self, name: str, parameter: nn.Parameter) -> ParamOptions:
        exempt = "mask_token" if self.backbone.hierarchical else "backbone.net.cls_token"
        return {"decay": parameter.ndim > 1 and name != exempt}


@dataclass(frozen=True)
class SimMIMView:
    crop: RandomCrop
    cells: Size
    masked: int

    def __call__(self, image: Pixels) -> Batch:
        return {"images": self.crop(image), "mask": random_cells(self.cells, self.masked)}


def standardize_locally(images: Tensor, window: int) -> Tensor:
    """Standardise each pixel by its channel's mean and deviation in the `window` around it."""
    mean, std = _local_moments(images, window)
    return (images - mean) / std


def _local_moments(images: Tensor, window: int) -> tuple[Tensor, Tensor]:
    def total(x: Tensor) -> Tensor:
        x = F.avg_pool2d(x, (window, 1), 1, (window // 2, 0), divisor_override=1)
        return F.avg_pool2d(x, (1, window), 1, (0, window // 2), divisor_override=1)

    count = total(torch.ones_like(images[:1, :1]))  # fewer at the borders
    mean = total(images) / count
    variance = (total(images.square()) - count * mean.square()) / (count - 1)
    return mean, (variance.clamp_min(0) + 1e-6).sqrt()
