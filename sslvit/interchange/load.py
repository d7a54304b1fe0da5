"""Loads a backbone from what the user calls MODEL, whichever library wrote it."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from sslvit.backbones.base import Backbone, Weights
from sslvit.backbones.build import reconfigure
from sslvit.backbones.spec import Size
from sslvit.errors import InputError, require, some_of
from sslvit.interchange import (
    hints,
    networks,
    onnx_out,
    original,
    tensors,
    timm_folder,
    transformers_in,
    transformers_names,
)
from sslvit.interchange.hints import Hints
from sslvit.interchange.locate import KINDS, locate
from sslvit.interchange.onnx_in import FROZEN, OnnxBackbone
from sslvit.runtime import storage
from sslvit.runtime.run_folder import (
    CHECKPOINT,
    CHECKPOINT_BACKBONE,
    CHECKPOINT_OBJECTIVE,
    CHECKPOINT_STATE,
    RunFolder,
)
from sslvit.runtime.yaml_config import Settings

_OURS = {"decoder_pred": "predict", "decoder_layers": "blocks", "decoder_encoder.layer": "blocks"}
_DECODER = re.compile(r"^(?:decoder\.)?(mask_token|decoder_encoder\.layer|decoder_[a-z]+)(\..*)?$")


def load_backbone(model: str | Path, known: Hints | None = None, /, **changes: Any) -> Backbone:
    """Load a MODEL, with `changes` to fields of its spec, such as `image_size` and `pool`.

    `known` is what a config says about a file of bare tensors.
    """
    path, suffix = locate(model), hints.split(model)[1]
    try:
        if is_bare(path):
            known = known or Hints(wanted_size=changes.get("image_size"))
            backbone, size = original.read(path, hints.parse(suffix, known))
        else:
            require(not suffix, f"It describes itself, so leave out #{suffix}.")
            backbone, size = _read(path)
    except InputError as error:
        raise InputError(f"Cannot load {model}. {error}") from None
    except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"Cannot load {model}: its description is faulty ({error!r}).") from None
    changes.setdefault("image_size", size)
    return reconfigure(backbone, **changes)


def load_weights(model: str | Path, known: Hints | None = None, /, **changes: Any) -> Backbone:
    """Call `load_backbone`, but refuse an ONNX export, which has no tensors to train or export."""
    backbone = load_backbone(model, known, **changes)
    require(not isinstance(backbone, OnnxBackbone), f"Cannot use {model}. {FROZEN}")
    return backbone


def is_bare(path: Path) -> bool:
    """Return whether `path` is a file of tensors with no description beside it."""
    usual = path.name in (tensors.WEIGHTS, tensors.PYTORCH_WEIGHTS)
    described = path.suffix.lower() == ".onnx" or (usual and _has_config(path.parent))
    return not described and os.path.isfile(path)  # noqa: PTH113, as in `_is_model`


def _read(path: Path) -> tuple[Backbone, Size]:
    graph = path if path.is_file() else path / onnx_out.MODEL
    # A hub's folder may hold an ONNX file beside the weights.
    beside = path / tensors.WEIGHTS, path / tensors.PYTORCH_WEIGHTS
    if graph.suffix.lower() == ".onnx" and graph.is_file() and not any(map(Path.is_file, beside)):
        exported = OnnxBackbone(graph)
        return exported, exported.image_size
    folder = path.parent if path.is_file() else path
    if (folder / CHECKPOINT_STATE).is_file():
        CHECKPOINT.read(folder / CHECKPOINT_STATE)
        folder /= CHECKPOINT_BACKBONE
    if not _has_config(folder):
        inside = sorted(str(child) for child in folder.glob("*/") if _is_model(child))
        advice = f"Name one of those in it: {some_of(inside)}." if inside else KINDS
        raise InputError(f"It is no run, checkpoint or model folder. {advice}")
    config = storage.read_json(folder / timm_folder.CONFIG)
    if "architecture" in config:
        return timm_folder.read(folder, config)
    require("preprocessing" not in config, f"It has no {onnx_out.MODEL}. Copy it again.")
    require("model_type" in config, "It is neither timm's nor transformers'.")
    return transformers_in.read(folder, config)


def _is_model(folder: Path) -> bool:
    marks = RunFolder(folder).marker, folder / CHECKPOINT_STATE, folder / timm_folder.CONFIG
    return any(map(os.path.isfile, marks))  # which is False in a folder that we may not read


def _has_config(folder: Path) -> bool:
    return (folder / timm_folder.CONFIG).is_file()


class Heads(NamedTuple):
    weights: Weights  # under our names; may include a student's backbone
    settings: Settings  # those that they were trained with, as far as known


def read_heads(model: str | Path) -> Heads | None:
    path = locate(model, quiet=True)
    if (path / CHECKPOINT_STATE).is_file():
        settings = CHECKPOINT.read(path / CHECKPOINT_STATE)["settings"]
        return Heads(tensors.read_tensors(path / CHECKPOINT_OBJECTIVE), settings)
    if (path / timm_folder.CONFIG).is_file():
        config = storage.read_json(path / timm_folder.CONFIG)
        if config.get("model_type") != "vit_mae":
            return None
        known = {
            "objective.decoder_heads": config.get("decoder_num_attention_heads", 16),
            "objective.normalize_pixels": config.get("norm_pix_loss", False),
        }
        return _mae_decoder(tensors.read_weights(path), known)
    if path.is_file():
        network = hints.parse(hints.split(model)[1], hints.Hints()).network
        return _mae_decoder(networks.choose(networks.read(path), network)[1], {})
    return None


def _mae_decoder(stored: Weights, settings: Settings) -> Heads | None:
    decoder = {
        _OURS.get(match[1], match[1].removeprefix("decoder_")) + (match[2] or ""): tensor.float()
        for name, tensor in stored.items()
        if (match := _DECODER.match(name))
    }
    if "predict.weight" not in decoder:
        return None
    depth = len({name.split(".")[1] for name in decoder if name.startswith("blocks.")})
    pairs = transformers_names.pairs("vit", [depth])
    blocks = [(ours, theirs.replace("encoder.layer", "blocks")) for ours, theirs in pairs]
    renamed = transformers_names.to_timm(decoder, blocks)
    weights = {f"decoder.{name}": tensor for name, tensor in renamed.items()}
    return Heads(weights, settings | {"objective.name": "mae"})
