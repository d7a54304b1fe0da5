"""The `backbone` section of a config."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import timm

from sslvit.backbones.spec import BackboneSpec, Pool, PositionResize, height_and_width, is_swin
from sslvit.errors import require, suggestion
from sslvit.runtime.ranges import (
    BelowOne,
    Count,
    Form,
    Fraction,
    NonNegative,
    Positive,
    PositiveFraction,
    length,
)

ImageSize = Annotated[Count[int | list[int] | None], length(2, "one number or [height, width]")]
PerStage = Annotated[Count[int | list[int] | None], Form("one or more numbers", bool)]
BlackAndWhite = Annotated[
    list[float] | None,
    Form("[black, white], such as [0,4095]", lambda pair: len(pair) == 2 and pair[0] < pair[1]),
]


@dataclass
class BackboneConfig:
    name: str = "vit_base_patch16_224"
    weights: str | None = None
    image_size: ImageSize = None
    pool: Pool | None = None
    position_resize: PositionResize | None = None
    window: Count[int | None] = None
    drop_path: BelowOne[float] = 0.0
    drop_path_rule: Literal["linear", "uniform", "fixed_count"] = "linear"
    trained_blocks: Count[int | None] = None
    mean: Fraction[list[float] | None] = None
    std: PositiveFraction[list[float] | None] = None
    crop_pct: PositiveFraction[float | None] = None
    value_range: BlackAndWhite = None
    # The shape of a fresh backbone. Given weights bring their own.
    channels: Literal[1, 3] = 3
    patch_size: Count[int | None] = None
    width: Count[int | None] = None
    depth: PerStage = None
    heads: PerStage = None
    layer_scale: Positive[float | None] = None
    registers: NonNegative[int | None] = None

    def __post_init__(self) -> None:
        require(
            self.trained_blocks is None or self.weights,
            "backbone.trained_blocks needs backbone.weights to freeze.",
        )

    def changes(self) -> dict[str, Any]:
        """What is set of the keys that given weights allow, as fields of a spec."""
        asked = {
            "image_size": None if self.image_size is None else height_and_width(self.image_size),
            "pool": self.pool,
            "position_resize": self.position_resize,
            "mean": self.mean and tuple(self.mean),
            "std": self.std and tuple(self.std),
            "value_range": self.value_range and tuple(self.value_range),
            "crop_pct": self.crop_pct,
            "crop_mode": self.crop_pct and "center",
        }
        return {key: value for key, value in asked.items() if value}

    def spec(self) -> BackboneSpec:
        known = timm.list_models(module=["vision_transformer", "swin_transformer"])
        require(
            self.name in known,
            f"backbone.name {self.name} is not one of timm's ViTs or Swins."
            f"{suggestion(self.name, known)} Start from one such as vit_base_patch16_224 or "
            "swin_tiny_patch4_window7_224; pretrained ones go in backbone.weights.",
        )
        swin = is_swin(self.name)
        args = {"patch_size": self.patch_size, "embed_dim": self.width, "num_heads": self.heads}
        args |= self._swin_args() if swin else self._vit_args()
        stock = timm.get_pretrained_cfg(self.name)
        size = stock.input_size[-1] if stock else 224
        spec = BackboneSpec(
            architecture=self.name,
            args={key: value for key, value in args.items() if value is not None},
            image_size=(size, size),
            pool="mean" if swin else "cls",
        )
        if self.channels == 1:
            spec = replace(spec, mean=(0.449,), std=(0.226,))  # ImageNet's, over its channels
        return spec.changed(**self.changes())

    def _vit_args(self) -> dict[str, Any]:
        require(self.window is None, "A ViT has no windows. Set backbone.window=null.")
        require(
            not isinstance(self.depth, list) and not isinstance(self.heads, list),
            "For a ViT, backbone.depth and backbone.heads are one number each.",
        )
        return {
            "depth": self.depth,
            "init_values": self.layer_scale,
            "reg_tokens": self.registers,
            "no_embed_class": True if self.registers else None,  # registers get no positions
        }

    def _swin_args(self) -> dict[str, Any]:
        for key in ("layer_scale", "registers"):
            require(not getattr(self, key), f"A Swin has no {key}. Set backbone.{key}=null.")
        require(
            not isinstance(self.depth, int) and not isinstance(self.heads, int),
            "For a Swin, backbone.depth and backbone.heads have one number per stage, "
            "such as [2,2,6,2].",
        )
        stages = {len(each) if isinstance(each, list) else 4 for each in (self.depth, self.heads)}
        require(len(stages) == 1, "backbone.depth and backbone.heads must list the same stages.")
        return {"depths": self.depth, "window_size": self.window}
