"""From what the user calls MODEL to a backbone, whoever wrote it."""

import os
from pathlib import Path
from typing import Any

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import adapt
from sslvit.backbones.spec import Size
from sslvit.errors import InputError, require, some_of
from sslvit.interchange import original, tensors, timm_folder, transformers_in
from sslvit.interchange.locate import KINDS, locate
from sslvit.runtime import storage
from sslvit.runtime.run_folder import CHECKPOINT, CHECKPOINT_BACKBONE, CHECKPOINT_STATE, RunFolder


def load_backbone(model: str | Path, **changes: Any) -> Backbone:
    """`changes` are fields of the spec, such as `image_size` and `pool`."""
    path = locate(model)
    try:
        backbone, size = _read(path)
    except InputError as error:
        raise InputError(f"Cannot load {model}. {error}") from None
    except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"Cannot load {model}: its description is faulty ({error!r}).") from None
    changes.setdefault("image_size", size)
    return adapt(backbone, **changes)


def _read(path: Path) -> tuple[Backbone, Size]:
    in_its_folder = path.name in (tensors.WEIGHTS, tensors.PYTORCH_WEIGHTS) and _has_config(
        path.parent
    )
    if path.is_file() and not in_its_folder:
        return original.read(path)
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
        backbone = timm_folder.read(folder, config)
        return backbone, backbone.image_size
    require(
        "model_type" in config, "It is neither timm's nor transformers'. ONNX is not read back."
    )
    return transformers_in.read(folder, config)


def _is_model(folder: Path) -> bool:
    marks = RunFolder(folder).marker, folder / CHECKPOINT_STATE, folder / timm_folder.CONFIG
    return any(map(os.path.isfile, marks))  # which is False in a folder that we may not read


def _has_config(folder: Path) -> bool:
    return (folder / timm_folder.CONFIG).is_file()
