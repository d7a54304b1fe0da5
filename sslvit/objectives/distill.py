"""Distillation: a student predicts a frozen teacher's pooled and patch features.

The loss is the mean squared error behind linear heads, as in Proteus (Zhang et al., 2025). The
student sees only K of its patches, which makes a step cheap, and the teacher has seen them all.
"""

import math
from dataclasses import dataclass, field
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslvit.backbones.backbone_config import ImageSize
from sslvit.backbones.base import Backbone, Features
from sslvit.backbones.layers.patches import put_patches, take_patches
from sslvit.backbones.spec import Size
from sslvit.data.images.decoder import Decoder
from sslvit.data.images.formats.base import Resolution
from sslvit.data.loading.batches import Batch, Companion
from sslvit.data.transforms.crops import RandomCrop
from sslvit.objectives.base import Objective, ObjectiveConfig
from sslvit.objectives.parts.frozen import Frozen
from sslvit.objectives.parts.lessons import Decoded, Lesson, Visible
from sslvit.runtime.ranges import BelowOne, FractionInterval, NonNegative
from sslvit.runtime.schedules import Step

_FINEST_KEPT = 8  # patches along a side of the teacher's map, unless the student has more


@dataclass
class DistillConfig(ObjectiveConfig):
    teacher: str | None = None
    teacher_size: ImageSize = None
    targets: Literal["auto", "cached", "live"] = "auto"
    patch_weight: NonNegative[float] = 3.0
    mask_ratio: BelowOne[float] = 0.0
    crop_area: FractionInterval = field(default_factory=lambda: [0.5, 1.0])
    flip: bool = True
    turns: bool = False


class Distill(Objective):
    Config = DistillConfig
    config: DistillConfig
    frozen_models = ("teacher",)
    reads_labels = False
    takes_tensors = True
    initial_images = 64
    was_cached: Tensor

    def __init__(self, config: DistillConfig, backbone: Backbone, teacher: Frozen) -> None:
        super().__init__(config, backbone)
        self.teacher = teacher
        self.cache: Companion | None = None  # of `as_rows`, which `run/teaching.py` fills
        self.register_buffer("was_cached", torch.tensor(False))  # so that a run resumes alike
        self.crop = RandomCrop(
            backbone.image_size, config.crop_area, config.flip, turns=config.turns
        )
        self.visible = Visible.of(backbone, config.mask_ratio)
        self.heads = nn.ModuleDict({"pooled": Regression(backbone.dim, teacher.backbone.dim)})
        self.map_size: Size = (0, 0)
        if config.patch_weight and backbone.has_patches and teacher.backbone.has_patches:
            self.heads["patches"] = Regression(backbone.patch_dim, teacher.backbone.patch_dim)
            sides = zip(teacher.backbone.grid, backbone.grid, strict=True)
            rows, columns = (min(theirs, max(ours, _FINEST_KEPT)) for theirs, ours in sides)
            self.map_size = rows, columns

    def transform(self) -> Lesson:
        teacher = self.teacher.backbone
        width = self.row_width if self.cache else None
        return Lesson(self.crop, self.visible, teacher.spec.input_size, width)

    def companion(self) -> Companion | None:
        if self.cache:
            return self.cache
        ours, theirs = self.backbone.spec, self.teacher.backbone.spec
        if ours.decoding() | {"mean": None} == theirs.decoding() | {"mean": None}:
            return None
        return Decoded(Decoder(**theirs.decoding(), resolution=self.needed_resolution()))

    def needed_resolution(self) -> Resolution:
        sizes = [self.crop.size, *([] if self.cache else [self.teacher.backbone.image_size])]
        return RandomCrop(max(sizes, key=max), self.crop.area).resolution

    @property
    def row_width(self) -> int:
        rows, columns = self.map_size
        return self.teacher.backbone.dim + rows * columns * self.teacher.backbone.patch_dim

    def as_rows(self, features: Features) -> Tensor:
        """The teacher's, as [B, `row_width`]: the pooled ones, then a map [D, *`map_size`]."""
        parts = [features.pooled]
        if "patches" in self.heads:
            grid = features.patches.mT.unflatten(2, self.teacher.backbone.grid)
            parts.append(average_pool(grid.float(), self.map_size).flatten(1))
        return torch.cat(parts, dim=1).float()

    def targets(self, batch: Batch) -> dict[str, Tensor]:
        """[B, D] for `pooled`, and for `patches` [B, K, D]: the map under those that are seen."""
        rows = batch["rows"] if self.cache else self.as_rows(self.teacher(batch["teacher_images"]))
        dim = self.teacher.backbone.dim
        if "patches" not in self.heads:
            return {"pooled": rows}
        maps = rows[:, dim:].unflatten(1, (-1, *self.map_size))
        return {"pooled": rows[:, :dim], "patches": sample_at(maps, batch["places"])}

    def initialise(self, batch: Batch) -> None:
        for name, targets in self.targets(batch).items():
            self.heads[name].measure(targets)  # type: ignore[operator]

    def forward(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        features = self.student(self.backbone.normalize(batch["images"]), batch["keep"])
        losses = {
            f"{name}_loss": self.heads[name](getattr(features, name), targets)
            for name, targets in self.targets(batch).items()
        }
        loss = losses["pooled_loss"] + self.config.patch_weight * losses.get("patches_loss", 0)
        return {"loss": loss, **losses}

    def student(self, images: Tensor, keep: Tensor) -> Features:
        if self.visible.is_all:
            return self.backbone(images)
        if self.visible.scattered:
            return self.backbone.forward_kept(images, keep)
        patches = take_patches(images, self.backbone.stride, keep).unflatten(1, self.visible.shape)
        return self.backbone(patches.permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3))

    def pictures(self, batch: Batch) -> dict[str, Tensor]:
        views = self.backbone.normalize(batch["images"])
        if self.visible.is_all:
            return {"View": views}
        seen = take_patches(views, self.backbone.stride, batch["keep"])
        shown = put_patches(torch.zeros_like(views), batch["keep"], seen)
        return {"View": views, "What the student sees of that": shown}


