"""What a backbone is, apart from its weights. It is stored with them."""

from dataclasses import dataclass
from typing import Any, Literal

import timm

from sslvit.errors import require

Size = tuple[int, int]  # height, width
Pool = Literal["cls", "mean"]
PositionResize = Literal["bicubic", "offset", "antialias", "geometric"]


@dataclass(frozen=True)
class BackboneSpec:
    architecture: str  # a timm name
    args: dict[str, Any]  # for timm's constructor, where they differ from the name's
    image_size: Size
    pool: Pool
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_pct: float
    position_resize: PositionResize = "bicubic"

    @property
    def is_swin(self) -> bool:
        return is_swin(self.architecture)

    def model_args(self) -> dict[str, Any]:
        pool = "token" if self.pool == "cls" else "avg"
        args = self.args | {"img_size": self.image_size, "global_pool": pool}
        # This keeps a ViT's final norm before the pooling, so both poolings share weights.
        return args if self.is_swin else args | {"fc_norm": False}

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


def is_swin(architecture: str) -> bool:
    return timm.models.is_model_in_modules(architecture, ["swin_transformer"])


def height_and_width(size: int | list[int] | Size) -> Size:
    height, width = (size, size) if isinstance(size, int) else size
    require(min(height, width) > 0, f"The image size must be positive, not {size}.")
    return height, width
