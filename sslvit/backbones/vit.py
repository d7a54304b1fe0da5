"""An unmodified timm ViT, with a forward pass that can leave patches out."""

from dataclasses import replace
from typing import Any, NamedTuple

import timm
import torch
import torch.nn.functional as F
from timm.layers import PatchEmbed
from timm.models import VisionTransformer, checkpoint_seq
from torch import Tensor, nn

from sslvit.backbones.patches import take_patches
from sslvit.backbones.positions import resize_table
from sslvit.backbones.spec import BackboneSpec, Pool, check_divisible
from sslvit.console import say
from sslvit.errors import InputError, require


class Features(NamedTuple):
    pooled: Tensor  # [B, D]
    tokens: Tensor  # [B, P + L, D] after the final norm; P + K when patches were left out


class ViT(nn.Module):
    scale: Tensor
    shift: Tensor

    def __init__(self, spec: BackboneSpec, drop_path: float = 0.0) -> None:
        super().__init__()
        self.spec = spec
        self.pretrained = False  # an objective initialises only a backbone that is not
        self.net: Any = _create(spec, drop_path)
        self.dim: int = self.net.embed_dim
        self.patch_size: int = self.net.patch_embed.patch_size[0]
        self.grid: tuple[int, int] = self.net.patch_embed.grid_size
        mean, std = torch.tensor(spec.mean)[:, None, None], torch.tensor(spec.std)[:, None, None]
        self.register_buffer("scale", 1 / (255 * std), persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)

    @property
    def num_patches(self) -> int:
        return self.grid[0] * self.grid[1]

    def normalize(self, images: Tensor) -> Tensor:
        """From uint8 [B, C, H, W] to what `forward` takes."""
        return images.float().mul_(self.scale).add_(self.shift)

    def forward(self, images: Tensor, keep: Tensor | None = None) -> Features:
        """Encodes the patches numbered in `keep` [B, K], or all of them."""
        net = self.net
        tokens = net.forward_features(images) if keep is None else self._encode(images, keep)
        return Features(net.pool(tokens), tokens)

    def _encode(self, images: Tensor, keep: Tensor) -> Tensor:
        net, conv = self.net, self.net.patch_embed.proj
        pixels = take_patches(images, self.patch_size, keep).flatten(2)  # [B, K, C·p·p]
        x = net.patch_embed.norm(F.linear(pixels, conv.weight.flatten(1), conv.bias))
        x = x + F.embedding(keep, net.pos_embed[0, -self.num_patches :])

        if prefix := [token for token in (net.cls_token, net.reg_token) if token is not None]:
            first = torch.cat(prefix, dim=1)  # [1, P, D]
            if not net.no_embed_class:
                first = first + net.pos_embed[:, : -self.num_patches]
            x = torch.cat([first.expand(len(x), -1, -1), x], dim=1)

        x = net.norm_pre(x)
        x = checkpoint_seq(net.blocks, x) if net.grad_checkpointing else net.blocks(x)
        return net.norm(x)

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Strictly, by timm's names."""
        self.net.load_state_dict(weights)
        self.pretrained = True

    def adapted(
        self, image_size: tuple[int, int] | None, pool: Pool | None, drop_path: float = 0.0
    ) -> "ViT":
        """The same weights at another image size, pooling or drop-path rate."""
        spec = self.spec
        spec = replace(spec, image_size=image_size or spec.image_size, pool=pool or spec.pool)
        if spec == self.spec and not drop_path:
            return self
        other, weights = ViT(spec, drop_path), self.net.state_dict()
        if other.grid != self.grid:
            weights["pos_embed"] = resize_table(weights["pos_embed"], self.grid, other.grid)
            old, new = ("x".join(map(str, grid)) for grid in (self.grid, other.grid))
            say(f"Resized the position table from {old} to {new} patches.")
        other.load_weights(weights)
        return other


def _create(spec: BackboneSpec, drop_path: float) -> Any:
    def create() -> nn.Module:
        args = spec.model_args()
        return timm.create_model(spec.architecture, num_classes=0, drop_path_rate=drop_path, **args)

    try:
        with torch.device("meta"):  # a sketch, to refuse a bad shape before memory is spent
            net: Any = create()
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"timm cannot build {spec.architecture} with {spec.model_args()}: {error}. The width "
            "must divide by the heads, and a ViT without a class token needs mean pooling."
        ) from None
    require(
        type(net) is VisionTransformer
        and type(net.patch_embed) is PatchEmbed
        and net.pos_embed is not None,
        f"{spec.architecture} is not a plain ViT with a position table. Choose another.",
    )
    check_divisible(spec.image_size, net.patch_embed.patch_size[0])
    return create()
