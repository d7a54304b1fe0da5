"""What a backbone is: the settings that users write, and the description stored with weights."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import timm
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from sslvit.errors import require, suggestion

Pool = Literal["cls", "mean"]


@dataclass(frozen=True)
class BackboneSpec:
    """Everything but the weights."""

    architecture: str  # a timm name
    args: dict[str, Any]  # for timm's constructor, where they differ from the name's
    image_size: tuple[int, int]
    pool: Pool
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_pct: float

    def model_args(self) -> dict[str, Any]:
        # fc_norm=False keeps the final norm before the pooling, so both poolings share weights.
        pool = "token" if self.pool == "cls" else "avg"
        return self.args | {"img_size": self.image_size, "global_pool": pool, "fc_norm": False}

    def preprocessing(self) -> dict[str, Any]:
        """The evaluation view, in the words of timm's `create_transform`."""
        return {
            "input_size": (len(self.mean), *self.image_size),
            "interpolation": "bicubic",
            "crop_pct": self.crop_pct,
            "crop_mode": "center",
            "mean": self.mean,
            "std": self.std,
        }


@dataclass
class BackboneConfig:
    name: str = "vit_base_patch16_224"
    weights: str | None = None
    image_size: int | list[int] | None = None
    patch_size: int | None = None
    width: int | None = None
    depth: int | None = None
    heads: int | None = None
    pool: Pool | None = None
    drop_path: float = 0.0
    mean: list[float] = field(default_factory=lambda: list(IMAGENET_DEFAULT_MEAN))
    std: list[float] = field(default_factory=lambda: list(IMAGENET_DEFAULT_STD))
    crop_pct: float = 0.875

    def __post_init__(self) -> None:
        for key in ("patch_size", "width", "depth", "heads"):
            value = getattr(self, key)
            require(value is None or value > 0, f"backbone.{key} must be at least 1.")
        require(
            not isinstance(self.image_size, list) or len(self.image_size) == 2,
            "backbone.image_size must be one number or [height, width].",
        )
        require(0 <= self.drop_path < 1, "backbone.drop_path must be at least 0 and below 1.")
        require(0 < self.crop_pct <= 1, "backbone.crop_pct must be above 0 and at most 1.")
        require(
            len(self.mean) == 3 and all(0 <= value <= 1 for value in self.mean),
            "backbone.mean must be three numbers from 0 to 1, one per channel.",
        )
        require(
            len(self.std) == 3 and all(0 < value <= 1 for value in self.std),
            "backbone.std must be three numbers above 0 and at most 1, one per channel.",
        )

    def spec(self) -> BackboneSpec:
        vits = timm.list_models(module="vision_transformer")
        require(
            self.name in vits,
            f"backbone.name {self.name} is not one of timm's ViTs.{suggestion(self.name, vits)} "
            "Start from one such as vit_base_patch16_224; pretrained ones go in backbone.weights.",
        )
        args = {
            "patch_size": self.patch_size,
            "embed_dim": self.width,
            "depth": self.depth,
            "num_heads": self.heads,
        }
        stock = timm.get_pretrained_cfg(self.name)
        size = stock.input_size[-1] if stock else 224
        return BackboneSpec(
            architecture=self.name,
            args={key: value for key, value in args.items() if value is not None},
            image_size=height_and_width(size if self.image_size is None else self.image_size),
            pool=self.pool or "cls",
            mean=tuple(self.mean),
            std=tuple(self.std),
            crop_pct=self.crop_pct,
        )


def height_and_width(size: int | list[int] | tuple[int, int]) -> tuple[int, int]:
    height, width = (size, size) if isinstance(size, int) else size
    require(min(height, width) > 0, f"The image size must be positive, not {size}.")
    return height, width


def check_divisible(size: tuple[int, int], patch_size: int) -> None:
    for side in size:
        below, above = side // patch_size, math.ceil(side / patch_size)
        nearest = " or ".join(str(n * patch_size) for n in (below, above) if n)
        require(
            below == above,
            f"An image size of {side} does not divide into patches of {patch_size}. Use {nearest}.",
        )
