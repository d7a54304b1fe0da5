"""Writes a backbone as transformers' own ViT, DINOv2 or Swin: classes that never mask."""

import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import GluMlp
from torch import Tensor

from sslvit.backbones.base import Backbone, Weights
from sslvit.backbones.spec import BackboneSpec
from sslvit.errors import require, some_of
from sslvit.interchange import tensors, timm_folder, transformers_names
from sslvit.interchange.transformers_in import PREPROCESSOR, RESAMPLING
from sslvit.runtime import storage
from sslvit.runtime.console import warn

_CLASS_NAMES = {
    "vit": "ViT",
    "dinov2": "Dinov2",
    "dinov2_with_registers": "Dinov2WithRegisters",
    "swin": "Swin",
}


def write(backbone: Backbone, folder: Path) -> None:
    spec, weights = backbone.spec, dict(backbone.net.state_dict())
    _expressible(backbone.family in _CONFIGS, f"no {backbone.family} that sslvit can write")
    parts = ("weight", "bias") if spec.classes else ()
    head = {part: weights.pop(f"{backbone.classifier}.{part}") for part in parts}
    config = _CONFIGS[backbone.family](backbone, weights)
    kind, depths = config["model_type"], config.get("depths") or [config["num_hidden_layers"]]
    modules = transformers_names.pairs(kind, depths, config.get("use_swiglu_ffn", False))
    weights, strays = transformers_names.from_timm(weights, modules)
    _expressible(not strays, f"no place for {some_of(strays, 3)}")

    if kind.startswith("dinov2"):
        weights["embeddings.mask_token"] = torch.zeros(1, backbone.dim)
        if head:  # theirs sees the class token and the mean patch side by side
            sides = (0, backbone.dim) if spec.pool == "cls" else (backbone.dim, 0)
            head["weight"] = F.pad(head["weight"], sides)
    if head:
        weights = {f"{kind}.{name}": tensor for name, tensor in weights.items()}
        weights |= {f"classifier.{part}": tensor for part, tensor in head.items()}
        config["id2label"] = dict(enumerate(spec.classes))
        config["label2id"] = {name: number for number, name in enumerate(spec.classes)}
    elif kind == "vit":  # ViTModel would add a random pooler; this one passes the class token on
        weights["pooler.dense.weight"] = torch.eye(backbone.dim)
        weights["pooler.dense.bias"] = torch.zeros(backbone.dim)
        config["pooler_act"] = "linear"

    height, width = spec.image_size
    config |= {
        "architectures": [_CLASS_NAMES[kind] + ("ForImageClassification" if head else "Model")],
        "image_size": height if height == width else [height, width],
        "patch_size": backbone.patch_size,
        "num_channels": spec.channels,
        "qkv_bias": backbone.blocks()[0].attn.qkv.bias is not None,
        "layer_norm_eps": backbone.blocks()[0].norm1.eps,
        "hidden_act": "gelu",
        "sslvit": timm_folder.stamp(spec),
    }
    storage.write_json(folder / timm_folder.CONFIG, config)
    storage.write_json(folder / PREPROCESSOR, _preprocessor(spec))
    tensors.write_tensors(folder / tensors.WEIGHTS, weights)


def run(folder: Path, spec: BackboneSpec, images: Tensor) -> list[Tensor]:
    """Pooled features, and logits if it has a head, as transformers computes them."""
    import transformers

    transformers.utils.logging.disable_progress_bar()
    auto: Any = (
        transformers.AutoModelForImageClassification if spec.classes else transformers.AutoModel
    )
    model, loading = auto.from_pretrained(folder, output_loading_info=True)
    odd = sorted({*loading["missing_keys"], *loading["unexpected_keys"]})
    _expressible(not odd, f"other tensors: {some_of(odd, 3)}")
    transformers.AutoImageProcessor.from_pretrained(folder)
    tokens = model.base_model(images).last_hidden_state
    prefix = getattr(model.config, "num_register_tokens", 0) + (model.config.model_type != "swin")
    pooled = tokens[:, 0] if spec.pool == "cls" else tokens[:, prefix:].mean(dim=1)
    return [pooled, model(images).logits] if spec.classes else [pooled]


