"""What a MODEL holds beside its backbone, under our names: a run's heads, or MAE's decoder."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from sslvit.backbones.base import Weights
from sslvit.interchange import hints, networks, tensors, timm_folder, transformers_names
from sslvit.interchange.locate import locate
from sslvit.runtime import storage
from sslvit.runtime.run_folder import CHECKPOINT, CHECKPOINT_OBJECTIVE, CHECKPOINT_STATE

_OURS = {"decoder_pred": "predict", "decoder_layers": "blocks", "decoder_encoder.layer": "blocks"}
_DECODER = re.compile(r"^(?:decoder\.)?(mask_token|decoder_encoder\.layer|decoder_[a-z]+)(\..*)?$")


class Heads(NamedTuple):
    weights: Weights  # may include a student's backbone
    settings: dict[str, Any]  # those that they were trained with, as far as known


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
        return _mae(tensors.read_weights(path), known)
    if path.is_file():
        network = hints.parse(hints.split(model)[1], hints.Hints()).network
        return _mae(networks.choose(networks.read(path), network)[1], {})
    return None


def _mae(stored: Weights, settings: dict[str, Any]) -> Heads | None:
    found = {
        _OURS.get(match[1], match[1].removeprefix("decoder_")) + (match[2] or ""): tensor.float()
        for name, tensor in stored.items()
        if (match := _DECODER.match(name))
    }
    if "predict.weight" not in found:
        return None
    depth = len({name.split(".")[1] for name in found if name.startswith("blocks.")})
    pairs = transformers_names.pairs("vit", [depth])
    blocks = [(ours, theirs.replace("encoder.layer", "blocks")) for ours, theirs in pairs]
    renamed = transformers_names.to_timm(found, blocks)
    weights = {f"decoder.{name}": tensor for name, tensor in renamed.items()}
    return Heads(weights, settings | {"objective.name": "mae"})