def average_pool(maps: Tensor, size: Size) -> Tensor:  # [B, D, H, W] to [B, D, *size]
    """Compute `adaptive_avg_pool2d`, which MPS refuses for a size that does not divide."""
    for dim, new in zip((2, 3), size, strict=True):
        if (old := maps.shape[dim]) != new:
            spans = ((i * old // new, math.ceil((i + 1) * old / new)) for i in range(new))
            means = [maps.narrow(dim, start, stop - start).mean(dim) for start, stop in spans]
            maps = torch.stack(means, dim)
    return maps


def sample_at(maps: Tensor, places: Tensor) -> Tensor:  # [B, D, H, W] and [B, K, 2] to [B, K, D]
    """Interpolate the maps at places whose x and y run from -1 to 1.

    Places are held within the outermost cells' centres, since MPS may lack border padding.
    """
    x, y = (
        coordinate.clamp(1 / cells - 1, 1 - 1 / cells)
        for coordinate, cells in zip(places.unbind(-1), maps.shape[:1:-1], strict=True)
    )
    inside = torch.stack([x, y], dim=-1)[:, None]
    return F.grid_sample(maps, inside, align_corners=False)[:, :, 0].mT


class Regression(nn.Module):
    """A linear head and its loss, which is 1 for always answering the targets' mean."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, width: int, target_width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, target_width)
        self.register_buffer("mean", torch.zeros(target_width))
        self.register_buffer("deviation", torch.ones(()))

    def measure(self, targets: Tensor) -> None:
        """One deviation serves all channels, so that the teacher's distances keep their ratios."""
        self.mean.copy_(targets.flatten(0, -2).mean(dim=0))
        deviation = (targets - self.mean).square().mean().sqrt()
        self.deviation.copy_(deviation.where(deviation > 1e-4 * self.mean.abs().mean(), 1))

    def forward(self, features: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(self.linear(features).float(), (targets - self.mean) / self.deviation)
