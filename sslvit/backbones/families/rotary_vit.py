"""DINOv3's ViT, which is timm's `Eva`: it turns queries and keys, and has no position table."""

from typing import Any, ClassVar

import torch
from timm.layers import RotaryEmbeddingDinoV3
from timm.models.eva import Eva, EvaAttention, EvaBlock
from torch import Tensor, nn

from sslvit.backbones.families.vit import ViT
from sslvit.backbones.layers.block import Positions
from sslvit.backbones.layers.rotary import RotaryBlock, angles_of
from sslvit.backbones.spec import BackboneSpec, Pool
from sslvit.errors import require

RESCALE = 2.0  # DINOv3's, which timm leaves off


class RotaryViT(ViT):
    family = "rotary ViT"
    timm_class, timm_modules = Eva, ("eva",)
    shape_args: ClassVar = ViT.shape_args | {"registers": "num_reg_tokens"}
    drops_patches = False
    block_class, fc_norm_arg = RotaryBlock, "use_fc_norm"

    @classmethod
    def takes(cls, net: Any) -> bool:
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
        """timm averages the patches by default, but DINOv3 learned its class token."""
        pool = super().pool_of(net)
        unused = pool == "mean" and not net.num_classes and net.cls_token is not None
        return "cls" if unused else pool

    def shrink_residuals(self) -> None:
        """timm has done so."""

    def _with_positions(self, x: Tensor) -> Tensor:
        return x.flatten(1, 2)

    def _positions(self, images: Tensor) -> Positions:
        net = self.net
        grid = self.grid_at(images.shape[2:])
        angles = angles_of(grid, net.rope.periods, net.num_prefix_tokens)
        if not self.training:
            return [(angles,)] * len(net.blocks)
        # Each block scales the coordinates by its own log-uniform factor. It is drawn out here,
        # so a block that is compiled or recomputed sees the same one.
        powers = 2 * torch.rand(len(net.blocks), device=images.device) - 1
        return [(angles * factor,) for factor in rescale_of(self.spec) ** powers]


def rescale_of(spec: BackboneSpec) -> float:
    return spec.args.get("rope_rescale_coords") or RESCALE
