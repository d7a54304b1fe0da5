"""The `backbone` section of a config."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import timm
import torch

from sslvit.backbones import families
from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import BackboneSpec, Pool, PositionResize, height_and_width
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

_SHAPE_KEYS = ("patch_size", "width", "depth", "heads", "layer_scale", "registers")
ARCHITECTURE_KEYS = ("name", "channels", *_SHAPE_KEYS)  # pretrained weights bring their own

ImageSize = Annotated[Count[int | list[int] | None], length(2, "one number or [height, width]")]
PerStage = Annotated[Count[int | list[int] | None], Form("one or more numbers", bool)]
BlackAndWhite = Annotated[
    list[float] | None,
    Form("[black, white], such as [0,4095]", lambda v: not v or (len(v) == 2 and v[0] < v[1])),
]


@dataclass
class BackboneConfig:
    """The network. A key that is `null` keeps the model's own value.

    Attributes:
        name: One of timm's models, with random weights.
        weights: A MODEL to start from. It replaces `name`, and the keys from `patch_size` on.
        image_size: One side, or `[height, width]`. Position embeddings are resized to match.
        pool: `cls` is the class token, and `mean` the mean patch. `mean_norm` adds a new norm after
            that mean, as in MAE's fine-tuning.
        position_resize: How position embeddings are interpolated: `bicubic`, `offset`, `antialias`
            or `geometric`.
        window: A Swin's window, which otherwise grows with the image.
        drop_path: Stochastic depth: the last block's probability of being dropped.
        drop_path_rule: `linear` rises from 0 in the first block, and `uniform` is constant.
            `fixed_count` drops exactly that share of the images, and skips their work.
        trained_blocks: Train only the last so many blocks of `weights`.
        mean: The input's mean for each channel, from 0 to 1.
        std: Its standard deviation.
        crop_pct: The share of the short side that evaluation's centre crop keeps.
        value_range: `[black, white]` of images past 8 bits, in place of measured values.
        stretch: Stretch whole images to the model's shape. By default for long images, and for
            training on labels without a `crop_pct`.
        whitened_stem: Start the patch embedding from the principal components of 64 images. Use it
            with `optim.stem_lr_scale=0.1`.
        sincos_positions: Start a new ViT's position embeddings from MAE's table. They still learn.
        channels: 3, or one for each band. RGB weights are widened to it.
        patch_size: In pixels. Each later stage of a Swin doubles it.
        width: Each later stage of a Swin doubles it.
        depth: Blocks. A Swin takes a list, with a number for each stage.
        heads: Attention heads, likewise.
        layer_scale: A ViT's initial LayerScale.
        registers: A ViT's register tokens.
    """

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
    stretch: bool | None = None
    whitened_stem: bool = False
    sincos_positions: bool = False
    channels: Count[int | None] = None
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
        """Return the keys that are set and also apply to pretrained weights, as spec fields."""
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
        """Return the spec of an untrained backbone."""
        known = timm.list_models()
        require(
            self.name in known,
            f"backbone.name {self.name} is not one of timm's models."
            f"{suggestion(self.name, known)} Start from one such as vit_base_patch16_224 or "
            "swin_tiny_patch4_window7_224; pretrained ones go in backbone.weights.",
        )
        with torch.device("meta"):
            net = timm.create_model(self.name)
        family, stock = families.find(self.name, net), timm.get_pretrained_cfg(self.name)
        shape = {key: getattr(self, key) for key in (*_SHAPE_KEYS, "window")}
        args = family.args_for({key: value for key, value in shape.items() if value is not None})
        size = stock.input_size[-1] if stock else 224
        spec = BackboneSpec(self.name, args, image_size=(size, size), pool=family.pools[0])
        if self.channels and self.channels != 3:  # ImageNet's, over its channels
            spec = replace(spec, mean=(0.449,) * self.channels, std=(0.226,) * self.channels)
        spec = spec.changed(**self.changes())
        return family.check(spec) if family is families.AnyTimm else spec

    def with_architecture_of(self, backbone: Backbone) -> "BackboneConfig":
        """Return a copy whose `ARCHITECTURE_KEYS` describe that backbone."""
        spec = backbone.spec
        shape: dict[str, Any] = {"name": spec.architecture, "channels": spec.channels}
        for key in _SHAPE_KEYS:  # None where the name says it
            shape[key] = spec.args.get(backbone.shape_args.get(key, "")) or None
        shape["patch_size"] = backbone.patch_size if backbone.shape_args else None
        return replace(self, **shape)
