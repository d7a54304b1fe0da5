"""Translates timm's tensor names to and from those in transformers' files (not its modules)."""

import re
from collections.abc import Callable

import torch

from sslvit.backbones.base import Weights
from sslvit.runtime.storage import Json

NamePairs = list[tuple[str, str]]  # timm's name and transformers' for each module
_STEM = [("patch_embed.proj", "embeddings.patch_embeddings.projection"), ("norm", "layernorm")]
_TOKENS = [
    ("cls_token", "embeddings.cls_token"),
    ("reg_token", "embeddings.register_tokens"),
    ("pos_embed", "embeddings.position_embeddings"),
]
_BLOCK = [
    ("norm1", "layernorm_before"),
    ("norm2", "layernorm_after"),
    ("attn.proj", "attention.output.dense"),
    ("mlp.fc1", "intermediate.dense"),
    ("mlp.fc2", "output.dense"),
]
_DINOV2_BLOCK = [
    ("norm1", "norm1"),
    ("norm2", "norm2"),
    ("attn.proj", "attention.output.dense"),
    ("ls1.gamma", "layer_scale1.lambda1"),
    ("ls2.gamma", "layer_scale2.lambda1"),
]
_DINOV3_BLOCK = [
    ("norm1", "norm1"),
    ("norm2", "norm2"),
    ("gamma_1", "layer_scale1.lambda1"),
    ("gamma_2", "layer_scale2.lambda1"),
    ("attn.proj", "attention.o_proj"),
    ("attn.q_bias", "attention.q_proj.bias"),
    ("attn.v_bias", "attention.v_proj.bias"),
    ("mlp.fc2", "mlp.down_proj"),
]
_SWINV2_ATTENTION = [
    ("attn.q_bias", "attention.self.query.bias"),
    ("attn.v_bias", "attention.self.value.bias"),
    ("attn.logit_scale", "attention.self.logit_scale"),
    ("attn.cpb_mlp", "attention.self.continuous_position_bias_mlp"),
]
_QKV = ("query", "key", "value")


def of_config(config: Json) -> NamePairs:
    depths = config.get("depths") or [config["num_hidden_layers"]]
    gated = config.get("use_swiglu_ffn") or config.get("use_gated_mlp", False)
    return pairs(config["model_type"], depths, gated)


def pairs(model_type: str, depths: list[int], gated: bool = False) -> NamePairs:
    """Return the names of a model's modules. timm's qkv is listed as query, key and value."""
    if model_type == "dinov3_vit":
        block = [*_DINOV3_BLOCK, *((f"attn.{part}", f"attention.{part[0]}_proj") for part in _QKV)]
        up = "mlp.fc1_x" if gated else "mlp.fc1"
        block += [(up, "mlp.up_proj"), ("mlp.fc1_g", "mlp.gate_proj")]
        stem = [("patch_embed.proj", "embeddings.patch_embeddings"), ("norm", "norm")]
        return [*stem, *_TOKENS, *_in_each_block(block, "layer", depths[0])]

    if model_type.startswith("swin"):
        modules = [*_STEM, ("patch_embed.norm", "embeddings.norm")]
        table = "relative_position_bias_table"
        block = [*_BLOCK, *((f"attn.{part}", f"attention.self.{part}") for part in (*_QKV, table))]
        block += _SWINV2_ATTENTION if model_type == "swinv2" else []
        for stage, depth in enumerate(depths):
            # timm opens a stage with its merging; transformers closes the one before with it.
            modules.append((f"layers.{stage + 1}.downsample", f"encoder.layers.{stage}.downsample"))
            for i in range(depth):
                place = f"layers.{stage}.blocks.{i}"
                modules += [(f"{place}.{a}", f"encoder.{place}.{b}") for a, b in block]
        return modules

    block = _BLOCK
    if model_type.startswith("dinov2"):
        first, second = ("weights_in", "weights_out") if gated else ("fc1", "fc2")
        block = [*_DINOV2_BLOCK, ("mlp.fc1", f"mlp.{first}"), ("mlp.fc2", f"mlp.{second}")]
    block = [*block, *((f"attn.{part}", f"attention.attention.{part}") for part in _QKV)]
    return [*_STEM, *_TOKENS, *_in_each_block(block, "encoder.layer", depths[0])]


def to_timm(weights: Weights, modules: NamePairs) -> Weights:
    """Rename tensors for timm. One without a counterpart keeps its name, for loading to report."""
    rename = _renaming({theirs: ours for ours, theirs in modules})
    renamed = {rename(name) or name: tensor for name, tensor in weights.items()}
    for name in [name for name in renamed if ".attn.query." in name]:
        parts = [name.replace("query", part) for part in _QKV]
        if all(part in renamed for part in parts):
            renamed[name.replace("query", "qkv")] = torch.cat([renamed.pop(part) for part in parts])
    return renamed


def from_timm(weights: Weights, modules: NamePairs) -> tuple[Weights, list[str]]:
    """Return the tensors under transformers' names, and the names that have no counterpart."""
    split: Weights = {}
    for name, tensor in weights.items():
        if ".attn.qkv." in name:
            thirds = zip(_QKV, tensor.chunk(3), strict=True)
            split |= {name.replace("qkv", part): third.clone() for part, third in thirds}
        else:
            split[name] = tensor
    rename = _renaming(dict(modules))
    renamed = {new: tensor for name, tensor in split.items() if (new := rename(name))}
    return renamed, [name for name in split if not rename(name)]


def _in_each_block(block: NamePairs, theirs: str, depth: int) -> NamePairs:
    return [(f"blocks.{i}.{a}", f"{theirs}.{i}.{b}") for i in range(depth) for a, b in block]


def _renaming(modules: dict[str, str]) -> Callable[[str], str | None]:
    def rename(name: str) -> str | None:
        ends = [len(name), *(dot.start() for dot in re.finditer(r"\.", name))]  # whole names first
        return next((modules[name[:i]] + name[i:] for i in ends if name[:i] in modules), None)

    return rename
