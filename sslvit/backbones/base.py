"""The interface that objectives, scoring and exports use for every backbone."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslvit.backbones.layers.attentive import AttentivePool
from sslvit.backbones.layers.block import DropPath
from sslvit.backbones.layers.mask_decoder import MaskDecoder, for_decoder
from sslvit.backbones.layers.patches import all_patches
from sslvit.backbones.spec import BackboneSpec, Pool, PositionResize, Size, load_strictly
from sslvit.errors import InputError, require

Weights = dict[str, Tensor]  # by timm's names
# What timm raises for a shape that it cannot build or run.
BUILD_ERRORS = (AssertionError, LookupError, RuntimeError, TypeError, ValueError)
_ATTENTIVE = "attentive."
_STEM_OR_MERGING = re.compile("patch_embed|downsample")


class Features(NamedTuple):
    pooled: Tensor  # [B, D]
    patches: Tensor  # [B, L, D] after the final norm, row-major, one for each `stride` pixels
    prefix: Tensor  # [B, P, D] class and register tokens; Swin has none


class Backbone(nn.Module, ABC):
    """A timm model, as `net`, with the forward passes that pretraining needs.

    A family is a subclass in `families/`. Its class attributes say what it can do.
    """

    family: ClassVar[str]  # its name in messages
    timm_class: ClassVar[type[nn.Module]]
    timm_modules: ClassVar[tuple[str, ...]]  # the files of timm's that define its architectures
    pools: ClassVar[tuple[Pool, ...]] = ("mean",)  # the first is the default
    position_resizes: ClassVar[tuple[PositionResize, ...]] = ("bicubic",)  # the first is timm's
    shape_args: ClassVar[dict[str, str]] = {}  # timm's argument for each key of `backbone`
    hierarchical: ClassVar[bool] = False  # whether it merges patches from stage to stage
    pretrains: ClassVar[bool] = True  # whether `forward` takes a mask, and crops of other sizes
    drops_patches: ClassVar[bool] = False  # whether it has `forward_kept` and what goes with it

    net: Any
    classifiers: tuple[str, ...] = ("head",)  # timm's names for the last linear layer, and any twin
    first_convs: tuple[str, ...] = ("patch_embed.proj",)  # and for those that see the pixels
    decoder: MaskDecoder | None  # which `build.create` adds, if the spec asks for one
    stride: int  # pixels along the side of an output patch
    scale: Tensor
    shift: Tensor

    def __init__(self, spec: BackboneSpec, weights: Weights | None = None) -> None:
        super().__init__()
        self.spec = spec = self.check(spec)
        self.pretrained = weights is not None  # an objective initialises only one that is not
        pooling = {name: t for name, t in (weights or {}).items() if name.startswith(_ATTENTIVE)}
        net_weights = weights and {name: weights[name] for name in weights.keys() - pooling}
        self.net = self.create_net(spec, net_weights)
        self.read_shape()
        self.attentive = AttentivePool(self.dim) if spec.attentive else None
        self.decoder = None
        if self.attentive and pooling:
            self.load_state_dict(pooling, strict=False)
        self.temperature = 1.0  # calibrates a head in training; loading divides the head by it
        self.register_normalization()

    def register_normalization(self) -> None:
        mean, std = (torch.tensor(each)[:, None, None] for each in (self.spec.mean, self.spec.std))
        self.register_buffer("scale", 1 / (255 * std), persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)

    def read_shape(self) -> None:
        """Set the widths and the patch size from `net`."""
        self.dim: int = self.net.num_features  # of the pooled features
        self.patch_dim: int = self.dim
        self.stem_dim: int = self.net.embed_dim  # the width of a mask token
        self.patch_size: int = self.net.patch_embed.patch_size[0]

    @classmethod
    def supports(cls, net: Any) -> bool:
        """Return whether `forward` computes the same as this model from `timm_modules`."""
        return type(net) is cls.timm_class and net.global_pool in ("token", "avg")

    @classmethod
    def pool_of(cls, net: Any) -> Pool:
        """Return the pooling of a model that timm built."""
        if net.global_pool == "token":
            return "cls"
        plain = isinstance(getattr(net, "fc_norm", nn.Identity()), nn.Identity)
        return "mean" if plain else "mean_norm"

    @classmethod
    def check(cls, spec: BackboneSpec) -> BackboneSpec:
        """Refuse a spec that the family cannot build, or return it with its gaps filled in."""
        require(
            spec.pool in cls.pools,
            f"A {cls.family} cannot pool by {spec.pool}. Use {' or '.join(cls.pools)}.",
        )
        require(
            spec.position_resize in cls.position_resizes,
            f"A {cls.family} cannot resize its position embeddings by {spec.position_resize}. Use "
            f"a recipe for a {cls.family}, or set backbone.position_resize to null or one of "
            f"{', '.join(cls.position_resizes)}.",
        )
        return spec

    @classmethod
    def args_for(cls, shape: dict[str, Any]) -> dict[str, Any]:
        """Translate the `backbone` section's shape keys into timm's arguments."""
        for key in shape.keys() - cls.shape_args.keys():
            require(not shape[key], f"A {cls.family} has no {key}. Set backbone.{key}=null.")
        return {cls.shape_args[key]: value for key, value in shape.items() if key in cls.shape_args}

    @classmethod
    def model_args(cls, spec: BackboneSpec) -> dict[str, Any]:
        """Return what `timm.create_model` needs beside the architecture's name."""
        pool = "token" if spec.pool == "cls" else "avg"
        view = {"img_size": spec.image_size, "global_pool": pool, "in_chans": spec.channels}
        return spec.args | view

    @classmethod
    def from_timm(cls, net: Any, weights: Weights) -> tuple[dict[str, Any], Weights]:
        """Return the arguments that only timm's built `net` shows, and `weights` renamed to fit."""
        return {}, weights

    @classmethod
    def create_net(cls, spec: BackboneSpec, weights: Weights | None = None) -> Any:
        args: Any = cls.model_args(spec) | {
            "num_classes": spec.linear_outputs,
            "drop_path_rate": 0.0,
        }
        skip_init = weights or torch.get_default_device().type == "meta"  # where it is slow too
        if skip_init and "weight_init" in inspect.signature(cls.timm_class).parameters:
            args["weight_init"] = "skip"
        net = timm.create_model(spec.architecture, **args)
        for name, module in net.named_modules():
            # As in transformers, whose Swin keeps the default in its stem and merging layers.
            if spec.eps and isinstance(module, nn.LayerNorm) and not _STEM_OR_MERGING.search(name):
                module.eps = spec.eps
        if weights is not None:
            load_strictly(net, weights)
        return net

    @classmethod
    def meta_net(cls, spec: BackboneSpec) -> Any:
        """Build the timm model on the meta device, to refuse a bad shape before memory is spent."""
        try:
            with torch.device("meta"):
                return cls.create_net(spec)
        except BUILD_ERRORS as error:
            raise InputError(
                f"timm cannot build {spec.architecture} with {cls.model_args(spec)}: {error}. The "
                "width must divide by the heads, and a model without a class token needs "
                "mean pooling."
            ) from None

    @property
    def classifier(self) -> str:
        return self.classifiers[0]

    @property
    def image_size(self) -> Size:
        return self.spec.image_size

    @property
    def grid(self) -> Size:
        """The rows and columns of output patches at the backbone's own image size."""
        return self.grid_at(self.image_size)

    def grid_at(self, size: Sequence[int]) -> Size:
        return size[0] // self.stride, size[1] // self.stride

    @property
    def num_patches(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def has_patches(self) -> bool:
        return self.patch_dim > 0

    def normalize(self, images: Tensor) -> Tensor:
        """Turn images [B, C, H, W] from 0 to 255 into what `forward` takes."""
        x = images.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        return x.mul_(self.scale).add_(self.shift)

    def denormalize(self, images: Tensor) -> Tensor:
        return ((images - self.shift) / self.scale).round().clamp(0, 255).byte()

    @abstractmethod
    def forward(
        self, images: Tensor, mask: Tensor | None = None, mask_token: Tensor | None = None
    ) -> Features:
        """Encode normalised images of any size that `stride` divides.

        `mask` [B, h, w] cuts an image into equal cells. Where it is true, `mask_token` stands
        in for the embedded pixels.
        """

    @abstractmethod
    def blocks(self) -> list[Any]:
        """Return the transformer blocks, first to last."""

    @abstractmethod
    def layer_of(self, name: str) -> int:
        """Number a parameter for layer-wise decay: 0 before the blocks, i + 1 in block i."""

    def in_stem(self, name: str) -> bool:
        return name.startswith("patch_embed.")

    def in_head(self, name: str) -> bool:
        return name.rpartition(".")[0] in self.classifiers

    def never_decays(self, name: str) -> bool:
        """Return whether `net`'s parameter is exempt from weight decay under any objective."""
        return False

    def spec_at(self, size: Size, window: int | None = None) -> BackboneSpec:
        """Return the spec for another image size, and another window if the family has windows."""
        return replace(self.spec, image_size=size)

    @abstractmethod
    def weights_for(self, spec: BackboneSpec) -> Weights:
        """Return the weights, with their position embeddings resized for `spec`."""

    def reused_as(self, spec: BackboneSpec) -> "Backbone | None":
        """Return None to be rebuilt for `spec`. One without weights returns a copy, or refuses."""
        return None

    def with_blank_head(self, weights: Weights, spec: BackboneSpec) -> Weights:
        """Return `weights` with a head of zeros for `spec`'s classes, if it has any."""
        weights = {name: tensor for name, tensor in weights.items() if not self.in_head(name)}
        if spec.linear_outputs:
            weights[f"{self.classifier}.weight"] = torch.zeros(len(spec.classes), self.dim)
            weights[f"{self.classifier}.bias"] = torch.zeros(len(spec.classes))
        return weights

    def head_layers(self) -> list[Any]:
        """Return the head's linear layer or 1x1 convolution. A distilled model averages two."""
        modules = dict(self.net.named_modules())
        return [modules[name] for name in self.classifiers if hasattr(modules.get(name), "weight")]

    @torch.no_grad()
    def set_head(self, weight: Tensor, bias: Tensor) -> None:
        """Overwrite the head, so that the logits are this linear map [classes, D] of features."""
        for layer in self.head_layers():
            layer.weight.copy_(weight.reshape_as(layer.weight))
            if layer.bias is not None:
                layer.bias.copy_(bias)

    def pooled_by_block(self, images: Tensor, count: int) -> tuple[list[Tensor], Tensor]:
        """Return each of the last `count` blocks' pooled output, and the last one's mean patch."""
        require(count == 1, f"A {self.family} shows only its last block. Set last_blocks to 1.")
        features = self(images)
        return [features.pooled], features.patches.mean(dim=1)

    @property
    def middle_dim(self) -> int:
        """The width of what `with_middle` shows of the middle blocks. Only a ViT shows any."""
        return 0

    def with_middle(self, images: Tensor) -> tuple[Tensor, Features]:
        """Return the middle blocks' mean patches joined to the pooled features, and `forward`."""
        features = self(images)
        return features.pooled.float(), features

    def forward_kept(self, images: Tensor, keep: Tensor) -> Features:
        """Embed and encode only the patches numbered in `keep` [B, K]."""
        raise InputError(f"A {self.family} needs all of its patches. Mask them instead.")

    def pooled_kept(self, images: Tensor, keep: Tensor) -> Tensor:  # [B, D]
        return self.forward_kept(images, keep).pooled

    def maps_of_kept(self, images: Tensor, keep: Tensor) -> list[Tensor]:
        """Return the first block's input and each block's output, [B, P + K, D], for `keep`."""
        raise NotImplementedError

    def init_sincos_positions(self) -> None:
        """Set the position embeddings, if there are any, to MAE's sine-cosine table."""

    def freeze_position_embeddings(self) -> None:
        """Freeze the position embeddings."""
        raise NotImplementedError

    def attention(self, images: Tensor) -> Tensor | None:  # [B, heads, h, w]
        """Return the last block's attention from the pooled tokens, or None if it is not global."""
        return None

    def init_class_token(self, std: float) -> None:
        if getattr(self.net, "cls_token", None) is not None:
            nn.init.normal_(self.net.cls_token, std=std)

    def shrink_residuals(self) -> None:
        """Divide block l's output weights by √(2l), as BEiT does at initialisation."""
        self.net.fix_init_weight()

    def pooled(self, images: Tensor) -> Tensor:  # [B, D]
        """Return only the pooled features, which may take less work than `forward`."""
        return self(images).pooled

    def fine_patches(self, images: Tensor) -> Tensor:  # [B, h, w, width]
        """Return late features on a grid that is fine enough to draw."""
        return self(images).patches.unflatten(1, self.grid)

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        """Return up to four maps [B, h, w, D] for a decoder, from early to late."""
        if not hasattr(self.net, "forward_intermediates"):
            return [self(images).patches.unflatten(1, self.grid)]
        return for_decoder(self.net.forward_intermediates(images, intermediates_only=True))

    def logits(self, images: Tensor) -> Tensor:
        """Return the head's outputs: [B, classes], or for masks [B, h, w, classes].

        A probe gives those for each patch, and a decoder for each pixel.
        """
        if self.decoder:
            return self.decoder(images, self.feature_maps(images)).permute(0, 2, 3, 1)
        if self.spec.predicts_masks:
            x = self(images).patches.unflatten(1, self.grid)
        else:
            x = self(images).patches if self.attentive else self.pooled(images)
        return self.apply_head(x)

    def apply_head(self, x: Tensor) -> Tensor:
        """Return the logits of pooled features [B, D], or of patches if the head reads those."""
        with torch.autocast(x.device.type, enabled=False):  # half precision makes ties
            x = self.attentive(x.float()) if self.attentive else x.float()
            head = self.head_layers()[0]
            return F.linear(x, head.weight.flatten(1), head.bias)

    def pooling_weights(self) -> Weights:
        """Return the weights of any attentive pooling, which are stored beside `net`'s."""
        return self.attentive.state_dict(prefix=_ATTENTIVE) if self.attentive else {}

    def to_timm(self) -> Any:
        """Return a copy that is timm's model and nothing else, in eval mode."""
        return self.create_net(self.spec, self.net.state_dict()).eval()

    def train_only(self, last_blocks: int) -> None:
        """Freeze everything before the last `last_blocks` blocks."""
        depth = len(self.blocks())
        require(last_blocks <= depth, f"backbone.trained_blocks must be at most {depth}.")
        for name, parameter in self.net.named_parameters():
            parameter.requires_grad_(self.layer_of(name) > depth - last_blocks)

    def set_drop_path(self, rate: float, rule: str = "linear") -> None:
        """Set stochastic depth. Under the `linear` rule it rises from 0 in the first block."""
        require(
            not rate or rule != "fixed_count",
            f"A {self.family} has no backbone.drop_path_rule fixed_count. Use linear or uniform.",
        )
        blocks = self.blocks()
        rates = torch.linspace(0 if rule == "linear" else rate, rate, len(blocks))
        for block, block_rate in zip(blocks, rates, strict=True):
            block.drop_path1 = block.drop_path2 = DropPath(block_rate) if rate else nn.Identity()

    def _embed_patches(self, patches: Tensor) -> Tensor:  # [..., C, p, p] to [..., stem_dim]
        """Apply timm's convolution as a matrix product, which is faster and takes any patches."""
        stem = self.net.patch_embed
        return stem.norm(F.linear(patches.flatten(-3), stem.proj.weight.flatten(1), stem.proj.bias))

    def _stem(self, images: Tensor, mask: Tensor | None, mask_token: Tensor | None) -> Tensor:
        x = self._embed_patches(all_patches(images, self.patch_size))  # [B, H/p, W/p, stem_dim]
        if mask is None or mask_token is None:
            return x
        return torch.where(enlarge(mask, x.shape[1:3])[..., None], mask_token.flatten(), x)


def enlarge(mask: Tensor, size: tuple[int, ...]) -> Tensor:
    """Repeat each cell of `mask` [B, h, w] to fill [B, *size]."""
    rows = mask.repeat_interleave(size[0] // mask.shape[1], dim=1)
    return rows.repeat_interleave(size[1] // mask.shape[2], dim=2)