def _vit(backbone: Backbone, weights: Weights) -> dict[str, Any]:
    """Also adds to `weights` what the chosen class expects and timm's model lacks."""
    net, spec, block = backbone.net, backbone.spec, backbone.blocks()[0]
    _expressible(net.cls_token is not None, "no ViT without a class token")
    _expressible(
        spec.pool != "mean_norm",
        "no ViT with its norm after the mean (backbone.pool=mean or cls would fit)",
    )
    if net.no_embed_class:
        weights["pos_embed"] = F.pad(weights["pos_embed"], (0, 0, 1, 0))
    config = {
        "hidden_size": backbone.dim,
        "num_hidden_layers": len(net.blocks),
        "num_attention_heads": block.attn.num_heads,
    }
    gated, hidden = isinstance(block.mlp, GluMlp), block.mlp.fc2.in_features
    mean_head = spec.classes and spec.pool == "mean"  # ViT's own head sees only the class token
    if not (hasattr(block.ls1, "gamma") or net.num_reg_tokens or gated or mean_head):
        return config | {"model_type": "vit", "intermediate_size": hidden}

    _expressible(backbone.grid[0] == backbone.grid[1], "no DINOv2 for images that are not square")
    for i in range(len(net.blocks)):
        for scale in ("ls1", "ls2"):
            weights.setdefault(f"blocks.{i}.{scale}.gamma", torch.ones(backbone.dim))
    config |= {"mlp_ratio": round(hidden * (1.5 if gated else 1) / backbone.dim)}
    config |= {"model_type": "dinov2", "use_swiglu_ffn": gated}
    if net.num_reg_tokens:
        config |= {"model_type": "dinov2_with_registers", "num_register_tokens": net.num_reg_tokens}
    return config


def _swin(backbone: Backbone, weights: Weights) -> dict[str, Any]:
    firsts = [stage.blocks[0] for stage in backbone.net.layers]
    sides = {side for block in firsts for side in block.window_size}
    _expressible(len(sides) == 1, "no Swin whose windows differ by stage or are not square")
    return {
        "model_type": "swin",
        "embed_dim": backbone.stem_dim,
        "depths": [len(stage.blocks) for stage in backbone.net.layers],
        "num_heads": [block.attn.num_heads for block in firsts],
        "window_size": sides.pop(),
        "mlp_ratio": float(firsts[0].mlp_ratio),
    }


_CONFIGS = {"ViT": _vit, "Swin": _swin}  # by family


def _preprocessor(spec: BackboneSpec) -> dict[str, Any]:
    height, width = spec.image_size
    full = {
        "height": math.floor(height / spec.crop_pct),
        "width": math.floor(width / spec.crop_pct),
    }
    by_short_side = spec.crop_mode != "squash" and height == width
    if spec.crop_mode != "squash" and not by_short_side:
        warn(
            f"transformers' processor will stretch images to {height}x{width}, where this model "
            "expects them cropped to that shape. Crop them first."
        )
    return {
        "image_processor_type": "BitImageProcessor",  # it can both resize and crop
        "do_convert_rgb": spec.channels == 3 and not spec.band_ranges,
        "do_resize": True,
        "size": {"shortest_edge": full["height"]} if by_short_side else full,
        "resample": {name: code for code, name in RESAMPLING.items()}[spec.interpolation],
        "do_center_crop": True,
        "crop_size": {"height": height, "width": width},
        "do_rescale": True,
        "do_normalize": True,
        "image_mean": spec.mean,
        "image_std": spec.std,
    }


def _expressible(condition: object, lack: str) -> None:
    require(condition, f"transformers has {lack}. Export this model as timm or onnx.")
