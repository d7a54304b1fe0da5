"""timm's ViT, with forward passes that leave patches out, mask them or take another size."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention, PatchEmbed
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from sslvit.backbones.base import Backbone, Features, Weights, check_side, sketch
from sslvit.backbones.layers.block import ALL, LeanBlock, call, through
from sslvit.backbones.layers.patches import take_patches
from sslvit.backbones.layers.positions import resize_table
from sslvit.backbones.spec import BackboneSpec, Size
from sslvit.errors import require
from sslvit.runtime.console import say


class ViT(Backbone):
    family = "ViT"

    def __init__(self, spec: BackboneSpec, weights: Weights | None = None) -> None:
        _check(spec)
        super().__init__(spec, weights)
        self.stride = self.patch_size
        for block in self.blocks():
            block.__class__ = LeanBlock

    def forward(
        self, images: Tensor, mask: Tensor | None = None, mask_token: Tensor | None = None
    ) -> Features:
        return self._encode(self._embed(images, mask, mask_token))

    def pooled(self, images: Tensor) -> Tensor:
        return self._encode(
            self._embed(images), slice(1) if self.spec.pool == "cls" else ALL
        ).pooled

    def forward_kept(self, images: Tensor, keep: Tensor) -> Features:
        """Embeds and encodes only the patches numbered in `keep` [B, K]."""
        return self._encode(self._embed_kept(images, keep))

    def maps_of_kept(self, images: Tensor, keep: Tensor) -> list[Tensor]:
        """Likewise, but the first block's input and every block's output, each [B, P + K, D]."""
        maps = [self._embed_kept(images, keep)]
        for block in self.blocks():
            maps.append(call(block, self.net.grad_checkpointing, maps[-1], ALL))
        return maps

    def attention(self, images: Tensor) -> Tensor:  # [B, heads, h, w]
        """Where the last block looks, from the token or tokens that are pooled."""
        blocks, prefix = self.net.blocks, self.net.num_prefix_tokens
        weights = blocks[-1].attention(blocks[:-1](self._embed(images)))
        askers = slice(1) if self.spec.pool == "cls" else slice(prefix, None)
        return weights[:, :, askers, prefix:].mean(dim=2).unflatten(2, self.grid)

    def _embed(
        self, images: Tensor, mask: Tensor | None = None, mask_token: Tensor | None = None
    ) -> Tensor:
        x = self._stem(images, mask, mask_token)
        table = self._table((x.shape[1], x.shape[2]))
        x = x.flatten(1, 2)
        return self._with_prefix(x + table[:, -x.shape[1] :])

    def _embed_kept(self, images: Tensor, keep: Tensor) -> Tensor:
        stem = self.net.patch_embed
        pixels = take_patches(images, self.patch_size, keep).flatten(2)  # [B, K, C·p·p]
        x = stem.norm(F.linear(pixels, stem.proj.weight.flatten(1), stem.proj.bias))
        return self._with_prefix(x + F.embedding(keep, self.net.pos_embed[0, -self.num_patches :]))

    def _with_prefix(self, x: Tensor) -> Tensor:
        net = self.net
        if prefix := [token for token in (net.cls_token, net.reg_token) if token is not None]:
            first = torch.cat(prefix, dim=1)  # [1, P, D]
            if not net.no_embed_class:
                first = first + net.pos_embed[:, : -self.num_patches]
            x = torch.cat([first.expand(len(x), -1, -1), x], dim=1)
        return net.norm_pre(x)

    def _encode(self, x: Tensor, wanted: slice = ALL) -> Features:
        net = self.net
        return self._features(net.norm(through(net.blocks, x, wanted, net.grad_checkpointing)))

    def _features(self, x: Tensor) -> Features:
        net, prefix = self.net, self.net.num_prefix_tokens
        return Features(net.fc_norm(net.pool(x)), x[:, prefix:], x[:, :prefix])

    def pooled_by_block(self, images: Tensor, count: int) -> tuple[list[Tensor], Tensor]:
        outputs = self.net.get_intermediate_layers(
            images, count, return_prefix_tokens=True, norm=True
        )
        features = [self._features(torch.cat(parts[::-1], dim=1)) for parts in outputs]
        return [each.pooled for each in features], features[-1].patches.mean(dim=1)

    def _table(self, grid: Size) -> Tensor:
        return resize_table(self.net.pos_embed, self.grid, grid, self.spec.position_resize)

    def set_drop_path(self, rate: float, rule: str = "linear") -> None:
        super().set_drop_path(0 if rule == "fixed_count" else rate, rule)
        for block in self.blocks():
            block.dropped_share = rate if rule == "fixed_count" else 0.0

    def init_class_token(self, std: float) -> None:
        if self.net.cls_token is not None:
            nn.init.normal_(self.net.cls_token, std=std)

    def blocks(self) -> list[Any]:
        return list(self.net.blocks)

    def layer_of(self, name: str) -> int:
        part, _, rest = name.partition(".")
        if part == "blocks":
            return int(rest.partition(".")[0]) + 1
        return len(self.net.blocks) + 1 if part in ("norm", "fc_norm", "head") else 0

    def spec_at(self, size: Size) -> BackboneSpec:
        return replace(self.spec, image_size=size)

    def weights_for(self, spec: BackboneSpec) -> Weights:
        _check(spec)
        weights, rule = self.net.state_dict(), spec.position_resize
        grid = spec.image_size[0] // self.stride, spec.image_size[1] // self.stride
        if grid != self.grid:
            weights["pos_embed"] = resize_table(weights["pos_embed"], self.grid, grid, rule)
            old, new = ("x".join(map(str, each)) for each in (self.grid, grid))
            say(f"Resized the position table from {old} to {new} patches ({rule}).")
        if spec.pool != "mean_norm":  # timm names the final norm by its place
            return {name.replace("fc_norm.", "norm."): each for name, each in weights.items()}
        # As in MAE's fine-tuning, a norm that moves behind the mean starts afresh.
        fresh = {"fc_norm.weight": torch.ones(self.dim), "fc_norm.bias": torch.zeros(self.dim)}
        return fresh | {
            name: each for name, each in weights.items() if not name.startswith("norm.")
        }


def _check(spec: BackboneSpec) -> None:
    net: Any = sketch(spec)
    require(
        type(net) is VisionTransformer
        and type(net.patch_embed) is PatchEmbed
        and net.pos_embed is not None
        and type(net.blocks[0]) is Block
        and type(net.blocks[0].attn) is Attention
        and getattr(net.blocks[0].attn, "gate", None) is None,
        f"{spec.architecture} is not a plain ViT with a position table. Choose another.",
    )
    require(
        spec.position_resize != "geometric",
        "For a ViT, backbone.position_resize is bicubic, offset or antialias.",
    )
    patch = net.patch_embed.patch_size[0]
    for side in spec.image_size:
        check_side(side, lambda n: n % patch == 0, f"does not divide into patches of {patch}")
