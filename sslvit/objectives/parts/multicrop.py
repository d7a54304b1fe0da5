"""DINO's views: two global crops and some small local ones, each with its own colours."""

import operator
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Annotated

import torch
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import Size, check_side
from sslvit.data.images.decoder import Pixels
from sslvit.data.images.formats.base import Resolution
from sslvit.data.loading.batches import Batch, Transform
from sslvit.data.transforms.colour import Colour
from sslvit.data.transforms.crops import RandomCrop, as_tensor
from sslvit.errors import require
from sslvit.objectives.base import Fused, Objective, ObjectiveConfig
from sslvit.runtime.ranges import (
    ASCENDING,
    Count,
    Form,
    Fraction,
    FractionInterval,
    NonNegative,
    Range,
    length,
)

Jitter = Annotated[
    NonNegative[list[float]],
    length(4, "[brightness, contrast, saturation, hue]"),
    Form("at most 0.5 in its hue", lambda jitter: jitter[3] <= 0.5),
]
Sigmas = Annotated[list[float], ASCENDING, Range("above 0 and at most 64", lambda x: 0 < x <= 64)]
PerView = Annotated[Fraction[list[float]], length(3, "[first global view, second, local ones]")]


@dataclass
class MultiCropConfig:
    """The augmentations of two global crops and some local ones.

    Attributes:
        local_crops: How many small crops go with the two global ones.
        local_size: Their side, in pixels.
        local_area: Their least and greatest share of the image.
        jitter: Colour jitter: brightness, contrast, saturation and hue.
        jitter_prob: Its probability.
        grey_prob: The probability of greyscale.
        blur_sigma: The range of Gaussian blur, in pixels.
        blur_prob: Its probability for the first global crop, the second, and the local ones.
        solarize_prob: That of solarisation, likewise.
    """

    crop_area: FractionInterval = field(default_factory=lambda: [0.4, 1.0])
    local_crops: NonNegative[int] = 8
    local_size: Count[int] = 96
    local_area: FractionInterval = field(default_factory=lambda: [0.05, 0.4])
    flip: bool = True
    turns: bool = False
    jitter: Jitter = field(default_factory=lambda: [0.4, 0.4, 0.2, 0.1])
    jitter_prob: Fraction[float] = 0.8
    grey_prob: Fraction[float] = 0.2
    blur_sigma: Sigmas = field(default_factory=lambda: [0.1, 2.0])
    blur_prob: PerView = field(default_factory=lambda: [1.0, 0.1, 0.5])
    solarize_prob: PerView = field(default_factory=lambda: [0.0, 0.2, 0.0])


class MultiCrop:
    """A transform that cuts the crops and draws their colour changes, which the device applies."""

    def __init__(
        self, config: MultiCropConfig, backbone: Backbone, size: Size | None = None
    ) -> None:
        """Set up global crops of `size`, by default the backbone's. Local ones shrink with them."""
        spec, size = backbone.spec, size or backbone.image_size
        if spec.channels != 3 and (spec.band_ranges or spec.channels > 1):
            # Between other bands there is no hue, saturation or grey, and no negative.
            jitter = [*config.jitter[:2], 0.0, 0.0]
            config = replace(config, jitter=jitter, grey_prob=0.0, solarize_prob=[0.0] * 3)
        self.config = config
        self.colour = Colour(
            tuple(config.jitter), config.jitter_prob, config.grey_prob, tuple(config.blur_sigma)
        )
        # Each view's place in `blur_prob` and `solarize_prob`.
        self.kinds = {"global": [0, 1], "local": [2] * config.local_crops}
        crop = RandomCrop(size, config.crop_area, config.flip, turns=config.turns)
        self.crops = {"global": crop}
        if config.local_crops:
            local = _local_size(config.local_size, backbone, size[0] / backbone.image_size[0])
            self.crops["local"] = replace(crop, size=local, area=config.local_area)

    def __call__(self, image: Pixels) -> Batch:
        blur, solarize, sample = self.config.blur_prob, self.config.solarize_prob, {}
        pixels = as_tensor(image)
        for name, crop in self.crops.items():
            sample[name] = crop.several(pixels, len(self.kinds[name]))
            draws = [self.colour.draw(blur[kind], solarize[kind]) for kind in self.kinds[name]]
            sample[f"{name}_colour"] = torch.tensor(draws)
        return sample

    def crops_in(self, batch: Batch) -> list[tuple[Tensor, Tensor, bool]]:
        """Return the arguments of `Colour.apply` for each size of crop."""
        return [
            (
                batch[name].flatten(0, 1),
                batch[f"{name}_colour"].flatten(0, 1),
                any(self.config.blur_prob[kind] for kind in self.kinds[name]),
            )
            for name in self.crops
        ]


def _local_size(side: int, backbone: Backbone, scale: float) -> Size:
    why = f"(objective.local_size) does not divide by the backbone's stride of {backbone.stride}"
    check_side(side, lambda n: n % backbone.stride == 0, why)
    require(
        side <= max(backbone.image_size),
        f"objective.local_size {side} is larger than backbone.image_size. The papers' local "
        "crops have about 0.43 of the side of the global ones.",
    )
    side = backbone.stride * max(1, round(side * scale / backbone.stride))
    return side, side


class MultiView(Objective):
    reads_labels = False
    takes_tensors = takes_uint8 = True

    def __init__(self, config: ObjectiveConfig, backbone: Backbone, crops: MultiCropConfig) -> None:
        super().__init__(config, backbone)
        self.multicrop = MultiCrop(crops, backbone)
        self.colour = Fused(self.multicrop.colour.apply)

    def transform(self) -> Transform:
        return self.transform_at(self.backbone.image_size)

    def transform_at(self, size: Size) -> Transform:
        return MultiCrop(self.multicrop.config, self.backbone, size)

    def needed_resolution(self) -> Resolution:
        return reduce(operator.or_, (crop.resolution for crop in self.multicrop.crops.values()))

    def views(self, batch: Batch) -> list[Tensor]:
        """Return the global views [B·2, C, H, W], then any local ones. An image's are adjacent."""
        coloured = (self.colour(*crops) for crops in self.multicrop.crops_in(batch))
        return [self.backbone.normalize(views) for views in coloured]

    def pictures(self, batch: Batch) -> dict[str, Tensor]:
        large, *small = (by_image([views], len(batch["global"])) for views in self.views(batch))
        rows = {"First global view": large[:, 0], "Second global view": large[:, 1]}
        return rows | ({"A local view": small[0][:, 0]} if small else {})


def by_image(parts: list[Tensor], images: int) -> Tensor:
    """Join the global views' [B·2, ...] and the local ones' [B·n, ...] into [B, 2 + n, ...]."""
    return torch.cat([part.unflatten(0, (images, -1)) for part in parts], dim=1)
