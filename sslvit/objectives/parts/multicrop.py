"""DINO's views: two global crops and some small local ones, each with its own colours."""

from dataclasses import dataclass, field

import torch
from PIL import Image
from torch import Tensor

from sslvit.backbones.base import Backbone, check_side
from sslvit.backbones.spec import Size
from sslvit.data.loading.batches import Batch
from sslvit.data.transforms.colour import Colour
from sslvit.data.transforms.crops import RandomCrop, as_tensor, check_area
from sslvit.errors import require


@dataclass
class MultiCropConfig:
    crop_area: list[float] = field(default_factory=lambda: [0.4, 1.0])
    local_crops: int = 8
    local_size: int = 96
    local_area: list[float] = field(default_factory=lambda: [0.05, 0.4])
    flip: bool = True
    jitter: list[float] = field(default_factory=lambda: [0.4, 0.4, 0.2, 0.1])
    jitter_prob: float = 0.8
    grey_prob: float = 0.2
    blur_sigma: list[float] = field(default_factory=lambda: [0.1, 2.0])
    # For the first global view, the second, and the local ones.
    blur_prob: list[float] = field(default_factory=lambda: [1.0, 0.1, 0.5])
    solarize_prob: list[float] = field(default_factory=lambda: [0.0, 0.2, 0.0])

    def __post_init__(self) -> None:
        check_area("objective.crop_area", self.crop_area)
        check_area("objective.local_area", self.local_area)
        require(self.local_crops >= 0, "objective.local_crops must be 0 or more.")
        require(self.local_size > 0, "objective.local_size must be at least 1.")
        require(
            len(self.jitter) == 4 and min(self.jitter) >= 0 and self.jitter[3] <= 0.5,
            "objective.jitter must be [brightness, contrast, saturation, hue], each 0 or more, "
            "and the hue at most 0.5.",
        )
        require(
            len(self.blur_sigma) == 2 and 0 < self.blur_sigma[0] <= self.blur_sigma[1] <= 64,
            "objective.blur_sigma must be [least, greatest] in pixels, above 0 and at most 64.",
        )
        for key in ("jitter_prob", "grey_prob"):
            require(0 <= getattr(self, key) <= 1, f"objective.{key} must be from 0 to 1.")
        for key in ("blur_prob", "solarize_prob"):
            require(
                len(getattr(self, key)) == 3 and all(0 <= p <= 1 for p in getattr(self, key)),
                f"objective.{key} must be three numbers from 0 to 1: for the first global view, "
                "the second, and the local ones.",
            )


class MultiCrop:
    """Called in a worker, it cuts the crops and draws their colours, which the device applies."""

    def __init__(self, config: MultiCropConfig, backbone: Backbone) -> None:
        self.config = config
        self.colour = Colour(
            tuple(config.jitter), config.jitter_prob, config.grey_prob, tuple(config.blur_sigma)
        )
        # Each view's place in `blur_prob` and `solarize_prob`.
        self.kinds = {"global": [0, 1], "local": [2] * config.local_crops}
        self.crops = {"global": RandomCrop(backbone.image_size, config.crop_area, config.flip)}
        if config.local_crops:
            size = _local_size(config.local_size, backbone)
            self.crops["local"] = RandomCrop(size, config.local_area, config.flip)

    def __call__(self, image: Image.Image) -> Batch:
        blur, solarize, sample = self.config.blur_prob, self.config.solarize_prob, {}
        pixels = as_tensor(image)
        for name, crop in self.crops.items():
            sample[name] = crop.several(pixels, len(self.kinds[name]))
            draws = [self.colour.draw(blur[kind], solarize[kind]) for kind in self.kinds[name]]
            sample[f"{name}_colour"] = torch.tensor(draws)
        return sample

    def crops_in(self, batch: Batch) -> list[tuple[Tensor, Tensor, bool]]:
        """For each size of crop, the arguments of `Colour.apply`."""
        return [
            (
                batch[name].flatten(0, 1),
                batch[f"{name}_colour"].flatten(0, 1),
                any(self.config.blur_prob[kind] for kind in self.kinds[name]),
            )
            for name in self.crops
        ]


def _local_size(side: int, backbone: Backbone) -> Size:
    why = f"(objective.local_size) does not divide by the backbone's stride of {backbone.stride}"
    check_side(side, lambda n: n % backbone.stride == 0, why)
    require(
        side <= max(backbone.image_size),
        f"objective.local_size {side} is larger than backbone.image_size. The papers' local "
        "crops have about 0.43 of the side of the global ones.",
    )
    return side, side
