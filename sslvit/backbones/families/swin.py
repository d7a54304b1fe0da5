"""timm's Swin, with a forward pass that masks patches or takes another size."""

from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from sslvit.backbones.base import Backbone, Features, Weights, check_side, sketch
from sslvit.backbones.layers.positions import resize_bias
from sslvit.backbones.layers.shifted_windows import AnySizeBlock
from sslvit.backbones.spec import BackboneSpec, Size
from sslvit.errors import require
from sslvit.runtime.console import say

_COARSEST = 7  # patches along a side, for a picture


class Swin(Backbone):
    family = "Swin"

    def __init__(self, spec: BackboneSpec, weights: Weights | None = None) -> None:
        super().__init__(_with_window(spec), weights)
        self.stride = _stride(self.net)
        for block in self.blocks():
            block.__class__ = AnySizeBlock  # it adds no state, and timm takes no block type
            block.attn.fused_attn = True

    def forward(
        self, images: Tensor, mask: Tensor | None = None, mask_token: Tensor | None = None
    ) -> Features:
        x = self.net.layers(self._stem(images, mask, mask_token))
        x = self.net.norm(x).flatten(1, 2)
        return Features(x.mean(dim=1), x, x[:, :0])

    def pooled_by_block(self, images: Tensor, count: int) -> tuple[list[Tensor], Tensor]:
        x, pooled = self._stem(images, None, None), []
        for stage in self.net.layers:
            x = stage.downsample(x)
            for block in stage.blocks:
                x = block(x)
                # As in EsViT: the final norm fits only the last stage's width.
                pooled.append(
                    (self.net.norm(x) if stage is self.net.layers[-1] else x).mean((1, 2))
                )
        return pooled[-count:], pooled[-1]

    def fine_patches(self, images: Tensor) -> Tensor:
        x = self.net.layers[0](self._stem(images, None, None))
        for stage in self.net.layers[1:]:
            if min(x.shape[1:3]) < 2 * _COARSEST:
                break
            x = stage(x)
        return F.layer_norm(x, x.shape[-1:])

    def blocks(self) -> list[Any]:
        return [block for stage in self.net.layers for block in stage.blocks]

    def layer_of(self, name: str) -> int:
        part, *rest = name.split(".")
        if part != "layers":
            return 0 if part == "patch_embed" else len(self.blocks()) + 1
        before = sum(len(stage.blocks) for stage in self.net.layers[: int(rest[0])])
        # timm opens a stage with patch merging; the paper counts it with the block before.
        return before + int(rest[2]) + 1 if rest[1] == "blocks" else before

    def spec_at(self, size: Size) -> BackboneSpec:
        """The window grows with the image, as when the authors fine-tune at a larger size."""
        sides = zip(_window(self.spec), self.image_size, size, strict=True)
        window = [self._window_at(*each) for each in sides]
        return replace(self.spec, image_size=size, args=self.spec.args | {"window_size": window})

    def _window_at(self, window: int, old: int, new: int) -> int:
        check_side(
            new,
            lambda side: side % self.stride == 0 and window * side % old == 0,
            f"does not suit this Swin, whose window of {window} at {old} pixels grows with it",
        )
        return window * new // old

    def weights_for(self, spec: BackboneSpec) -> Weights:
        weights, rule, other = (
            self.net.state_dict(),
            spec.position_resize,
            sketch(_with_window(spec)),
        )
        for name, attention in self.net.named_modules():
            if hasattr(attention, "relative_position_bias_table"):
                key, new = f"{name}.relative_position_bias_table", other.get_submodule(name)
                weights[key] = resize_bias(
                    weights[key], attention.window_size, new.window_size, rule
                )
        if (old := _window(self.spec)) != (window := _window(spec)):
            change = " to ".join("x".join(map(str, each)) for each in (old, window))
            say(f"Resized the bias tables from windows of {change} ({rule}).")
        return weights


def _stride(net: Any) -> int:
    return net.patch_embed.patch_size[0] * 2 ** (len(net.layers) - 1)


def _window(spec: BackboneSpec) -> list[int]:
    window = spec.args["window_size"]
    return [window, window] if isinstance(window, int) else list(window)


def _with_window(spec: BackboneSpec) -> BackboneSpec:
    """Checks the spec, and gives it a window if it has none."""
    require(
        spec.pool == "mean",
        "A Swin has no class token, and its norm comes before its mean. Use the pooling `mean`.",
    )
    require(
        not spec.architecture.startswith("swin_s3"),
        f"{spec.architecture} is not a plain Swin: its window changes by stage. Choose another.",
    )
    require(
        spec.position_resize in ("bicubic", "geometric"),
        "For a Swin, backbone.position_resize is bicubic or geometric.",
    )
    net = sketch(replace(spec, image_size=(1024, 1024)))  # at a size that leaves every stage a grid
    require(
        all(stage.blocks[0].dim % stage.blocks[0].attn.num_heads == 0 for stage in net.layers),
        "Each stage's width must divide by its heads. The width doubles from stage to stage.",
    )
    stride, stages = _stride(net), len(net.layers)
    for side in spec.image_size:
        check_side(side, lambda n: n % stride == 0, f"does not divide by the stride of {stride}")
    usual = [_usual_window(side // stride) for side in spec.image_size]
    spec = replace(spec, args=spec.args | {"window_size": spec.args.get("window_size") or usual})

    for side, span in zip(spec.image_size, _window(spec), strict=True):

        def tiles(n: int, span: int = span) -> bool:
            grids = [n // stride << stage for stage in range(stages)]
            return n % stride == 0 and all(grid <= span or grid % span == 0 for grid in grids)

        why = f"gives grids that windows of {span} do not tile"
        check_side(side, tiles, why, cure=", or set backbone.window=null")
    return spec


def _usual_window(last_grid: int) -> int:
    """The last stage's grid, as in the papers; or an earlier one's, where that is under 4."""
    return last_grid if last_grid >= 4 else _usual_window(2 * last_grid)
