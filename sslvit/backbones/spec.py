"""What a backbone is, apart from its weights. It is stored with them."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import timm
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from sslvit.errors import require

Size = tuple[int, int]  # height, width
Pool = Literal["cls", "mean", "mean_norm"]  # the last has its final norm after the mean
PositionResize = Literal["bicubic", "offset", "antialias", "geometric"]


@dataclass(frozen=True)
class BackboneSpec:
    architecture: str  # a timm name
    args: dict[str, Any]  # for timm's constructor, where they differ from the name's
    image_size: Size
    pool: Pool
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD
    crop_pct: float = 0.875
    crop_mode: str = "center"
    interpolation: str = "bicubic"
    value_range: tuple[float, ...] | None = None  # of black and white in files past 8 bits
    view_by: Literal["timm", "transformers"] = "timm"  # they round differently
    position_resize: PositionResize = "bicubic"
    eps: float | None = None  # of the norms, where it is not the architecture's
    classes: tuple[str, ...] = ()  # of the head, if it has one

    @property
    def is_swin(self) -> bool:
        return is_swin(self.architecture)

    @property
    def head(self) -> str:
        """timm's name for the classifier."""
        return "head.fc" if self.is_swin else "head"

    def changed(self, **changes: Any) -> "BackboneSpec":
        spec = replace(self, **changes)
        require(
            len(spec.mean) == len(spec.std) == len(self.mean),
            f"backbone.mean and backbone.std need one number per channel, and this model has "
            f"{len(self.mean)}.",
        )
        return spec

    def model_args(self) -> dict[str, Any]:
        pool = "token" if self.pool == "cls" else "avg"
        args = self.args | {
            "img_size": self.image_size,
            "global_pool": pool,
            "in_chans": len(self.mean),
        }
        return args if self.is_swin else args | {"fc_norm": self.pool == "mean_norm"}

    def preprocessing(self) -> dict[str, Any]:
        """The evaluation view, in the words of timm's `create_transform`."""
        return {
            "input_size": (len(self.mean), *self.image_size),
            "interpolation": self.interpolation,
            "crop_pct": self.crop_pct,
            "crop_mode": self.crop_mode,
            "mean": self.mean,
            "std": self.std,
        }


def is_swin(architecture: str) -> bool:
    return timm.models.is_model_in_modules(architecture, ["swin_transformer"])


def height_and_width(size: int | list[int] | Size) -> Size:
    height, width = (size, size) if isinstance(size, int) else size
    require(min(height, width) > 0, f"The image size must be positive, not {size}.")
    return height, width
