"""Exports a model to timm, transformers or ONNX, and checks that it reloads unchanged."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from torch import Tensor, nn

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import reconfigure, with_spec
from sslvit.backbones.spec import BackboneSpec, Size, height_and_width
from sslvit.data.sources.opening import Data
from sslvit.errors import InputError, RunError, require, require_packages
from sslvit.interchange import check_images, hints, onnx_out, parity, timm_folder, transformers_out
from sslvit.interchange.agreement import Reference
from sslvit.interchange.card import model_card
from sslvit.interchange.load import load_weights
from sslvit.interchange.locate import locate
from sslvit.interchange.onnx_in import OnnxBackbone
from sslvit.interchange.provenance import provenance_of, store_provenance
from sslvit.interchange.transformers_processor import can_describe
from sslvit.runtime import clock, faults, storage
from sslvit.runtime.console import say, warn
from sslvit.runtime.run_folder import CHECKPOINT_STATE


class ExportFormat(NamedTuple):
    write: Callable[[Backbone, Path], object]
    run: Callable[[Path, Backbone, Tensor], list[Tensor]]  # features, and any logits
    needs: tuple[str, ...] = ()  # packages


def _run_timm(folder: Path, backbone: Backbone, images: Tensor) -> list[Tensor]:
    spec = backbone.spec

    def outputs(**args: Any) -> list[Tensor]:
        net: Any = timm.create_model(f"local-dir:{folder}", pretrained=True, **args).eval()
        x = net.forward_features(images)
        features = net.forward_head(x, pre_logits=True)
        return [features, net.forward_head(x)] if spec.classes else [features]

    if spec.eps is None:
        return outputs()
    exact = outputs(norm_layer=partial(nn.LayerNorm, eps=spec.eps))
    error = parity.difference(backbone, images, outputs())
    warn(
        f"timm's config has no place for this model's eps of {spec.eps:g}, so pass it as the "
        f"export's README.md shows. Without it, outputs differ by {error:.1e}."
    )
    return exact


def _run_onnx(folder: Path, backbone: Backbone, images: Tensor) -> list[Tensor]:
    return parity.outputs(OnnxBackbone(folder / onnx_out.MODEL), images)


FORMATS = {
    "timm": ExportFormat(timm_folder.write, _run_timm),
    "transformers": ExportFormat(transformers_out.write, transformers_out.run, ("transformers",)),
    "onnx": ExportFormat(onnx_out.write, _run_onnx, ("onnx", "onnxscript", "onnxruntime")),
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
    """Write a model for another library, and check that its outputs there are the same.

    Args:
        model: A run, a checkpoint, a model folder, a `.pth` file or a hub name.
        out: The folder to create. It also gets a model card, `README.md`.
        format: "timm", "transformers" or "onnx". By default "timm", but "onnx" for `int8`, an
            attentive head or a head for masks. Of a model with a decoder, the other two take the
            backbone alone.
        image_size: Pixels, as 224, "224x320" or (224, 320). By default the model's own.
        int8: Whether to quantise an ONNX export, as far as that keeps its predictions.
        data: The images to calibrate and check `int8` on. By default those that the head was
            fitted to, or made-up pictures if those are unknown.

    Returns:
        The largest difference of the reloaded export's outputs, as a share of the largest output,
        or for regression of each target's own scale.
    """
    out = Path(out).expanduser()
    _check_request(out, format, int8)
    require(int8 or data is None, "--data is only for --int8. Other exports are exact.")
    path = locate(model)  # once: a live run may save another checkpoint meanwhile
    given = model if hints.split(model)[1] else path
    provenance = provenance_of(path if (path / CHECKPOINT_STATE).is_file() else model)
    changes: Any = {} if image_size is None else {"image_size": height_and_width(image_size)}
    backbone = load_weights(given, **changes).eval()
    if backbone.decoder and format in ("timm", "transformers"):
        say(f"{format} has no such decoder, so this is the tuned backbone alone.")
        backbone, changes = reconfigure(backbone, classes=()).eval(), {"classes": ()}
    require(
        not (int8 and backbone.decoder),
        "--int8 does not take a decoder: its check would not notice a thin defect that is lost.",
    )
    format = _format_for(backbone.spec, "onnx" if int8 else format)
    if format == "transformers" and not can_describe(backbone.spec):
        backbone = _with_stretched_view(backbone).eval()
    weight_bytes = sum(tensor.nbytes for tensor in backbone.parameters())
    require(not int8 or weight_bytes < 2e9, "--int8 takes models of up to 2 GB. Leave it out.")
    images = parity.pictures(backbone, 3)  # more than the two that ONNX traces
    parity.check_finite(backbone, images)
    reference = Reference(backbone, check_images.choose(backbone, path, data)) if int8 else None
    with storage.new_folder(out) as folder:
        if reference:
            summary = onnx_out.write(backbone, folder, reference)
        else:
            FORMATS[format].write(backbone, folder)
        store_provenance(folder, provenance)
        error = parity.difference(backbone, images, _run_export(format, folder, backbone, images))
        summary = summary if reference else parity.check(backbone, error, format)
        text = model_card(backbone, provenance, path, format, summary, bool(changes) or int8)
        storage.write_text(folder / "README.md", text)
    megabytes = sum(file.stat().st_size for file in out.iterdir()) / 1e6
    timed = OnnxBackbone(out / onnx_out.MODEL) if format == "onnx" else backbone
    say(summary)
    milliseconds = 1000 * clock.seconds_each(lambda: timed(images[:1]), seconds=0.2)
    say(f"It takes {megabytes:,.1f} MB, and {milliseconds:,.1f} ms an image on this CPU.")
    return error


def _check_request(out: Path, format: str | None, int8: bool) -> None:
    formats = ", ".join(FORMATS)
    require(format in (None, *FORMATS), f"There is no format {format!r}. Use one of {formats}.")
    require(not int8 or format in (None, "onnx"), "--int8 is only for --format onnx.")
    require(
        out.suffix.lower() not in (".onnx", ".pt", ".pth", ".bin", ".safetensors"),
        f"{out} is named like a file, but an export is a folder. Leave out {out.suffix}, and "
        f"choose with --format: {formats}.",
    )
    faults.check_utf8(out.resolve())
    storage.check_unused(out)


def _format_for(spec: BackboneSpec, asked: str | None) -> str:
    onnx_only = bool(spec.classes) and (spec.attentive or spec.predicts_masks)
    if onnx_only and asked != "onnx":
        head = "an attentive head" if spec.attentive else "a head for masks"
        require(asked is None, f"{asked} cannot express {head}. Use --format onnx.")
        say(f"timm cannot express {head}, so this is written as ONNX.")
    format = asked or ("onnx" if onnx_only else "timm")
    require_packages(FORMATS[format].needs, f"The format {format}")
    return format


def _with_stretched_view(backbone: Backbone) -> Backbone:
    """Return the backbone with a view that transformers can give, or refuse if it has a head."""
    lack = "transformers' processors cannot crop or pad images as this model does"
    require(not backbone.spec.classes, f"{lack}, so its answers would change. Use timm or onnx.")
    say(f"{lack}, so the export sees them whole, stretched to its size.")
    return with_spec(backbone, backbone.spec.seen_whole())


def _run_export(format: str, folder: Path, backbone: Backbone, images: Tensor) -> list[Tensor]:
    try:
        return FORMATS[format].run(folder, backbone, images)
    except InputError:
        raise
    except Exception as error:  # whatever the other library raises
        raise RunError(f"The export did not reload, so nothing was written: {error}") from None
