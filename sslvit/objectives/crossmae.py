"""CrossMAE (Fu et al., 2024): masked patches attend to the encoder, and never to each other.

So the decoder need only predict Q of them. The encoder gives I maps to the J decoder blocks.
"""

from dataclasses import dataclass

import torch
from timm.layers import Mlp
from torch import Tensor, nn

from sslvit.backbones.base import Backbone
from sslvit.backbones.layers.block import attend, call
from sslvit.errors import require
from sslvit.objectives.mae import MAE, MAEConfig, init_linears
from sslvit.runtime.ranges import Count


@dataclass
class CrossMAEConfig(MAEConfig):
    """The settings of CrossMAE.

    Attributes:
        predict_ratio: The share of all patches that is predicted.
        mix_layers: Each decoder block reads its own mix of the encoder's blocks, not only the last.
    """

    decoder_depth: Count[int] = 12
    predict_ratio: float = 0.25
    mix_layers: bool = True


class CrossMAE(MAE):
    Config = CrossMAEConfig
    config: CrossMAEConfig

    def __init__(self, config: CrossMAEConfig, backbone: Backbone) -> None:
        super().__init__(config, backbone)
        if config.mix_layers:  # the decoder reads the blocks themselves
            backbone.net.norm.requires_grad_(False)

    def counts(self, patches: int) -> tuple[int, int]:
        kept, _ = super().counts(patches)
        require(
            1 / patches <= self.config.predict_ratio <= self.config.mask_ratio,
            "objective.predict_ratio is a share of all patches: at least one patch, and at most "
            "objective.mask_ratio.",
        )
        return kept, int(patches * self.config.predict_ratio)

    def make_decoder(self) -> nn.Module:
        return CrossDecoder(self.config, self.backbone)

    def predict(self, images: Tensor, keep: Tensor, masked: Tensor) -> Tensor:
        maps = self.backbone.maps_of_kept(images, keep)
        maps = maps if self.config.mix_layers else [self.backbone.net.norm(maps[-1])]
        return self.decoder(maps, self.positions(images)[masked])


class CrossDecoder(nn.Module):
    def __init__(self, config: CrossMAEConfig, backbone: Backbone) -> None:
        super().__init__()
        dim, depth, maps = config.decoder_width, config.decoder_depth, len(backbone.blocks()) + 1
        self.grad_checkpointing = False
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, dim))
        self.mix = nn.Parameter(torch.randn(depth, maps) / maps**0.5) if config.mix_layers else None
        shape = dim, config.decoder_heads, backbone.dim, config.mix_layers
        self.blocks = nn.Sequential(*(CrossBlock(*shape) for _ in range(depth)))
        self.norm = nn.LayerNorm(dim, eps=1e-6)
        self.predict = nn.Linear(dim, backbone.patch_size**2 * backbone.spec.channels)
        init_linears(self)

    def forward(self, maps: list[Tensor], masked: Tensor) -> Tensor:
        """Predict Q patches from I `maps` [B, P + K, D] and the `masked` position embeddings."""
        if self.mix is None:
            contexts = maps * len(self.blocks)
        else:
            contexts = list(torch.tensordot(self.mix, torch.stack(maps), dims=1))  # J of them
        x = self.mask_token + masked
        for block, context in zip(self.blocks, contexts, strict=True):
            x = call(block, self.grad_checkpointing, x, context)
        return self.predict(self.norm(x))


class CrossBlock(nn.Module):
    def __init__(self, dim: int, heads: int, context_dim: int, norm_context: bool) -> None:
        super().__init__()
        self.heads, self.fused_attn = heads, True
        self.norm1, self.norm2 = nn.LayerNorm(dim, eps=1e-6), nn.LayerNorm(dim, eps=1e-6)
        self.context_norm = nn.LayerNorm(context_dim, eps=1e-6) if norm_context else nn.Identity()
        self.q, self.kv = nn.Linear(dim, dim), nn.Linear(context_dim, 2 * dim)
        self.proj, self.mlp = nn.Linear(dim, dim), Mlp(dim, 4 * dim)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        parts = self.q(self.norm1(x)), *self.kv(self.context_norm(context)).chunk(2, dim=-1)
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        x = x + self.proj(attend(q, k, v, self.fused_attn))
        return x + self.mlp(self.norm2(x))
