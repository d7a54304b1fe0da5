"""Hands a model to people who have never heard of sslvit, after proving that it arrives whole."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import BackboneSpec
from sslvit.errors import InputError, RunError, require
from sslvit.interchange import card, onnx_out, timm_folder, transformers_out
from sslvit.interchange.descent import descent_of
from sslvit.interchange.load import load_backbone
from sslvit.interchange.locate import locate
from sslvit.runtime import faults, storage
from sslvit.runtime.console import warn
from sslvit.runtime.run_folder import CHECKPOINT_STATE

TOLERANCE = 1e-4


@dataclass(frozen=True)
class Target:
    write: Callable[[Backbone, Path], None]
    run: Callable[[Path, BackboneSpec, Tensor], list[Tensor]]  # features, and any logits
    needs: tuple[str, ...] = ()


def _run_timm(folder: Path, spec: BackboneSpec, images: Tensor) -> list[Tensor]:
    def outputs(**args: Any) -> list[Tensor]:
        net = timm.create_model(f"local-dir:{folder}", pretrained=True, **args)
        return onnx_out.Outputs(net).eval()(images)

    if spec.eps is None:
        return outputs()
    exact = outputs(norm_layer=partial(nn.LayerNorm, eps=spec.eps))
    warn(
        f"timm's config has no place for this model's eps of {spec.eps:g}, so pass it as the "
        f"export's README.md shows. Without it, outputs differ by {_error(exact, outputs()):.1e}."
    )
    return exact


TARGETS = {
    "timm": Target(timm_folder.write, _run_timm),
    "transformers": Target(transformers_out.write, transformers_out.run, ("transformers",)),
    "onnx": Target(onnx_out.write, onnx_out.run, ("onnx", "onnxscript", "onnxruntime")),
}


@faults.explained("Use a smaller image size.")
def export(model: str | Path, out: Path, format: str = "timm", **changes: object) -> float:
    """Returns how far the reloaded export's outputs are from ours, as a share of the largest."""
    target = TARGETS[format]
    require(
        out.suffix.lower() not in (".onnx", ".pt", ".pth", ".bin", ".safetensors"),
        f"{out} is named like a file, but an export is a folder. Leave out {out.suffix}, and "
        f"choose with --format: {', '.join(TARGETS)}.",
    )
    absent = [name for name in target.needs if importlib.util.find_spec(name) is None]
    require(not absent, f"This format needs more packages: pip install {' '.join(absent)}")
    storage.check_unused(out)
    found = locate(model)  # once: a live run may save another checkpoint meanwhile
    descent = descent_of(found if (found / CHECKPOINT_STATE).is_file() else model)
    backbone = load_backbone(found, **changes).eval()
    with storage.new_folder(out) as folder:
        target.write(backbone, folder)
        _keep_descent(folder / timm_folder.CONFIG, descent)
        error = _difference(backbone, target, folder)
        if not error <= TOLERANCE:
            raise RunError(
                f"Reloaded in {format}, its outputs differ by {error:.1e}, so nothing was "
                "written. That library cannot express this model: try another format."
            )
        text = card.model_card(backbone, descent, found, format, error, bool(changes))
        storage.write_text(folder / "README.md", text)
    return error


def _keep_descent(path: Path, descent: list[str]) -> None:
    """For the card of whatever is trained from this export."""
    config = storage.read_json(path) if path.is_file() else {}
    if "sslvit" in config:
        storage.write_json(path, config | {"sslvit": config["sslvit"] | {"descent": descent}})


@torch.no_grad()
def _difference(backbone: Backbone, target: Target, folder: Path) -> float:
    spec, generator = backbone.spec, torch.Generator().manual_seed(0)
    # Three images, because ONNX is traced with two; patches of colour, as in a picture.
    coarse = 255 * torch.rand(3, spec.channels, 9, 9, generator=generator)
    images = backbone.normalize(F.interpolate(coarse, spec.image_size, mode="bilinear"))
    ours = [backbone(images).pooled]
    if spec.classes:
        ours.append(backbone.logits(images))
    try:
        theirs = target.run(folder, spec, images)
    except InputError:
        raise
    except Exception as error:  # whatever the other library raises
        raise RunError(f"The export did not reload, so nothing was written: {error}") from None
    return _error(ours, theirs)


def _error(ours: list[Tensor], theirs: list[Tensor]) -> float:
    pairs = zip(ours, theirs, strict=True)
    return (
        torch.stack([(a - b).abs().max() / a.abs().max().clamp_min(1) for a, b in pairs])
        .max()
        .item()
    )
