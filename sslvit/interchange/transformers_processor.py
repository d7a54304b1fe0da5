"""transformers' image processors, read into a spec and written from one."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from sslvit.backbones.spec import BackboneSpec, Size, height_and_width
from sslvit.errors import require
from sslvit.interchange.timm_folder import per_channel
from sslvit.runtime import storage
from sslvit.runtime.console import warn
from sslvit.runtime.storage import Json

_RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
_VIT = {"size": 224, "crop_size": 224, "resample": 2, "image_mean": 0.5, "image_std": 0.5}
_VIT |= {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}
_CLIP = {"resample": 3, "do_center_crop": True}
_BY_SHORT_SIDE = ("Bit", "CLIP", "ConvNext")  # where the size is one number
# What each processor does where its file is silent, if that is not what ViT's does.
_DEFAULTS: dict[str, Json] = {
    "ViT": {},
    "Siglip": {"resample": 3},
    "Beit": {"resample": 3},
    "DeiT": _CLIP | {"size": 256},
    "Bit": _CLIP | {"image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD},
    "CLIP": _CLIP | {"image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD},
    "ConvNext": {"size": 384, "resample": 3, "crop_pct": 0.875},
    "DINOv3ViT": {"image_mean": IMAGENET_DEFAULT_MEAN, "image_std": IMAGENET_DEFAULT_STD},
}
_CURE = "Describe it as a ViTImageProcessor or BitImageProcessor that resizes, then crops."


def read(spec: BackboneSpec, path: Path) -> tuple[BackboneSpec, Size]:
    """Return `spec` with the preprocessing of the file at `path`, and the image size it gives."""
    if not path.is_file():
        warn(f"{path} is missing, so ImageNet's usual preprocessing is assumed.")
        return spec, spec.image_size
    given = {key: value for key, value in storage.read_json(path).items() if value is not None}
    name = given.get("image_processor_type") or given.get("feature_extractor_type", "ViT")
    kind = re.sub("(ImageProcessor|FeatureExtractor).*", "", name)
    require(kind in _DEFAULTS, f"sslvit cannot follow the {name} of {path}. {_CURE}")
    view: Json = _VIT | _DEFAULTS[kind] | given

    full, size, by_short_side = _sizes(view, kind, spec.image_size)
    share = size[0] / full[0]
    require(
        share <= 1
        and not view.get("do_pad")
        and (view["do_resize"] or not view.get("do_center_crop")),
        f"sslvit cannot follow {path}, which pads images or crops them unresized. {_CURE}",
    )
    white = 255 * (view["rescale_factor"] if view["do_rescale"] else 1)  # ours is 1

    def on_our_scale(key: str, unnormalised: float) -> tuple[float, ...]:
        values = view[key] if view["do_normalize"] else unnormalised
        values = values if isinstance(values, list | tuple) else [values]
        return per_channel([value / white for value in values], spec.channels)

    return replace(
        spec,
        mean=on_our_scale("image_mean", 0.0),
        std=on_our_scale("image_std", 1.0),
        # timm rounds size / crop_pct down.
        crop_pct=share if int(size[0] / share) == full[0] else math.nextafter(share, 0),
        view_by="dinov3" if kind == "DINOv3ViT" else "transformers",
        crop_mode="center" if by_short_side else "squash",
        interpolation=_RESAMPLING[view["resample"]],
    ), size


def can_describe(spec: BackboneSpec) -> bool:
    """Return whether a processor shows the model the same part of an image."""
    square = spec.image_size[0] == spec.image_size[1]
    stretches = spec.crop_mode == "squash" or spec.view_by != "timm"
    return stretches or (spec.crop_mode == "center" and square)


def describe(spec: BackboneSpec) -> Json:
    """Return the preprocessor config that gives the spec's evaluation view."""
    height, width = spec.image_size
    rows, columns = (math.floor(side / spec.crop_pct) for side in spec.image_size)
    by_short_side = spec.crop_mode != "squash" and height == width
    kind = "DINOv3ViT" if spec.view_by == "dinov3" else "Bit"  # both can resize, then crop
    return {
        "image_processor_type": f"{kind}ImageProcessor",
        "do_convert_rgb": spec.channels == 3 and not spec.band_ranges,
        "do_resize": True,
        "size": {"shortest_edge": rows} if by_short_side else {"height": rows, "width": columns},
        "resample": {name: code for code, name in _RESAMPLING.items()}[spec.interpolation],
        "do_center_crop": True,
        "crop_size": {"height": height, "width": width},
        "do_rescale": True,
        "do_normalize": True,
        "image_mean": spec.mean,
        "image_std": spec.std,
    }


def _sizes(view: Json, kind: str, own: Size) -> tuple[Size, Size, bool]:
    """Return the sizes after resizing and after cropping, and whether it goes by the short side."""
    resized = view["size"] if view["do_resize"] else own
    if isinstance(resized, int) and kind in _BY_SHORT_SIDE:
        resized = {"shortest_edge": resized}
    short = resized.get("shortest_edge") if isinstance(resized, dict) else None
    full = _sides(short or resized)
    if kind == "ConvNext" and short:
        if short < 384:
            return _sides(int(short / view["crop_pct"])), full, True
        return full, full, False  # it stretches the whole image
    return full, _sides(view["crop_size"]) if view.get("do_center_crop") else full, bool(short)


def _sides(size: Any) -> Size:
    return (size["height"], size["width"]) if isinstance(size, dict) else height_and_width(size)
