"""Reads transformers' folders of the `MODEL_TYPES`, without transformers."""

import math
import re
from dataclasses import replace
from pathlib import Path

import torch

from sslvit.backbones import families
from sslvit.backbones.base import Backbone, Weights
from sslvit.backbones.build import create
from sslvit.backbones.families.rotary_vit import RESCALE
from sslvit.backbones.spec import BackboneSpec, Size, height_and_width
from sslvit.errors import require
from sslvit.interchange import tensors, timm_folder, transformers_names, transformers_processor
from sslvit.runtime.console import warn
from sslvit.runtime.storage import Json

PREPROCESSOR = "preprocessor_config.json"
MODEL_TYPES = ("vit", "vit_mae", "dinov2", "dinov2_with_registers", "dinov3_vit", "swin", "swinv2")
_TASK_PREFIX = re.compile(rf"^(({'|'.join(MODEL_TYPES)}|model)\.)+")
_HEADS_AND_BUFFERS = re.compile(
    r"^(decoder|pooler|classifier)\.|mask_token$|_(position_index|coords_table)$"
)
# timm has the same names for these.
_SWIN_ARGS = ["patch_size", "embed_dim", "depths", "num_heads", "window_size", "mlp_ratio"]
_SWIN_ARGS += ["qkv_bias", "pretrained_window_sizes"]


def read(folder: Path, config: Json) -> tuple[Backbone, Size]:
    """Return the backbone at the size of its positions, and the size its preprocessing gives."""
    kind = config["model_type"]
    require(
        kind in MODEL_TYPES,
        f"It is a {kind}, and sslvit takes {', '.join(MODEL_TYPES)} from transformers. Give timm's "
        "version of it, such as timm/resnet50.a1_in1k.",
    )
    channels = config.get("num_channels", 3)
    spec = {"swin": _swin, "swinv2": _swin, "dinov3_vit": _dinov3}.get(kind, _vit)(config)
    mean, std = (timm_folder.per_channel(values, channels) for values in (spec.mean, spec.std))
    spec = replace(spec, mean=mean, std=std)
    spec, size = transformers_processor.read(spec, folder / PREPROCESSOR)
    spec = timm_folder.with_stamp(spec, config, folder)

    stored = {_TASK_PREFIX.sub("", key): t for key, t in tensors.read_weights(folder).items()}
    if kind == "vit" and "classifier.weight" in stored:  # a head added after our export, perhaps
        spec = replace(spec, pool="cls")
    modules = transformers_names.of_config(config)
    body = {key: tensor for key, tensor in stored.items() if not _HEADS_AND_BUFFERS.search(key)}
    weights = transformers_names.to_timm(body, modules)
    if "reg_token" in weights and not weights["reg_token"].numel():
        del weights["reg_token"]
    if spec.args.get("no_embed_class") and {"cls_token", "pos_embed"} <= weights.keys():
        table = weights["pos_embed"]  # beside registers, timm has no row for the class token
        weights |= {"cls_token": weights["cls_token"] + table[:, :1], "pos_embed": table[:, 1:]}
    if head := _head(stored, spec, two_halves=kind.startswith("dinov2")):
        require(
            (folder / PREPROCESSOR).is_file(),
            f"It has no {PREPROCESSOR}, and with other preprocessing its head would answer "
            "wrongly. Save the processor that it was trained with there, by save_pretrained.",
        )
        spec = timm_folder.with_classes(spec, config, len(stored["classifier.weight"]))
    return create(spec, weights | head), size


def _vit(config: Json) -> BackboneSpec:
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
        "mlp_ratio": timm_folder.mlp_ratio(hidden, width),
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


def _dinov3(config: Json) -> BackboneSpec:
    gated, biased = config.get("use_gated_mlp", False), config.get("query_bias", True)
    usual = {"hidden_act": "silu" if gated else "gelu", "value_bias": biased, "key_bias": False}
    usual |= {"proj_bias": True, "mlp_bias": True}
    stated = {"hidden_act": "gelu", "value_bias": True} | config
    for key, value in usual.items():
        require(stated.get(key, value) == value, f"timm's DINOv3 needs {key}={value}.")
    args = {
        "patch_size": config["patch_size"],
        "embed_dim": config["hidden_size"],
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "mlp_ratio": timm_folder.mlp_ratio(config["intermediate_size"], config["hidden_size"]),
        "num_reg_tokens": config.get("num_register_tokens", 0),
        "rope_temperature": config.get("rope_theta", 100.0),
    }
    if gated:  # any alignment keeps the gate a layer of its own
        args |= {"swiglu_mlp": True, "swiglu_align_to": 1}
    if (rescale := config.get("pos_embed_rescale", RESCALE)) != RESCALE:
        args["rope_rescale_coords"] = rescale or 1.0
    eps = config.get("layer_norm_eps", 1e-5)
    return BackboneSpec(
        architecture="vit_base_patch16_dinov3" + "_qkvb" * biased,
        args=args,
        image_size=height_and_width(config.get("image_size", 224)),
        pool="cls",
        eps=None if eps == 1e-5 else eps,
    )


def _swin(config: Json) -> BackboneSpec:
    require(config.get("hidden_act", "gelu") == "gelu", "Its activation is not GELU.")
    v2 = config["model_type"] == "swinv2"
    eps = config.get("layer_norm_eps", 1e-5)
    return BackboneSpec(
        architecture="swinv2_tiny_window8_256" if v2 else "swin_tiny_patch4_window7_224",
        args={key: config[key] for key in _SWIN_ARGS if key in config},
        image_size=height_and_width(config["image_size"]),
        pool="mean",
        eps=None if eps == 1e-5 else eps,
    )


def _head(stored: Weights, spec: BackboneSpec, two_halves: bool) -> Weights:
    if "classifier.weight" not in stored:
        return {}
    weight = stored["classifier.weight"]
    if two_halves:  # DINOv2's head sees the class token and the mean patch; ours, one of them
        halves = weight.chunk(2, dim=1)
        weight, unused = halves if spec.pool == "cls" else halves[::-1]
        if unused.any():
            warn("Its head reads two poolings at once, so only the backbone is loaded.")
            return {}
    bias = stored.get("classifier.bias", torch.zeros(len(weight)))
    head = families.find(spec.architecture).classifiers[0]
    return {f"{head}.weight": weight, f"{head}.bias": bias}
