"""timm's Swin, with a forward pass that masks patches or takes another size."""

import re
from dataclasses import replace
from typing import Any, ClassVar

import torch.nn.functional as F
from timm.models import SwinTransformer
from torch import Tensor

from sslvit.backbones.base import Backbone, Features, Weights
from sslvit.backbones.layers.positions import resize_bias
from sslvit.backbones.layers.shifted_windows import AnySizeBlock
from sslvit.backbones.spec import BackboneSpec, Size, check_side
from sslvit.errors import require
from sslvit.runtime.console import say

MAX_WINDOW = 64  # patches along a side
_COARSEST = 7  # patches along a side, for a picture


class Swin(Backbone):
    family = "Swin"
    timm_class: ClassVar[Any] = SwinTransformer
    timm_modules: ClassVar[tuple[str, ...]] = ("swin_transformer",)
    classifiers = ("head.fc",)
    position_resizes = ("bicubic", "geometric")
    shape_args: ClassVar = {
        "patch_size": "patch_size",
        "width": "embed_dim",
        "heads": "num_heads",
        "depth": "depths",
        "window": "window_size",
    }
    hierarchical = True
    block_class: ClassVar[type] = AnySizeBlock

    def __init__(self, spec: BackboneSpec, weights: Weights | None = None) -> None:
        super().__init__(spec, weights)
        self.stride = _stride(self.net)
        for block in self.blocks():
            block.__class__ = self.block_class  # it adds no state, and timm takes no block type
            block.attn.fused_attn = True

    @classmethod
    def supports(cls, net: Any) -> bool:
        """Also require that one window tiles every stage's grid, or holds all of it."""
        if not super().supports(net):
            return False
        firsts = [stage.blocks[0] for stage in net.layers]
        return all(side % _stride(net) == 0 for side in net.patch_embed.img_size) and all(
            own == min(window, side) and side % own == 0 and not block.always_partition
            for block in firsts
            for window, own, side in zip(
                firsts[0].window_size, block.window_size, block.input_resolution, strict=True
            )
        )

    @classmethod
    def check(cls, spec: BackboneSpec) -> BackboneSpec:
        """Also check the image size and window, and choose a window if the spec has none."""
        super().check(spec)
        # At a size that leaves every stage a grid.
        net = cls.meta_net(replace(spec, image_size=(1024, 1024)))
        require(
            all(stage.blocks[0].dim % stage.blocks[0].attn.num_heads == 0 for stage in net.layers),
            "Each stage's width must divide by its heads. The width doubles from stage to stage.",
        )
        stride = _stride(net)
        why = f"does not divide by the stride of {stride}"
        for side in spec.image_size:
            check_side(side, lambda n: n % stride == 0, why)
        usual = [_usual_window(side // stride) for side in spec.image_size]
        spec = _with_window(spec, spec.args.get("window_size") or usual)
        for side, window in zip(spec.image_size, _window(spec), strict=True):
            _check_window(side, window, stride, len(net.layers))
        return spec

    @classmethod
    def args_for(cls, shape: dict[str, Any]) -> dict[str, Any]:
        depth, heads = shape.get("depth"), shape.get("heads")
        require(
            not isinstance(depth, int) and not isinstance(heads, int),
            "For a Swin, backbone.depth and backbone.heads have one number per stage, "
            "such as [2,2,6,2].",
        )
        stages = {len(numbers) if numbers else 4 for numbers in (depth, heads)}
        require(len(stages) == 1, "backbone.depth and backbone.heads must list the same stages.")
        return super().args_for(shape)

    @classmethod
    def from_timm(cls, net: Any, weights: Weights) -> tuple[dict[str, Any], Weights]:
        return {"window_size": list(net.layers[0].blocks[0].window_size)}, with_current_names(
            weights
        )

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
                output = self.net.norm(x) if stage is self.net.layers[-1] else x
                pooled.append(output.mean((1, 2)))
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

    def spec_at(self, size: Size, window: int | None = None) -> BackboneSpec:
        """Grow the window with the image unless one is given, as the authors do to fine-tune."""
        if not window and size == self.image_size:
            return self.spec
        sides = zip(_window(self.spec), self.image_size, size, strict=True)
        grown = window or [self._window_at(*side) for side in sides]
        return _with_window(replace(self.spec, image_size=size), grown)

    def _window_at(self, window: int, old: int, new: int) -> int:
        check_side(
            new,
            lambda side: side % self.stride == 0 and window * side % old == 0,
            f"does not suit this Swin, whose window of {window} at {old} pixels grows with it",
        )
        return window * new // old

    def weights_for(self, spec: BackboneSpec) -> Weights:
        weights, rule, other = self.net.state_dict(), spec.position_resize, self.meta_net(spec)
        for name, attention in self.net.named_modules():
            if hasattr(attention, "relative_position_bias_table"):
                key, new = f"{name}.relative_position_bias_table", other.get_submodule(name)
                weights[key] = resize_bias(
                    weights[key], attention.window_size, new.window_size, rule
                )
        if (old := _window(self.spec)) != (window := _window(spec)):
            change = " to ".join("x".join(map(str, size)) for size in (old, window))
            say(f"Resized the relative position bias tables from windows of {change} ({rule}).")
        return weights


def with_current_names(weights: Weights) -> Weights:
    """Drop an older file's buffers, and move its merging layers to the start of the next stage."""
    buffers = ("relative_position_index", "relative_coords_table", "attn_mask")
    weights = {name: tensor for name, tensor in weights.items() if not name.endswith(buffers)}

    def rename(name: str) -> str:
        name = re.sub(r"\d+(?=\.downsample)", lambda stage: str(int(stage[0]) + 1), name)
        return re.sub(r"^head\.(?!fc)", "head.fc.", name)

    if "layers.0.downsample.reduction.weight" in weights:
        return {rename(name): tensor for name, tensor in weights.items()}
    return weights


def _stride(net: Any) -> int:
    return net.patch_embed.patch_size[0] * 2 ** (len(net.layers) - 1)


def _window(spec: BackboneSpec) -> list[int]:
    window = spec.args["window_size"]
    if not isinstance(window, int) and (len(window) != 2 or not isinstance(window[0], int)):
        window = window[0]  # timm may list it for each stage
    return [window, window] if isinstance(window, int) else list(window)


def _with_window(spec: BackboneSpec, window: int | list[int]) -> BackboneSpec:
    return replace(spec, args=spec.args | {"window_size": window})


def _check_window(side: int, window: int, stride: int, stages: int) -> None:
    def tiles(pixels: int) -> bool:
        grids = [pixels // stride << stage for stage in range(stages)]
        return pixels % stride == 0 and all(grid <= window or grid % window == 0 for grid in grids)

    require(
        window <= MAX_WINDOW,
        f"An image size of {side} gives windows of {window} patches, and a Swin's are at most "
        f"{MAX_WINDOW}. Use a smaller size, or set backbone.window.",
    )
    why = f"gives grids that windows of {window} do not tile"
    check_side(side, tiles, why, cure=", or set backbone.window=null")


def _usual_window(last_grid: int) -> int:
    """Return the last stage's grid, as in the papers, or an earlier one's if that is under 4."""
    return last_grid if last_grid >= 4 else _usual_window(2 * last_grid)
