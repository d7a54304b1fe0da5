"""The `backbone` section of a config."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import timm

from sslvit.backbones.spec import BackboneSpec, Pool, PositionResize, height_and_width, is_swin
from sslvit.errors import require, suggestion


@dataclass
class BackboneConfig:
    name: str = "vit_base_patch16_224"
    weights: str | None = None
    image_size: int | list[int] | None = None
    pool: Pool | None = None
    position_resize: PositionResize | None = None
    window: int | None = None
    drop_path: float = 0.0
    drop_path_rule: Literal["linear", "uniform", "fixed_count"] = "linear"
    trained_blocks: int | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    crop_pct: float | None = None
    value_range: list[float] | None = None
    # The shape of a fresh backbone. Given weights bring their own.
    channels: Literal[1, 3] = 3
    patch_size: int | None = None
    width: int | None = None
    depth: int | list[int] | None = None
    heads: int | list[int] | None = None
    layer_scale: float | None = None
    registers: int | None = None

    def __post_init__(self) -> None:
        for key in ("patch_size", "width", "depth", "heads", "window", "layer_scale"):
            value = getattr(self, key)
            numbers = value if isinstance(value, list) else [value]
            require(
                value is None or min(numbers, default=0) > 0, f"backbone.{key} must be above 0."
            )
        require(
            self.trained_blocks is None or (self.trained_blocks > 0 and self.weights),
            "backbone.trained_blocks must be at least 1, and needs backbone.weights to freeze.",
        )
        require((self.registers or 0) >= 0, "backbone.registers must be 0 or more.")
        require(
            not isinstance(self.image_size, list) or len(self.image_size) == 2,
            "backbone.image_size must be one number or [height, width].",
        )
        require(0 <= self.drop_path < 1, "backbone.drop_path must be at least 0 and below 1.")
        require(
            self.crop_pct is None or 0 < self.crop_pct <= 1,
            "backbone.crop_pct must be above 0 and at most 1.",
        )
        require(
            all(0 <= value <= 1 for value in self.mean or ()),
            "backbone.mean must be numbers from 0 to 1, one per channel.",
        )
        require(
            all(0 < value <= 1 for value in self.std or ()),
            "backbone.std must be numbers above 0 and at most 1, one per channel.",
        )
        black_and_white = self.value_range or [0, 1]
        require(
            len(black_and_white) == 2 and black_and_white[0] < black_and_white[1],
            "backbone.value_range must be [black, white], such as [0,4095].",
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
