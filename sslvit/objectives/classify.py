"""Fine-tuning: the whole backbone and a head, with timm's augmentations."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import timm.data
import torch
from PIL import Image
from timm.data.random_erasing import RandomErasing
from torch import Tensor, nn
from torchvision.transforms.v2 import Compose, InterpolationMode, RandomAffine

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import check_head
from sslvit.data.images.decoder import Pixels
from sslvit.data.images.formats.base import Resolution
from sslvit.data.loading.batches import Batch, Transform
from sslvit.data.transforms.crops import RandomCrop
from sslvit.errors import InputError, require
from sslvit.objectives.base import ObjectiveConfig, OneView, Supervised
from sslvit.objectives.parts.masks import Visible
from sslvit.runtime.ranges import BelowOne, Fraction, FractionInterval, NonNegative
from sslvit.runtime.schedules import Step
from sslvit.tasks.base import Task

MASKED_UNTIL = 0.8  # of the run. The rest sees all patches, as in FLIP (Li et al., 2023).
_FEWEST_PATCHES = 64  # With fewer, a step is hardly faster.


@dataclass
class ClassifyConfig(ObjectiveConfig):
    """The settings of fine-tuning.

    Attributes:
        rand_augment: timm's RandAugment setting, or `null`.
        erase_prob: The probability of random erasing.
        mixup: Mixup's alpha, or 0 for none.
        cutmix: CutMix's alpha, likewise.
        label_smoothing: The share of a label that goes to all classes.
        head: `probe` starts from a linear probe, and `kept` from the head of `backbone.weights`.
        head_std: The standard deviation of a `fresh` head's weights.
    """

    crop_area: FractionInterval = field(default_factory=lambda: [0.08, 1.0])
    flip: bool = True
    turns: bool = False
    rand_augment: str | None = "rand-m9-mstd0.5-inc1"
    erase_prob: Fraction[float] = 0.25
    mixup: NonNegative[float] = 0.8
    cutmix: NonNegative[float] = 1.0
    label_smoothing: Fraction[float] = 0.1
    mask_ratio: BelowOne[float] = 0.0
    head: Literal["fresh", "probe", "kept"] = "fresh"
    head_std: NonNegative[float] = 2e-5

    def __post_init__(self) -> None:
        try:
            timm.data.rand_augment_transform(self.rand_augment or "rand", {})
        except (AssertionError, ValueError):
            raise InputError(
                "objective.rand_augment must be null, or timm's RandAugment setting, "
                f"such as {ClassifyConfig.rand_augment}."
            ) from None


class Classify(Supervised):
    Config = ClassifyConfig
    config: ClassifyConfig

    def __init__(self, config: ClassifyConfig, backbone: Backbone, task: Task) -> None:
        super().__init__(config, backbone, task)
        require(
            config.head != "kept" or task.target_scale is None,
            "objective.head=kept is for classes and tags. For measurements, use probe.",
        )
        for head in backbone.head_layers() if config.head != "kept" else ():
            nn.init.normal_(head.weight, std=config.head_std)
            nn.init.zeros_(head.bias)
        # A measurement is learned standardised, by a head of its own. The backbone's head follows
        # that, so that every checkpoint answers in the measurement's unit.
        self.standardised_head = None
        if task.target_scale is not None:
            check_head(backbone, on_patches=False)
            self.standardised_head = nn.Linear(backbone.dim, len(task.outputs))
            self.set_head(
                *task.unscale_head(*map(torch.zeros_like, self.standardised_head.parameters()))
            )
            for head in backbone.head_layers():
                head.requires_grad_(False)
        ratio = config.mask_ratio if backbone.drops_patches else 0.0
        self.visible = Visible.of(backbone, ratio and 1 - kept_share(backbone.num_patches, ratio))
        self.starts_from_probe = config.head == "probe"
        self.mixes_images = bool(config.mixup or config.cutmix)
        self.thread_safe = not (self.mixes_images or config.erase_prob)
        mixes = float(self.mixes_images)
        self.mixup = timm.data.Mixup(config.mixup, config.cutmix, prob=mixes, label_smoothing=0)

    def transform(self) -> Transform:
        view = self._view()
        return OneView(view) if self.visible.is_all else _ViewAndPatches(view, self.visible)

    def _view(self) -> Callable[[Pixels], Tensor]:
        config, spec = self.config, self.backbone.spec
        if self.image_decoder().gives_tensors:  # timm's augmentations are for 8-bit photos
            crop = RandomCrop(spec.image_size, config.crop_area, config.flip, turns=config.turns)
            warps = [_Warp(tuple(255 * mean for mean in spec.mean))] if config.rand_augment else []
            return Compose([crop, *warps])
        aspect = spec.image_size[1] / spec.image_size[0]
        view = timm.data.create_transform(
            spec.input_size,
            is_training=True,
            scale=(config.crop_area[0], config.crop_area[1]),
            ratio=(aspect * 3 / 4, aspect * 4 / 3),
            hflip=0.5 * config.flip,
            color_jitter=None,  # type: ignore[arg-type]
            auto_augment=config.rand_augment,
            interpolation="bicubic",
            mean=spec.mean,
            normalize=False,
        )
        return Compose([_random_rot90, view]) if config.turns else view

    def needed_resolution(self) -> Resolution:
        return RandomCrop(self.backbone.image_size, self.config.crop_area).resolution

    def forward(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        images, targets = self._erase_and_mix(batch)
        backbone, head = self.backbone, self.standardised_head
        # The first step is whole too, since it tries how many images the memory holds.
        if "keep" in batch and 0 < step.progress < MASKED_UNTIL:
            outputs = (head or backbone.apply_head)(backbone.pooled_kept(images, batch["keep"]))
        else:
            outputs = head(backbone.pooled(images)) if head else self.logits(images)
        return {"loss": self.task.training_loss(outputs, targets, self.config.label_smoothing)}

    @torch.no_grad()
    def after_step(self, step: Step, means: dict[str, Tensor]) -> None:
        if self.standardised_head:
            self.backbone.set_head(*self.task.unscale_head(*self.standardised_head.parameters()))

    @torch.no_grad()
    def set_head(self, weight: Tensor, bias: Tensor) -> None:
        super().set_head(weight, bias)
        if self.standardised_head:
            mean, std = self.task.scale_for(weight)
            self.standardised_head.weight.copy_(weight / std[:, None])
            self.standardised_head.bias.copy_((bias - mean) / std)

    def pictures(self, batch: Batch) -> dict[str, Tensor]:
        return {"View": self._erase_and_mix(batch)[0]}

    def _erase_and_mix(self, batch: Batch) -> tuple[Tensor, Tensor]:
        images, labels = self.backbone.normalize(batch["images"]), batch["labels"]
        if self.thread_safe:  # timm would draw from the global generators even so
            return images, self.task.targets(labels)
        count = len(labels)
        images = RandomErasing(self.config.erase_prob, mode="pixel", device=images.device)(images)
        if count % 2:  # timm mixes pairs from both ends, so the odd one gets itself as partner
            images, labels = torch.cat([images, images[:1]]), torch.cat([labels, labels[:1]])
        self.mixup.num_classes = len(images)  # so that it tells which images each is made of
        images, shares = self.mixup(images, torch.arange(len(images), device=images.device))
        with torch.autocast(images.device.type, enabled=False):
            targets = self.task.mix(shares[:count], self.task.targets(labels))
        return images[:count], targets

    def logits(self, images: Tensor) -> Tensor:
        return self.backbone.logits(images)


def kept_share(patches: int, mask_ratio: float) -> float:
    """Return the share of an image's patches that a masked step sees."""
    return min(max(1 - mask_ratio, _FEWEST_PATCHES / max(patches, 1)), 1)


@dataclass(frozen=True)
class _ViewAndPatches:
    view: Callable[[Pixels], Tensor]
    visible: Visible

    def __call__(self, image: Pixels) -> Batch:
        return {"images": self.view(image), "keep": self.visible.draw()}


@dataclass(frozen=True)
class _Warp:
    """The geometric part of RandAugment, on half of the images."""

    fill: tuple[float, ...]

    def __call__(self, view: Tensor) -> Tensor:
        if random.random() < 0.5:
            return view
        affine = RandomAffine(
            20, (0.15, 0.15), None, (-12, 12, -12, 12), InterpolationMode.BILINEAR, self.fill
        )
        return affine(view)


def _random_rot90(photo: Image.Image) -> Image.Image:
    return photo.rotate(90 * random.randrange(4), expand=True)
