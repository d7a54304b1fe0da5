"""Distillation: a student predicts a frozen teacher's pooled and patch features.

The loss is the mean squared error behind linear heads, as in Proteus (Zhang et al., 2025). The
student sees only K of its patches, which makes a step cheap, and the teacher has seen them all.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslvit.backbones.backbone_config import ImageSize
from sslvit.backbones.base import Backbone, Features
from sslvit.backbones.build import with_spec
from sslvit.backbones.layers.patches import put_patches, take_patches
from sslvit.backbones.spec import Size
from sslvit.data.images.decoder import Decoder
from sslvit.data.images.formats.base import Resolution
from sslvit.data.loading.batches import Batch, ExtraInput
from sslvit.data.sources import cache
from sslvit.data.sources.streamed import StreamedTars
from sslvit.data.transforms.crops import RandomCrop
from sslvit.errors import require
from sslvit.features import embedding, fitting, speed
from sslvit.features.extraction import ample_resolution
from sslvit.objectives.base import Frozen, Objective, ObjectiveConfig, RunContext
from sslvit.objectives.parts.distill_transform import CachedRows, Decoded, DistillTransform
from sslvit.objectives.parts.masks import Visible
from sslvit.runtime import distributed
from sslvit.runtime.console import say
from sslvit.runtime.ranges import BelowOne, FractionInterval, NonNegative
from sslvit.runtime.schedules import Step

_MAX_MAP_SIDE = 8  # patches along a side of the teacher's map, unless the student has more
# Passes that a live teacher would make over the images. With fewer, a cache would hardly be read.
# With more, the student would learn its few targets by heart.
_WORTH_CACHING = 2, 100


@dataclass
class DistillConfig(ObjectiveConfig):
    """The settings of distillation.

    Attributes:
        teacher: Any MODEL.
        teacher_size: The image size that it sees, if not its own.
        targets: Whether its features are `cached` or `live`.
        patch_weight: The weight of the patch features, beside 1 for the pooled ones.
    """

    teacher: str | None = None
    teacher_size: ImageSize = None
    targets: Literal["auto", "cached", "live"] = "auto"
    patch_weight: NonNegative[float] = 3.0
    mask_ratio: BelowOne[float] = 0.0
    crop_area: FractionInterval = field(default_factory=lambda: [0.5, 1.0])
    flip: bool = True
    turns: bool = False

    def for_dry_run(self) -> Self:
        return replace(self, targets="live")


class Distill(Objective):
    Config = DistillConfig
    config: DistillConfig
    frozen_models = ("teacher",)
    reads_labels = False
    takes_tensors = thread_safe = True
    initial_images = 64
    was_cached: Tensor

    def __init__(self, config: DistillConfig, backbone: Backbone, teacher: Frozen) -> None:
        super().__init__(config, backbone)
        self.teacher = teacher
        self.cache: ExtraInput | None = None  # of `as_rows`, which `before_training` fills
        self.register_buffer("was_cached", torch.tensor(False))  # so that a run resumes alike
        size = backbone.image_size
        self.crop = RandomCrop(size, config.crop_area, config.flip, turns=config.turns)
        self.visible = Visible.of(backbone, config.mask_ratio)
        self.heads = nn.ModuleDict({"pooled": RegressionHead(backbone.dim, teacher.backbone.dim)})
        self.map_size: Size = (0, 0)
        if config.patch_weight and backbone.has_patches and teacher.backbone.has_patches:
            self.heads["patches"] = RegressionHead(backbone.patch_dim, teacher.backbone.patch_dim)
            sides = zip(teacher.backbone.grid, backbone.grid, strict=True)
            rows, columns = (min(theirs, max(ours, _MAX_MAP_SIDE)) for theirs, ours in sides)
            self.map_size = rows, columns

    def before_training(self, run: RunContext) -> None:
        """Fit the teacher's input to the data, and cache its features if that pays."""
        teacher, images = self.teacher.backbone, run.data.preview()
        student = self.backbone.spec if run.resumed else None
        bands = fitting.bands_of_teacher(teacher.spec, images, run.bands, student)
        teacher = with_spec(teacher, fitting.for_scoring(teacher.spec.seen_whole(), images, bands))
        self.teacher = Frozen(teacher)
        if not run.resumed:
            self.was_cached.fill_(self._should_cache(run))
        if self.was_cached:
            self._fill_cache(run)
        else:
            say("The teacher sees every view live, at {}x{}.".format(*teacher.image_size))

    def cacheable_images(self) -> int:
        return cache.largest_file() // embedding.room_needed(1, self.row_width)

    def _should_cache(self, run: RunContext) -> bool:
        if self.config.targets != "auto":
            return self.config.targets == "cached"
        images, views = len(run.data), float(run.views)
        too_many = distributed.any_rank(images > self.cacheable_images())
        if too_many or isinstance(run.data, StreamedTars):
            return False
        if run.minutes:
            rate = speed.images_per_second(self.teacher.backbone, run.data, run.extractor)
            views = 60 * run.minutes * rate * run.extractor.world.num_processes
        return _WORTH_CACHING[0] <= views / images <= _WORTH_CACHING[1]

    def _fill_cache(self, run: RunContext) -> None:
        teacher, images = self.teacher.backbone, run.data
        room = f"{embedding.room_needed(len(images), self.row_width) / 1e9:.2g} GB"
        require(
            not isinstance(images, StreamedTars),
            "Streamed features cannot be cached. Set objective.targets=live, or run sslvit index.",
        )
        require(
            not distributed.any_rank(len(images) > self.cacheable_images()),
            f"The teacher's features take {room}, and may have half of the cache. Raise "
            "SSLVIT_CACHE_GB, or begin a run with objective.targets=live.",
        )
        size = "{}x{}".format(*teacher.image_size)
        say(f"The teacher sees each image once, at {size}. Its features take {room} of cache.")
        extractor = replace(run.extractor, cached=True, resolution=ample_resolution(teacher))
        kind = ["teaching", self.map_size, embedding.identity_of(teacher, extractor)]
        work = extractor.build_pass(teacher, images, lambda x: self.as_rows(teacher(x)))
        self.cache = CachedRows(embedding.on_disk(work, images, extractor, kind))

    def transform(self) -> DistillTransform:
        teacher = self.teacher.backbone
        width = self.row_width if self.cache else None
        return DistillTransform(self.crop, self.visible, teacher.spec.input_size, width)

    def extra_input(self) -> ExtraInput | None:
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
        """Flatten the teacher's features to [B, `row_width`]: pooled, then a map [D, h, w]."""
        parts = [features.pooled]
        if "patches" in self.heads:
            grid = features.patches.mT.unflatten(2, self.teacher.backbone.grid)
            parts.append(average_pool(grid.float(), self.map_size).flatten(1))
        return torch.cat(parts, dim=1).float()

    def targets(self, batch: Batch) -> dict[str, Tensor]:
        """Return the teacher's `pooled` [B, D], and its `patches` [B, K, D] at the visible ones."""
        rows = batch["rows"] if self.cache else self.as_rows(self.teacher(batch["teacher_images"]))
        dim = self.teacher.backbone.dim
        if "patches" not in self.heads:
            return {"pooled": rows}
        maps = rows[:, dim:].unflatten(1, (-1, *self.map_size))
        return {"pooled": rows[:, :dim], "patches": sample_at(maps, batch["places"])}

    def initialise(self, batch: Batch) -> None:
        for name, targets in self.targets(batch).items():
            self.heads[name].fit_scale(targets)  # type: ignore[operator]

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


class RegressionHead(nn.Module):
    """A linear head and its loss, which is 1 for always predicting the targets' mean."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, width: int, target_width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, target_width)
        self.register_buffer("mean", torch.zeros(target_width))
        self.register_buffer("deviation", torch.ones(()))

    def fit_scale(self, targets: Tensor) -> None:
        """Fit the targets' mean, and one deviation for all channels to keep distances' ratios."""
        self.mean.copy_(targets.flatten(0, -2).mean(dim=0))
        deviation = (targets - self.mean).square().mean().sqrt()
        self.deviation.copy_(deviation.where(deviation > 1e-4 * self.mean.abs().mean(), 1))

    def forward(self, features: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(self.linear(features).float(), (targets - self.mean) / self.deviation)
