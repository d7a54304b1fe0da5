"""timm's ViT, with forward passes that leave patches out, mask them or take another size."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import PatchEmbed
from timm.models import VisionTransformer, checkpoint_seq
from torch import Tensor, nn

from sslvit.backbones.base import Backbone, Features, Weights, check_side, sketch
from sslvit.backbones.patches import take_patches
from sslvit.backbones.positions import resize_table
from sslvit.backbones.spec import BackboneSpec, Size
from sslvit.console import say
from sslvit.errors import require


class ViT(Backbone):
    family = "ViT"

    def __init__(self, spec: BackboneSpec, weights: Weights | None = None) -> None:
        _check(spec)
        super().__init__(spec, weights)
        self.stride = self.patch_size

    def forward(
        self, images: Tensor, mask: Tensor | None = None, mask_token: Tensor | None = None
    ) -> Features:
        x = self._stem(images, mask, mask_token)
        table = self._table((x.shape[1], x.shape[2]))
        x = x.flatten(1, 2)
        return self._encode(x + table[:, -x.shape[1] :])

    def forward_kept(self, images: Tensor, keep: Tensor) -> Features:
        """Embeds and encodes only the patches numbered in `keep` [B, K]."""
        stem = self.net.patch_embed
        pixels = take_patches(images, self.patch_size, keep).flatten(2)  # [B, K, C·p·p]
        x = stem.norm(F.linear(pixels, stem.proj.weight.flatten(1), stem.proj.bias))
        return self._encode(x + F.embedding(keep, self.net.pos_embed[0, -self.num_patches :]))

    def _encode(self, x: Tensor) -> Features:
        net = self.net
        if prefix := [token for token in (net.cls_token, net.reg_token) if token is not None]:
            first = torch.cat(prefix, dim=1)  # [1, P, D]
            if not net.no_embed_class:
                first = first + net.pos_embed[:, : -self.num_patches]
            x = torch.cat([first.expand(len(x), -1, -1), x], dim=1)
        x = net.norm_pre(x)
        x = net.norm(checkpoint_seq(net.blocks, x) if net.grad_checkpointing else net.blocks(x))
        return self._features(x)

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
        and hasattr(net.blocks[0], "drop_path2"),
        f"{spec.architecture} is not a plain ViT with a position table. Choose another.",
    )
    require(
        spec.position_resize != "geometric",
        "For a ViT, backbone.position_resize is bicubic, offset or antialias.",
    )
    patch = net.patch_embed.patch_size[0]
    for side in spec.image_size:
        check_side(side, lambda n: n % patch == 0, f"does not divide into patches of {patch}")
