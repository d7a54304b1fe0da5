"""DINOv3's ViT, which is timm's `Eva`: it rotates queries and keys, and has no position table."""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from timm.layers import RotaryEmbeddingDinoV3
from timm.models.eva import Eva, EvaAttention, EvaBlock
from torch import Tensor, nn

from sslvit.backbones.families.vit import ViT
from sslvit.backbones.layers.block import Lean, Positions, fused_qkv
from sslvit.backbones.spec import BackboneSpec, Pool, Size
from sslvit.errors import require
from sslvit.runtime import seeds

RESCALE = 2.0  # DINOv3's, which timm leaves off


class RotaryBlock(Lean, EvaBlock):  # type: ignore[misc]
    """A lean `EvaBlock`. It adds no state, so a timm block can become one in place."""

    def _layer_scales(self) -> tuple[Tensor | None, Tensor | None]:
        return self.gamma_1, self.gamma_2

    def _qkv(self, x: Tensor, *positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        attn, (angles,) = self.attn, positions
        parts = fused_qkv(attn, self.norm1(x)).unflatten(2, (3, attn.num_heads, -1)).unbind(2)
        q, k, v = (part.transpose(1, 2) for part in parts)
        q, k = (_rotate(part, angles).to(v.dtype) for part in (attn.q_norm(q), attn.k_norm(k)))
        return q, k, v


class RotaryViT(ViT):
    family = "rotary ViT"
    timm_class, timm_modules = Eva, ("eva",)
    shape_args: ClassVar = ViT.shape_args | {"registers": "num_reg_tokens"}
    drops_patches = False
    block_class, fc_norm_arg = RotaryBlock, "use_fc_norm"

    @classmethod
    def supports(cls, net: Any) -> bool:
        if type(net) is not Eva or type(net.rope) is not RotaryEmbeddingDinoV3:
            return False
        block: Any = net.blocks[0]
        return (
            net.global_pool in ("token", "avg")
            and net.pos_embed is None
            and isinstance(net.norm, nn.Identity) != isinstance(net.fc_norm, nn.Identity)
            and (net.rope.rotate_half, net.rope.grid_indexing, net.rope.grid_offset)
            == (True, "ij", 0)
            and (type(block), type(block.attn)) == (EvaBlock, EvaAttention)
            and block.attn.qkv is not None
            and block.attn.gate is None
        )

    @classmethod
    def check_net(cls, net: Any) -> None:
        require(
            net.embed_dim % (4 * net.blocks[0].attn.num_heads) == 0,
            "For rotary positions, backbone.width must divide by 4 times backbone.heads.",
        )

    @classmethod
    def pool_of(cls, net: Any) -> Pool:
        """Prefer the class token, which DINOv3 trained, to timm's default of the mean patch."""
        pool = super().pool_of(net)
        by_default = pool == "mean" and not net.num_classes and net.cls_token is not None
        return "cls" if by_default else pool

    def shrink_residuals(self) -> None:
        """Do nothing, since timm's `Eva` shrinks them when it is built."""

    def _with_positions(self, x: Tensor) -> Tensor:
        return x.flatten(1, 2)

    def _positions(self, images: Tensor) -> Positions:
        net = self.net
        grid = self.grid_at(images.shape[2:])
        angles = _angles(grid, net.rope.periods, net.num_prefix_tokens)
        if not self.training:
            return [(angles,)] * len(net.blocks)
        # Each block scales the coordinates by its own log-uniform factor. It is drawn out here,
        # so a block that is compiled or recomputed sees the same one.
        powers = 2 * seeds.rand(len(net.blocks), device=images.device) - 1
        return [(angles * factor,) for factor in rescale_of(self.spec) ** powers]


def rescale_of(spec: BackboneSpec) -> float:
    """Return the largest factor by which training scales the rotary coordinates."""
    return spec.args.get("rope_rescale_coords") or RESCALE


def _angles(grid: Size, periods: Tensor, prefix: int) -> Tensor:  # [N, d/2]
    """Return angles by row, then by column, each axis from -1 to 1. The `prefix` tokens get 0."""
    axes = [2 * (torch.arange(n, device=periods.device) + 0.5) / n - 1 for n in grid]
    coordinates = torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=2).flatten(0, 1)  # [L, 2]
    return F.pad((2 * math.pi * coordinates[..., None] / periods).flatten(1), (0, 0, prefix, 0))


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Rotate each pair of channels j and j + d/2, in fp32."""
    (a, b), cos, sin = x.float().chunk(2, dim=-1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
