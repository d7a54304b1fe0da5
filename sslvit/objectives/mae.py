"""Masked autoencoder (He et al., 2022): encode a few patches, predict the pixels of the rest."""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslvit.backbones.base import Backbone, Features
from sslvit.backbones.layers.block import LeanBlock, through
from sslvit.backbones.layers.patches import put_patches, take_patches
from sslvit.backbones.layers.positions import resize_table, sincos_table
from sslvit.backbones.spec import Size
from sslvit.data.images.decoder import Pixels
from sslvit.data.images.formats.base import Resolution
from sslvit.data.loading.batches import Batch, Transform
from sslvit.data.transforms.crops import RandomCrop
from sslvit.errors import require
from sslvit.objectives.base import Objective, ObjectiveConfig
from sslvit.runtime.ranges import Count, FractionInterval, ProperFraction
from sslvit.runtime.schedules import Step


@dataclass
class MAEConfig(ObjectiveConfig):
    """The settings of MAE.

    Attributes:
        mask_ratio: The share of the patches that the encoder does not see.
        normalize_pixels: Standardise each target patch: MAE's `norm_pix_loss`.
        decoder_width: The decoder's width.
        decoder_depth: Its blocks.
        decoder_heads: Its attention heads.
        crop_area: The least and greatest share of the image in a random resized crop.
        flip: Mirror half of the crops.
        turns: Add random quarter turns.
    """

    mask_ratio: ProperFraction[float] = 0.75
    normalize_pixels: bool = True
    decoder_width: Count[int] = 512
    decoder_depth: Count[int] = 8
    decoder_heads: Count[int] = 16
    crop_area: FractionInterval = field(default_factory=lambda: [0.2, 1.0])
    flip: bool = True
    turns: bool = False

    def __post_init__(self) -> None:
        require(
            self.decoder_width % self.decoder_heads == 0 and self.decoder_width % 4 == 0,
            "objective.decoder_width must divide by objective.decoder_heads and by 4.",
        )


