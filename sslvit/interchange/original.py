"""Reads the `.pth` files of the MAE, DINO, DINOv2 and SimMIM code, by their tensors' shapes."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from sslvit.backbones.base import Backbone, Weights
from sslvit.backbones.build import create, family_of
from sslvit.backbones.families.swin import todays_names
from sslvit.backbones.spec import BackboneSpec, Size
from sslvit.errors import require
from sslvit.interchange import tensors
from sslvit.runtime.console import say

_WRAPPERS = re.compile(r"^(module\.)?(backbone\.|encoder\.)?")
_HEADS_AND_BUFFERS = re.compile(
    r"^(decoder[._]|head\.(mlp|last_layer)\.|(dino|ibot)_head\.|head_dense\.)"
    r"|(mask_token|relative_position_index|attn_mask)$"
)


def read(path: Path) -> tuple[Backbone, Size]:
    """The backbone at the size of its positions, and the size that its authors score it at."""
    file = (
        tensors.read_tensors(path) if path.suffix == ".safetensors" else tensors.read_pytorch(path)
    )
    # DINO's teacher is its result. Its released files hold that alone, under no key.
    keys = ("teacher", "model", "state_dict") if isinstance(file, dict) else ()
    key = next((key for key in keys if key in file), None)
    stored = tensors.as_float(file[key] if key else file)
    stored = {_WRAPPERS.sub("", name): tensor for name, tensor in stored.items()}
    weights = {
        name: tensor for name, tensor in stored.items() if not _HEADS_AND_BUFFERS.search(name)
    }
    require("patch_embed.proj.weight" in weights, "It has no patch_embed.proj.weight.")

    if "layers.0.blocks.0.attn.qkv.weight" in weights:
        spec, weights = _swin(weights, stored.get("layers.0.blocks.1.attn_mask"))
    else:
        spec, weights = _vit(weights, from_dino=key != "model")
    classes = len(weights.get(f"{family_of(spec.architecture).classifiers[0]}.weight", ()))
    backbone = create(replace(spec, classes=tuple(map(str, range(classes)))), weights)
    say(
        f"{path} holds only tensors. Taken as a {backbone.family} with ImageNet's preprocessing, "
        f"heads: {spec.args['num_heads']}, pooling: {spec.pool}, resizing: {spec.position_resize}."
    )
    return backbone, (224, 224) if backbone.image_size == (518, 518) else backbone.image_size


def _vit(weights: Weights, from_dino: bool) -> tuple[BackboneSpec, Weights]:
    require(
        "pos_embed" in weights,
        "It has no pos_embed. SimMIM's ViT, which has relative biases instead, is not supported.",
    )
    width, _, patch, _ = weights["patch_embed.proj.weight"].shape
    require(width % 64 == 0, f"The file does not say how many heads a width of {width} has.")
    side = patch * math.isqrt(weights["pos_embed"].shape[1] - 1)
    args: dict[str, Any] = {
        "patch_size": patch,
        "embed_dim": width,
        "depth": _count(weights, r"blocks\.(\d+)\."),
        "num_heads": 16 if width == 1280 else width // 64,  # only ViT-H has wider heads
    }
    if "blocks.0.ls1.gamma" in weights:
        args["init_values"] = 1.0
    rule: Any = "offset" if from_dino else "bicubic"
    if (registers := weights.pop("register_tokens", None)) is not None:
        args, rule = args | {"reg_tokens": registers.shape[1], "no_embed_class": True}, "antialias"
        table = weights["pos_embed"]
        weights |= {"cls_token": weights["cls_token"] + table[:, :1], "pos_embed": table[:, 1:]}
        weights["reg_token"] = registers
    pool: Any = "mean_norm" if "fc_norm.weight" in weights else "cls"
    spec = BackboneSpec("vit_base_patch16_224", args, (side, side), pool, position_resize=rule)
    return spec, weights


def _swin(weights: Weights, shift_mask: Any) -> tuple[BackboneSpec, Weights]:
    width, _, patch, _ = weights["patch_embed.proj.weight"].shape
    stages = range(_count(weights, r"layers\.(\d+)\.blocks"))
    tables = [weights[f"layers.{i}.blocks.0.attn.relative_position_bias_table"] for i in stages]
    window = (math.isqrt(len(tables[0])) + 1) // 2
    # The shift mask has an entry for each window of the first stage.
    windows = 2 ** (len(stages) - 1) if shift_mask is None else math.isqrt(len(shift_mask))
    args = {
        "patch_size": patch,
        "embed_dim": width,
        "depths": [_count(weights, rf"layers\.{i}\.blocks\.(\d+)\.") for i in stages],
        "num_heads": [table.shape[1] for table in tables],
        "window_size": window,
    }
    size = (patch * window * windows,) * 2
    spec = BackboneSpec("swin_tiny_patch4_window7_224", args, size, "mean")
    return replace(spec, position_resize="geometric"), todays_names(weights)


def _count(weights: Weights, pattern: str) -> int:
    return len({found[1] for name in weights if (found := re.match(pattern, name))})
