"""Writes a backbone as transformers' own ViT, DINOv2, DINOv3 or Swin: classes that never mask."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import GluMlp, SwiGLU
from torch import Tensor

from sslvit.backbones.base import Backbone, Weights
from sslvit.backbones.families.rotary_vit import rescale_of
from sslvit.errors import require, some_of
from sslvit.interchange import tensors, timm_folder, transformers_names, transformers_processor
from sslvit.interchange.transformers_in import PREPROCESSOR
from sslvit.runtime import storage
from sslvit.runtime.storage import Json

_CLASS_NAMES = {
    "vit": "ViT",
    "dinov2": "Dinov2",
    "dinov2_with_registers": "Dinov2WithRegisters",
    "dinov3_vit": "DINOv3ViT",
    "swin": "Swin",
    "swinv2": "Swinv2",
}


def write(backbone: Backbone, folder: Path) -> None:
    spec, weights = backbone.spec, dict(backbone.net.state_dict())
    name = spec.architecture if spec.pool == "own" else backbone.family
    _expressible(backbone.family in _CONFIGS, f"no {name} that sslvit can write")
    _expressible(
        spec.pool != "mean_norm",
        "no ViT with its norm after the mean (backbone.pool=mean or cls would fit)",
    )
    parts = ("weight", "bias") if spec.classes else ()
    head = {part: weights.pop(f"{backbone.classifier}.{part}") for part in parts}
    config = _CONFIGS[backbone.family](backbone, weights)
    kind, modules = config["model_type"], transformers_names.of_config(config)
    weights, strays = transformers_names.from_timm(weights, modules)
    _expressible(not strays, f"no place for {some_of(strays, 3)}")

    if kind == "dinov3_vit":
        weights["embeddings.mask_token"] = torch.zeros(1, 1, backbone.dim)
    elif kind.startswith("dinov2"):
        weights["embeddings.mask_token"] = torch.zeros(1, backbone.dim)
        if head:  # theirs sees the class token and the mean patch side by side
            sides = (0, backbone.dim) if spec.pool == "cls" else (backbone.dim, 0)
            head["weight"] = F.pad(head["weight"], sides)
    if head:
        weights = {f"{kind}.{name}": tensor for name, tensor in weights.items()}
        weights |= {f"classifier.{part}": tensor for part, tensor in head.items()}
        config["id2label"] = dict(enumerate(spec.classes))
        config["label2id"] = {name: number for number, name in enumerate(spec.classes)}
        if spec.task in ("tags", "regression"):
            config["problem_type"] = timm_folder.PROBLEM_TYPES[spec.task]
    elif kind == "vit":  # ViTModel would add a random pooler; this one passes the class token on
        weights["pooler.dense.weight"] = torch.eye(backbone.dim)
        weights["pooler.dense.bias"] = torch.zeros(backbone.dim)
        config["pooler_act"] = "linear"

    height, width = spec.image_size
    one_side = height == width or kind == "dinov3_vit"  # which takes any size, but states a square
    config |= {
        "architectures": [_CLASS_NAMES[kind] + ("ForImageClassification" if head else "Model")],
        "image_size": height if one_side else [height, width],
        "patch_size": backbone.patch_size,
        "num_channels": spec.channels,
        "layer_norm_eps": backbone.blocks()[0].norm1.eps,
        "hidden_act": config.get("hidden_act", "gelu"),
        "sslvit": timm_folder.stamp(spec),
    }
    storage.write_json(folder / timm_folder.CONFIG, config)
    storage.write_json(folder / PREPROCESSOR, transformers_processor.describe(spec))
    tensors.write_tensors(folder / tensors.WEIGHTS, weights)


def run(folder: Path, backbone: Backbone, images: Tensor) -> list[Tensor]:
    """Return the pooled features, and any logits, as transformers computes them."""
    import transformers

    spec = backbone.spec
    transformers.utils.logging.disable_progress_bar()
    auto = getattr(transformers, "AutoModelForImageClassification" if spec.classes else "AutoModel")
    model, loading = auto.from_pretrained(folder, output_loading_info=True)
    odd = sorted({*loading["missing_keys"], *loading["unexpected_keys"]})
    _expressible(not odd, f"other tensors: {some_of(odd, 3)}")
    transformers.AutoImageProcessor.from_pretrained(folder)
    tokens = (model.base_model if spec.classes else model)(images).last_hidden_state
    has_class_token = "swin" not in model.config.model_type
    prefix = getattr(model.config, "num_register_tokens", 0) + has_class_token
    pooled = tokens[:, 0] if spec.pool == "cls" else tokens[:, prefix:].mean(dim=1)
    return [pooled, model(images).logits] if spec.classes else [pooled]


def _vit(backbone: Backbone, weights: Weights) -> Json:
    """Return a ViT's or DINOv2's config, and add to `weights` what only that class expects."""
    net, spec, block = backbone.net, backbone.spec, backbone.blocks()[0]
    _expressible(net.cls_token is not None, "no ViT without a class token")
    if net.no_embed_class:
        weights["pos_embed"] = F.pad(weights["pos_embed"], (0, 0, 1, 0))
    config = {
        "hidden_size": backbone.dim,
        "num_hidden_layers": len(net.blocks),
        "num_attention_heads": block.attn.num_heads,
        "qkv_bias": block.attn.qkv.bias is not None,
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


def _dinov3(backbone: Backbone, weights: Weights) -> Json:
    net, block = backbone.net, backbone.blocks()[0]
    _expressible(not backbone.spec.classes, "no DINOv3 classifier or other head")
    _expressible(net.cls_token is not None, "no ViT without a class token")
    _expressible(not isinstance(block.mlp, GluMlp), "no DINOv3 with a packed gate")
    weights.setdefault("reg_token", torch.zeros(1, 0, backbone.dim))
    for i in range(len(net.blocks)):
        for scale in ("gamma_1", "gamma_2"):
            weights.setdefault(f"blocks.{i}.{scale}", torch.ones(backbone.dim))
    gated, biased = isinstance(block.mlp, SwiGLU), block.attn.q_bias is not None
    return {
        "model_type": "dinov3_vit",
        "hidden_size": backbone.dim,
        "intermediate_size": block.mlp.fc2.in_features,
        "num_hidden_layers": len(net.blocks),
        "num_attention_heads": block.attn.num_heads,
        "num_register_tokens": net.num_prefix_tokens - 1,
        "use_gated_mlp": gated,
        "hidden_act": "silu" if gated else "gelu",
        "query_bias": biased,
        "value_bias": biased,
        "rope_theta": net.rope.temperature,
        "pos_embed_rescale": float(rescale_of(backbone.spec)),
    }


def _swin(backbone: Backbone, weights: Weights) -> Json:
    blocks = backbone.blocks()
    sides = {side for block in blocks for side in block.window_size}
    _expressible(len(sides) == 1, "no Swin whose windows differ by stage or are not square")
    biased = blocks[0].attn.qkv.bias is not None
    return _swin_shape(backbone) | {"model_type": "swin", "qkv_bias": biased}


def _swin_shape(backbone: Backbone) -> Json:
    firsts = [stage.blocks[0] for stage in backbone.net.layers]
    return {
        "embed_dim": backbone.stem_dim,
        "depths": [len(stage.blocks) for stage in backbone.net.layers],
        "num_heads": [block.attn.num_heads for block in firsts],
        "window_size": firsts[0].window_size[0],
        "mlp_ratio": float(firsts[0].mlp_ratio),
    }


def _swin_v2(backbone: Any, weights: Weights) -> Json:
    """Return a SwinV2's config. Unlike Swin there, it shrinks a window that exceeds its grid."""
    first, learned = backbone.blocks()[0], backbone.learned_windows()
    square = len(set(backbone.image_size)) == len(set(first.window_size)) == 1
    _expressible(square and all(isinstance(side, int) for side in learned), "only square SwinV2s")
    return _swin_shape(backbone) | {
        "model_type": "swinv2",
        "qkv_bias": first.attn.q_bias is not None,
        "pretrained_window_sizes": learned,
    }


_CONFIGS = {"ViT": _vit, "rotary ViT": _dinov3, "Swin": _swin, "SwinV2": _swin_v2}  # by family


def _expressible(condition: object, lack: str) -> None:
    require(condition, f"transformers has {lack}. Export this model as timm or onnx.")