class MAE(Objective):
    Config = MAEConfig
    config: MAEConfig
    decoder_positions: Tensor
    decoder_settings = ("decoder_heads", "normalize_pixels")
    pretrains = thread_safe = True
    reads_labels = False
    takes_tensors = takes_uint8 = True

    def __init__(self, config: MAEConfig, backbone: Backbone) -> None:
        super().__init__(config, backbone)
        kind = "swin" if backbone.hierarchical else "vit"
        require(
            backbone.drops_patches,
            f"MAE leaves patches out, and a {backbone.family} needs them all. Use SimMIM, which "
            f"masks them instead: --config simmim_{kind}_b or cifar/simmim_{kind}.",
        )
        self.counts(backbone.num_patches)
        self.decoder = self.make_decoder()
        table = sincos_table(backbone.grid, config.decoder_width)
        self.register_buffer("decoder_positions", table, persistent=False)
        backbone.freeze_position_embeddings()
        if not backbone.pretrained:
            _init_encoder(backbone)

    def make_decoder(self) -> nn.Module:
        return MAEDecoder(self.config, self.backbone)

    def counts(self, patches: int) -> tuple[int, int]:
        """Return how many of an image's `patches` are kept, and how many are predicted."""
        kept = int(patches * (1 - self.config.mask_ratio))
        require(
            0 < kept < patches,
            f"objective.mask_ratio {self.config.mask_ratio} keeps {kept} of {patches} patches. "
            "Change it, or use larger views or a smaller backbone.patch_size.",
        )
        return kept, patches - kept

    def transform(self) -> Transform:
        return self.transform_at(self.backbone.image_size)

    def transform_at(self, size: Size) -> Transform:
        config, patches = self.config, math.prod(self.backbone.grid_at(size))
        self.counts(patches)
        crop = RandomCrop(size, config.crop_area, config.flip, turns=config.turns)
        return MaskedView(crop, patches)

    def needed_resolution(self) -> Resolution:
        return RandomCrop(self.backbone.image_size, self.config.crop_area).resolution

    def forward(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        images, shuffle = self.backbone.normalize(batch["images"]), batch["shuffle"]
        kept, to_predict = self.counts(shuffle.shape[1])
        keep, masked = shuffle[:, :kept], shuffle[:, -to_predict:]
        predicted = self.predict(images, keep, masked)
        return {"loss": F.mse_loss(predicted.float(), self.target(images, masked))}

    def predict(self, images: Tensor, keep: Tensor, masked: Tensor) -> Tensor:  # [B, M, p·p·C]
        positions = self.positions(images)
        latent = self.backbone.forward_kept(images, keep)
        return self.decoder(latent, positions[keep], positions[masked])

    def positions(self, images: Tensor) -> Tensor:  # [L, the decoder's width]
        """Return the decoder's position table, resized: smaller views show as much of an image."""
        grids = self.backbone.grid, self.backbone.grid_at(images.shape[2:])
        return resize_table(self.decoder_positions[None], *grids)[0]

    def target(self, images: Tensor, masked: Tensor) -> Tensor:  # [B, M, p·p·C]
        pixels = take_patches(images, self.backbone.patch_size, masked).movedim(2, -1).flatten(2)
        if not self.config.normalize_pixels:
            return pixels
        mean, std = _moments(pixels)
        return (pixels - mean) / std

    def pictures(self, batch: Batch) -> dict[str, Tensor]:
        images = self.backbone.normalize(batch["images"])
        kept, _ = self.counts(self.backbone.num_patches)
        keep, masked = batch["shuffle"][:, :kept], batch["shuffle"][:, kept:]
        true = take_patches(images, self.backbone.patch_size, masked)
        predicted, title = self.predict(images, keep, masked).float(), "Reconstruction"
        if self.config.normalize_pixels:  # which leaves only the pattern to predict
            mean, std = _moments(true.flatten(2))
            predicted = predicted * std + mean
            title += ", given each patch's true mean and contrast"
        patches = predicted.unflatten(2, (*true.shape[3:], -1)).movedim(-1, 2)
        return {
            "View": images,
            "What the encoder sees": put_patches(images, masked, torch.zeros_like(true)),
            title: put_patches(images, masked, patches),
        }


def _moments(pixels: Tensor) -> tuple[Tensor, Tensor]:
    mean = pixels.mean(dim=-1, keepdim=True)
    squares = (pixels - mean).square().sum(dim=-1, keepdim=True)
    return mean, (squares / max(pixels.shape[-1] - 1, 1) + 1e-6).sqrt()  # unbiased, as published


@dataclass(frozen=True)
class MaskedView:
    """A crop, and its patches in a random order: the first are kept, the rest masked."""

    crop: RandomCrop
    patches: int

    def __call__(self, image: Pixels) -> Batch:
        return {"images": self.crop(image), "shuffle": torch.randperm(self.patches)}


class MAEDecoder(nn.Module):
    def __init__(self, config: MAEConfig, backbone: Backbone) -> None:
        super().__init__()
        dim, heads = config.decoder_width, config.decoder_heads
        self.grad_checkpointing = False
        self.embed = nn.Linear(backbone.dim, dim)
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, dim))
        self.blocks = nn.Sequential(
            *(LeanBlock(dim, heads, qkv_bias=True) for _ in range(config.decoder_depth))
        )
        self.norm = nn.LayerNorm(dim, eps=1e-6)
        self.predict = nn.Linear(dim, backbone.patch_size**2 * backbone.spec.channels)
        init_linears(self)

    def forward(self, latent: Features, kept: Tensor, masked: Tensor) -> Tensor:
        """Predict the masked pixels. `kept` and `masked` are those patches' position embeddings."""
        # Attention sees positions, not order, so the tokens need not be put back in place.
        visible, hidden = self.embed(latent.patches) + kept, self.mask_token + masked
        x = torch.cat([self.embed(latent.prefix), visible, hidden], dim=1)
        x = through(self.blocks, x, slice(-masked.shape[1], None), self.grad_checkpointing)
        return self.predict(self.norm(x))


@torch.no_grad()
def _init_encoder(backbone: Backbone) -> None:
    net = backbone.net
    backbone.init_sincos_positions()
    nn.init.xavier_uniform_(net.patch_embed.proj.weight.view(backbone.dim, -1))
    backbone.init_class_token(std=0.02)
    init_linears(net)


def init_linears(root: nn.Module) -> None:
    for module in root.modules():
        if isinstance(module, nn.Linear):
            nn.init.xavier_uniform_(module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
