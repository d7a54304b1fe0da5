"""From what the user calls MODEL to a backbone, whoever wrote it."""

import os
from pathlib import Path
from typing import Any

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import adapt
from sslvit.backbones.spec import Size
from sslvit.errors import InputError, require, some_of
from sslvit.interchange import hints, onnx_out, original, tensors, timm_folder, transformers_in
from sslvit.interchange.hints import Hints
from sslvit.interchange.locate import KINDS, locate
from sslvit.interchange.onnx_in import FROZEN, Exported
from sslvit.runtime import storage
from sslvit.runtime.run_folder import CHECKPOINT, CHECKPOINT_BACKBONE, CHECKPOINT_STATE, RunFolder


def load_backbone(model: str | Path, known: Hints | None = None, /, **changes: Any) -> Backbone:
    """`changes` are fields of the spec, such as `image_size` and `pool`.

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
    return adapt(backbone, **changes)


def load_weights(model: str | Path, known: Hints | None = None, /, **changes: Any) -> Backbone:
    """Likewise, for what needs the tensors themselves: training and export."""
    backbone = load_backbone(model, known, **changes)
    require(not isinstance(backbone, Exported), f"Cannot use {model}. {FROZEN}")
    return backbone


def is_bare(path: Path) -> bool:
    """Whether it is a file of tensors with no description beside it."""
    usual = path.name in (tensors.WEIGHTS, tensors.PYTORCH_WEIGHTS)
    described = path.suffix.lower() == ".onnx" or (usual and _has_config(path.parent))
    return not described and os.path.isfile(path)  # noqa: PTH113, as in `_is_model`


def _read(path: Path) -> tuple[Backbone, Size]:
    graph = path if path.is_file() else path / onnx_out.MODEL
    # A hub's folder may hold an ONNX file beside the weights.
    beside = path / tensors.WEIGHTS, path / tensors.PYTORCH_WEIGHTS
    if graph.suffix.lower() == ".onnx" and graph.is_file() and not any(map(Path.is_file, beside)):
        exported = Exported(graph)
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
