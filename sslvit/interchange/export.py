"""Hands a model to people who have never heard of sslvit, after proving that it arrives whole."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import with_spec
from sslvit.backbones.spec import BackboneSpec, Size, height_and_width
from sslvit.data.sources.opening import Data
from sslvit.errors import InputError, RunError, require, require_packages
from sslvit.interchange import (
    card,
    check_images,
    hints,
    onnx_out,
    proof,
    timm_folder,
    transformers_out,
    transformers_processor,
)
from sslvit.interchange.agreement import Reference
from sslvit.interchange.descent import descent_of, keep_descent
from sslvit.interchange.load import load_weights
from sslvit.interchange.locate import locate
from sslvit.interchange.onnx_in import Exported
from sslvit.runtime import clock, faults, storage
from sslvit.runtime.console import say, warn
from sslvit.runtime.run_folder import CHECKPOINT_STATE


@dataclass(frozen=True)
class Target:
    write: Callable[[Backbone, Path], object]
    run: Callable[[Path, BackboneSpec, Tensor], list[Tensor]]  # features, and any logits
    needs: tuple[str, ...] = ()


def _run_timm(folder: Path, spec: BackboneSpec, images: Tensor) -> list[Tensor]:
    def outputs(**args: Any) -> list[Tensor]:
        net: Any = timm.create_model(f"local-dir:{folder}", pretrained=True, **args).eval()
        x = net.forward_features(images)
        return [
            net.forward_head(x, pre_logits=True),
            *([net.forward_head(x)] if spec.classes else []),
        ]

    if spec.eps is None:
        return outputs()
    exact = outputs(norm_layer=partial(nn.LayerNorm, eps=spec.eps))
    error = proof.difference(exact, outputs())
    warn(
        f"timm's config has no place for this model's eps of {spec.eps:g}, so pass it as the "
        f"export's README.md shows. Without it, outputs differ by {error:.1e}."
    )
    return exact


def _run_onnx(folder: Path, spec: BackboneSpec, images: Tensor) -> list[Tensor]:
    return proof.outputs(Exported(folder / onnx_out.MODEL), images)


TARGETS = {
    "timm": Target(timm_folder.write, _run_timm),
    "transformers": Target(transformers_out.write, transformers_out.run, ("transformers",)),
    "onnx": Target(onnx_out.write, _run_onnx, ("onnx", "onnxscript", "onnxruntime")),
}


@faults.explained("Use a smaller image size.")
@torch.no_grad()
def export(
    model: str | Path,
    out: str | Path,
    format: str | None = None,
    *,
    image_size: int | str | Size | None = None,
    int8: bool = False,
    data: Data | None = None,
) -> float:
    """Writes a MODEL to the new folder `out`, for timm, transformers or onnx.

    With `int8`, it is calibrated and checked on `data`: by default, what its head was fitted to.
    Returns how far the reloaded export's outputs are from ours, as a share of the largest.
    """
    out = Path(out).expanduser()
    _check_request(out, format, int8)
    require(int8 or data is None, "--data is only for --int8. Other exports are exact.")
    found = locate(model)  # once: a live run may save another checkpoint meanwhile
    given = model if hints.split(model)[1] else found
    descent = descent_of(found if (found / CHECKPOINT_STATE).is_file() else model)
    changes: Any = {} if image_size is None else {"image_size": height_and_width(image_size)}
    backbone = load_weights(given, **changes).eval()
    format = _format_for(backbone.spec, "onnx" if int8 else format)
    if format == "transformers" and not transformers_processor.can_describe(backbone.spec):
        backbone = _stretching(backbone).eval()
    weights = sum(tensor.nbytes for tensor in backbone.parameters())
    require(not int8 or weights < 2e9, "--int8 takes models of up to 2 GB. Leave it out.")
    images = proof.pictures(backbone, 3)  # more than the two that ONNX traces
    proof.check_finite(backbone, images)
    reference = Reference(backbone, check_images.choose(backbone, found, data)) if int8 else None
    with storage.new_folder(out) as folder:
        if reference:
            proved = onnx_out.write(backbone, folder, reference)
        else:
            TARGETS[format].write(backbone, folder)
        keep_descent(folder, descent)
        ours, theirs = proof.outputs(backbone, images), _reloaded(format, folder, backbone, images)
        proved = proved if reference else proof.exact(ours, theirs, format)
        text = card.model_card(backbone, descent, found, format, proved, bool(changes) or int8)
        storage.write_text(folder / "README.md", text)
    megabytes = sum(file.stat().st_size for file in out.iterdir()) / 1e6
    timed = Exported(out / onnx_out.MODEL) if format == "onnx" else backbone
    say(proved)
    say(
        f"It takes {megabytes:,.1f} MB, and {_latency(timed, images):,.1f} ms an image on this CPU."
    )
    return proof.difference(ours, theirs)


def _check_request(out: Path, format: str | None, int8: bool) -> None:
    formats = ", ".join(TARGETS)
    require(format in (None, *TARGETS), f"There is no format {format!r}. Use one of {formats}.")
    require(not int8 or format in (None, "onnx"), "--int8 is only for --format onnx.")
    require(
        out.suffix.lower() not in (".onnx", ".pt", ".pth", ".bin", ".safetensors"),
        f"{out} is named like a file, but an export is a folder. Leave out {out.suffix}, and "
        f"choose with --format: {formats}.",
    )
    faults.check_utf8(out.resolve())
    storage.check_unused(out)


def _format_for(spec: BackboneSpec, asked: str | None) -> str:
    special = bool(spec.classes) and (spec.attentive or spec.task == "masks")
    if special and asked != "onnx":
        head = "an attentive head" if spec.attentive else "a head for masks"
        require(asked is None, f"{asked} cannot express {head}. Use --format onnx.")
        say(f"timm cannot express {head}, so this is written as ONNX.")
    format = asked or ("onnx" if special else "timm")
    require_packages(TARGETS[format].needs, f"The format {format}")
    return format


def _stretching(backbone: Backbone) -> Backbone:
    """Return it with the view that transformers can give, unless a head depends on its own."""
    lack = "transformers' processors cannot crop or pad images as this model does"
    require(not backbone.spec.classes, f"{lack}, so its answers would change. Use timm or onnx.")
    say(f"{lack}, so the export sees them whole, stretched to its size.")
    return with_spec(backbone, backbone.spec.seen_whole())


def _reloaded(format: str, folder: Path, backbone: Backbone, images: Tensor) -> list[Tensor]:
    try:
        return TARGETS[format].run(folder, backbone.spec, images)
    except InputError:
        raise
    except Exception as error:  # whatever the other library raises
        raise RunError(f"The export did not reload, so nothing was written: {error}") from None


def _latency(backbone: Backbone, images: Tensor) -> float:
    """Return the milliseconds that one image takes."""
    return 1000 * clock.seconds_each(lambda: backbone(images[:1]), seconds=0.2)
