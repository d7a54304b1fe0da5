"""Reads transformers' ViT, ViTMAE, DINOv2 and Swin folders, without transformers."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sslvit.backbones.base import Backbone, Weights
from sslvit.backbones.build import create, family_of
from sslvit.backbones.spec import BackboneSpec, Size, height_and_width
from sslvit.errors import require
from sslvit.interchange import tensors, timm_folder, transformers_names
from sslvit.runtime import storage
from sslvit.runtime.console import warn

PREPROCESSOR = "preprocessor_config.json"
MODEL_TYPES = ("vit", "vit_mae", "dinov2", "dinov2_with_registers", "swin")
RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
_TASK_PREFIX = re.compile(rf"^({'|'.join(MODEL_TYPES)})\.")
_HEADS_AND_BUFFERS = re.compile(r"^(decoder|pooler|classifier)\.|mask_token$|_position_index$")


def read(folder: Path, config: dict[str, Any]) -> tuple[Backbone, Size]:
    """The backbone at the size of its positions, and the size that its preprocessing gives."""
    kind = config["model_type"]
    require(kind in MODEL_TYPES, f"It is a {kind}, and sslvit takes {', '.join(MODEL_TYPES)}.")
    channels = config.get("num_channels", 3)
    spec = _swin(config) if kind == "swin" else _vit(config)
    mean, std = (timm_folder.per_channel(values, channels) for values in (spec.mean, spec.std))
    spec = replace(spec, mean=mean, std=std)
    spec, size = _with_preprocessing(spec, folder / PREPROCESSOR)
    spec = timm_folder.with_stamp(spec, config, folder)

    stored = {_TASK_PREFIX.sub("", key): t for key, t in tensors.read_weights(folder).items()}
    if kind == "vit" and "classifier.weight" in stored:  # a head added after our export, perhaps
        spec = replace(spec, pool="cls")
    depths = config.get("depths") or [config["num_hidden_layers"]]
    modules = transformers_names.pairs(kind, depths, config.get("use_swiglu_ffn", False))
    body = {key: tensor for key, tensor in stored.items() if not _HEADS_AND_BUFFERS.search(key)}
    weights = transformers_names.to_timm(body, modules)
    if spec.args.get("no_embed_class") and {"cls_token", "pos_embed"} <= weights.keys():
        table = weights["pos_embed"]  # beside registers, timm has no row for the class token
        weights |= {"cls_token": weights["cls_token"] + table[:, :1], "pos_embed": table[:, 1:]}
    if head := _head(stored, spec, two_halves=kind.startswith("dinov2")):
        names, count = config.get("id2label") or {}, len(stored["classifier.weight"])
        spec = replace(spec, classes=tuple(str(names.get(str(i), i)) for i in range(count)))
    return create(spec, weights | head), size


def _vit(config: dict[str, Any]) -> BackboneSpec:
    width, gated = config["hidden_size"], config.get("use_swiglu_ffn", False)
    require(gated or config.get("hidden_act", "gelu") == "gelu", "Its activation is not GELU.")
    hidden = config.get("intermediate_size") or int(width * config.get("mlp_ratio", 4))
    if gated:  # timm counts both halves of the gated layer
        hidden = 2 * 8 * math.ceil(int(hidden * 2 / 3) / 8)
    args = {
        "patch_size": config["patch_size"],
        "embed_dim": width,
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "mlp_ratio": hidden / width if hidden % width == 0 else (hidden + 0.5) / width,
        "qkv_bias": config.get("qkv_bias", True),
    }
    dinov2 = config["model_type"].startswith("dinov2")
    if dinov2:
        args["init_values"] = 1.0
    if registers := config.get("num_register_tokens"):
        args |= {"reg_tokens": registers, "no_embed_class": True}
    eps = config.get("layer_norm_eps", 1e-6 if dinov2 else 1e-12)
    return BackboneSpec(
        architecture="vit_giant_patch14_dinov2" if gated else "vit_base_patch16_224",
        args=args,
        image_size=height_and_width(config["image_size"]),
        pool="cls",
        position_resize="antialias" if registers else "bicubic",
        eps=None if eps == 1e-6 else eps,
    )


def _swin(config: dict[str, Any]) -> BackboneSpec:
    require(config.get("hidden_act", "gelu") == "gelu", "Its activation is not GELU.")
    same = (
        "patch_size",
        "embed_dim",
        "depths",
        "num_heads",
        "window_size",
        "mlp_ratio",
        "qkv_bias",
    )
    eps = config.get("layer_norm_eps", 1e-5)
    return BackboneSpec(
        architecture="swin_tiny_patch4_window7_224",
        args={key: config[key] for key in same if key in config},
        image_size=height_and_width(config["image_size"]),
        pool="mean",
        eps=None if eps == 1e-5 else eps,
    )


def _with_preprocessing(spec: BackboneSpec, path: Path) -> tuple[BackboneSpec, Size]:
    if not path.is_file():
        warn(f"{path} is missing, so ImageNet's usual preprocessing is assumed.")
        return spec, spec.image_size
    view = storage.read_json(path)
    bit = view.get("image_processor_type", "").startswith("Bit")  # DINOv2's; else ViT's defaults
    resized: Any = view.get("size") or 224
    if isinstance(resized, int) and bit:
        resized = {"shortest_edge": resized}
    by_short_side = isinstance(resized, dict) and "shortest_edge" in resized
    full = _sides(resized["shortest_edge"] if by_short_side else resized)
    size = _sides(view.get("crop_size") or 224) if view.get("do_center_crop", bit) else full
    share = size[0] / full[0]
    normalize, channels = view.get("do_normalize", True), spec.channels
    changes = {
        "mean": tuple(view.get("image_mean", [0.5] * channels) if normalize else [0.0] * channels),
        "std": tuple(view.get("image_std", [0.5] * channels) if normalize else [1.0] * channels),
        # timm rounds size / crop_pct down.
        "crop_pct": share if int(size[0] / share) == full[0] else math.nextafter(share, 0),
        "view_by": "transformers",
        "crop_mode": "center" if by_short_side else "squash",
        "interpolation": RESAMPLING[view.get("resample", 3 if bit else 2)],
    }
    return replace(spec, **changes), size  # type: ignore[arg-type]


def _sides(size: Any) -> Size:
    return (size["height"], size["width"]) if isinstance(size, dict) else height_and_width(size)


def _head(stored: Weights, spec: BackboneSpec, two_halves: bool) -> Weights:
    if "classifier.weight" not in stored:
        return {}
    weight = stored["classifier.weight"]
    if two_halves:  # DINOv2's head sees the class token and the mean patch; ours, one of them
        halves = weight.chunk(2, dim=1)
        weight, unused = halves if spec.pool == "cls" else halves[::-1]
        if unused.any():
            warn("Its classifier reads two poolings at once, so only the backbone is loaded.")
            return {}
    bias = stored.get("classifier.bias", torch.zeros(len(weight)))
    head = family_of(spec.architecture).classifier
    return {f"{head}.weight": weight, f"{head}.bias": bias}
