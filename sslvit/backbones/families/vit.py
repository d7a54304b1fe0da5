"""timm's ViT, with forward passes that leave patches out, mask them or take another size."""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from timm.layers import Attention, PatchEmbed
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor

from sslvit.backbones.base import Backbone, Features, Weights
from sslvit.backbones.layers.block import ALL, LeanBlock, Positions, call, through
from sslvit.backbones.layers.mask_decoder import evenly_spaced
from sslvit.backbones.layers.patches import take_patches
from sslvit.backbones.layers.positions import resize_table, sincos_table
from sslvit.backbones.spec import BackboneSpec, Size, check_side
from sslvit.errors import require
from sslvit.runtime.console import say

MAX_PATCHES = 65_536


class ViT(Backbone):
    family = "ViT"
    timm_class: ClassVar[Any] = VisionTransformer
    timm_modules: ClassVar[tuple[str, ...]] = ("vision_transformer", "deit")
    pools = ("cls", "mean", "mean_norm")
    position_resizes = ("antialias", "bicubic", "offset")
    shape_args: ClassVar = {
        "patch_size": "patch_size",
        "width": "embed_dim",
        "heads": "num_heads",
        "depth": "depth",
        "layer_scale": "init_values",
        "registers": "reg_tokens",
    }
    drops_patches = True
    block_class: ClassVar[type] = LeanBlock
    fc_norm_arg = "fc_norm"  # timm's, for a norm after the pooling

    def __init__(self, spec: BackboneSpec, weights: Weights | None = None) -> None:
        super().__init__(spec, weights)
        self.stride = self.patch_size
        for block in self.blocks():
            block.__class__ = self.block_class

    @classmethod
    def supports(cls, net: Any) -> bool:
        return (
            super().supports(net)
            and type(net.patch_embed) is PatchEmbed
            and len(set(net.patch_embed.patch_size)) == 1
            and net.pos_embed is not None
            and type(net.blocks[0]) is Block
            and type(net.blocks[0].attn) is Attention
            and getattr(net.blocks[0].attn, "gate", None) is None
        )

    @classmethod
    def check(cls, spec: BackboneSpec) -> BackboneSpec:
        net: Any = cls.meta_net(super().check(spec))
        name = spec.architecture
        require(cls.supports(net), f"{name} is not a plain {cls.family}. Choose another.")
        cls.check_net(net)
        patch = net.patch_embed.patch_size[0]
        for side in spec.image_size:
            check_side(side, lambda n: n % patch == 0, f"does not divide into patches of {patch}")
        require(
            net.patch_embed.num_patches <= MAX_PATCHES,
            f"That image size gives {net.patch_embed.num_patches:,} patches, and a ViT takes at "
            f"most {MAX_PATCHES:,}. Use a smaller one.",
        )
        return spec

    @classmethod
    def check_net(cls, net: Any) -> None:
        """Refuse a shape that timm builds but cannot run."""

    @classmethod
    def args_for(cls, shape: dict[str, Any]) -> dict[str, Any]:
        require(
            not any(isinstance(shape.get(key), list) for key in ("depth", "heads")),
            "For a ViT, backbone.depth and backbone.heads are one number each.",
        )
        args = super().args_for(shape)
        # Registers get no position embeddings.
        return args | {"no_embed_class": True} if shape.get("registers") else args

    @classmethod
    def model_args(cls, spec: BackboneSpec) -> dict[str, Any]:
        return super().model_args(spec) | {cls.fc_norm_arg: spec.pool == "mean_norm"}

    def forward(
        self, images: Tensor, mask: Tensor | None = None, mask_token: Tensor | None = None
    ) -> Features:
        return self._encode(self._embed(images, mask, mask_token), self._positions(images))

    def pooled(self, images: Tensor) -> Tensor:
        return self._pool(self._embed(images), images)

    def pooled_kept(self, images: Tensor, keep: Tensor) -> Tensor:
        return self._pool(self._embed_kept(images, keep), images)

    def _pool(self, x: Tensor, images: Tensor) -> Tensor:
        wanted = slice(1) if self.spec.pool == "cls" else ALL
        return self._encode(x, self._positions(images), wanted).pooled

    def forward_kept(self, images: Tensor, keep: Tensor) -> Features:
        return self._encode(self._embed_kept(images, keep), self._positions(images))

    def maps_of_kept(self, images: Tensor, keep: Tensor) -> list[Tensor]:
        maps = [self._embed_kept(images, keep)]
        for block in self.blocks():
            maps.append(call(block, self.net.grad_checkpointing, maps[-1], ALL))
        return maps

    def attention(self, images: Tensor) -> Tensor:  # [B, heads, h, w]
        blocks, prefix = self.net.blocks, self.net.num_prefix_tokens
        *earlier, last = self._positions(images)
        x = through(blocks[:-1], self._embed(images), ALL, False, earlier)
        weights = blocks[-1].attention(x, *last)
        queries = slice(1) if self.spec.pool == "cls" else slice(prefix, None)
        return weights[:, :, queries, prefix:].mean(dim=2).unflatten(2, self.grid)

    def _embed(
        self, images: Tensor, mask: Tensor | None = None, mask_token: Tensor | None = None
    ) -> Tensor:
        return self._with_prefix(self._with_positions(self._stem(images, mask, mask_token)))

    def _with_positions(self, x: Tensor) -> Tensor:  # [B, h, w, D] to [B, L, D]
        table = self._position_table((x.shape[1], x.shape[2]))
        x = x.flatten(1, 2)
        return x + table[:, -x.shape[1] :]

    def _positions(self, images: Tensor) -> Positions:
        return [()] * len(self.net.blocks)

    def _embed_kept(self, images: Tensor, keep: Tensor) -> Tensor:
        x = self._embed_patches(take_patches(images, self.patch_size, keep))
        rows, columns = self.grid_at(images.shape[2:])
        table = self._position_table((rows, columns))[0, -rows * columns :]
        return self._with_prefix(x + F.embedding(keep, table))

    def _with_prefix(self, x: Tensor) -> Tensor:
        net = self.net
        if prefix := [token for token in (net.cls_token, net.reg_token) if token is not None]:
            first = torch.cat(prefix, dim=1)  # [1, P, D]
            if net.pos_embed is not None and not net.no_embed_class:
                first = first + net.pos_embed[:, : -self.num_patches]
            x = torch.cat([first.expand(len(x), -1, -1), x], dim=1)
        return net.norm_pre(x)

    def _encode(self, x: Tensor, positions: Positions, wanted: slice = ALL) -> Features:
        net = self.net
        x = through(net.blocks, x, wanted, net.grad_checkpointing, positions)
        return self._features(net.norm(x))

    def _features(self, x: Tensor) -> Features:
        net, prefix = self.net, self.net.num_prefix_tokens
        return Features(net.fc_norm(net.pool(x)), x[:, prefix:], x[:, :prefix])

    def pooled_by_block(self, images: Tensor, count: int) -> tuple[list[Tensor], Tensor]:
        x, outputs = self._embed(images), list[Tensor]()
        for block, positions in zip(self.net.blocks, self._positions(images), strict=True):
            x = block(x, ALL, *positions)
            outputs = [*outputs, x][-count:]
        features = [self._features(self.net.norm(output)) for output in outputs]
        return [block.pooled for block in features], features[-1].patches.mean(dim=1)

    @property
    def middle_dim(self) -> int:
        return len(self._middle_blocks()) * self.dim

    def _middle_blocks(self) -> range:
        """Return the numbers of up to six blocks, in the middle half of the network."""
        depth = len(self.net.blocks)
        return range(depth // 4, 3 * depth // 4, math.ceil(depth / 12))

    def with_middle(self, images: Tensor) -> tuple[Tensor, Features]:
        x, means = self._embed(images), []
        for number, positions in enumerate(self._positions(images)):
            x = self.net.blocks[number](x, ALL, *positions)
            if number in self._middle_blocks():
                means.append(x[:, self.net.num_prefix_tokens :].float().mean(dim=1))
        features = self._features(self.net.norm(x))
        return torch.cat([*means, features.pooled.float()], dim=1), features

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        net, grid = self.net, self.grid_at(images.shape[2:])
        x, maps = self._embed(images), []
        for number, positions in enumerate(self._positions(images)):
            x = call(net.blocks[number], net.grad_checkpointing, x, ALL, *positions)
            if number in evenly_spaced(len(net.blocks)):
                maps.append(x[:, net.num_prefix_tokens :].unflatten(1, grid))
        return maps

    def _position_table(self, grid: Size) -> Tensor:
        return resize_table(self.net.pos_embed, self.grid, grid, self.spec.position_resize)

    def set_drop_path(self, rate: float, rule: str = "linear") -> None:
        super().set_drop_path(0 if rule == "fixed_count" else rate, rule)
        for block in self.blocks():
            block.dropped_share = rate if rule == "fixed_count" else 0.0

    @torch.no_grad()
    def init_sincos_positions(self) -> None:
        if self.net.pos_embed is not None:
            require(self.dim % 4 == 0, "For sincos positions, backbone.width must divide by 4.")
            self.net.pos_embed.zero_()  # a class token gets none
            self.net.pos_embed[0, -self.num_patches :] = sincos_table(self.grid, self.dim)

    def freeze_position_embeddings(self) -> None:
        self.net.pos_embed.requires_grad_(False)

    def blocks(self) -> list[Any]:
        return list(self.net.blocks)

    def layer_of(self, name: str) -> int:
        part, _, rest = name.partition(".")
        if part == "blocks":
            return int(rest.partition(".")[0]) + 1
        return len(self.net.blocks) + 1 if part in ("norm", "fc_norm", "head") else 0

    def weights_for(self, spec: BackboneSpec) -> Weights:
        weights, rule = self.net.state_dict(), spec.position_resize
        grid = self.grid_at(spec.image_size)
        if grid != self.grid and "pos_embed" in weights:
            weights["pos_embed"] = resize_table(weights["pos_embed"], self.grid, grid, rule)
            old, new = ("x".join(map(str, size)) for size in (self.grid, grid))
            say(f"Resized the position embeddings from {old} to {new} patches ({rule}).")
        if spec.pool != "mean_norm":  # timm names the final norm by its place
            return {name.replace("fc_norm.", "norm."): tensor for name, tensor in weights.items()}
        # As in MAE's fine-tuning, a norm that moves behind the mean starts afresh.
        for name, value in (("norm.weight", 1), ("norm.bias", 0)):  # an RMS norm has no bias
            if name in weights:
                weights[f"fc_{name}"] = torch.full_like(weights.pop(name), value)
        return weights
