"""A backbone as the folder that timm loads. An export is one, and every checkpoint holds one."""

import inspect
import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset

from sslvit.backbones.base import Backbone, Weights
from sslvit.backbones.build import create, family_of
from sslvit.backbones.spec import BackboneSpec
from sslvit.errors import require
from sslvit.interchange import tensors
from sslvit.runtime import storage

BACKBONE = storage.Format("sslvit-backbone", 2)
CONFIG = "config.json"
_STAMPED: tuple[str, ...] = ("pool", "value_range", "view_by", "position_resize", "eps", "task")
_STAMPED += ("bands", "band_ranges", "eight_bit", "stretch", "attentive")
_IN_THE_SPEC = {"img_size", "global_pool", "fc_norm", "num_classes", "in_chans"}
_OURS_TO_CHOOSE = {"drop_path_rate", "dynamic_img_size", "strict_img_size", "weight_init", "device"}


def write(backbone: Backbone, folder: Path, weights: Weights | None = None) -> None:
    spec = backbone.spec
    args, classes = backbone.model_args(spec), len(spec.classes)
    # Written in full, so that nothing is inherited from the architecture's stock weights.
    config = {
        "architecture": spec.architecture,
        "num_classes": classes,
        "num_features": backbone.dim,
        "global_pool": args["global_pool"],
        **({"label_names": spec.classes} if classes else {}),
        "model_args": args,
        "pretrained_cfg": spec.preprocessing()
        | {
            "fixed_input_size": True,
            "num_classes": classes,
            # Given its name, timm would take the filters for RGB ones to be adapted.
            "first_conv": "patch_embed.proj" if spec.channels in (1, 3) else None,
            "classifier": backbone.classifier,
        },
        "sslvit": stamp(spec) | {"temperature": backbone.temperature},
    }
    storage.write_json(folder / CONFIG, config)
    weights = weights or backbone.net.state_dict() | backbone.pooling_weights()
    tensors.write_tensors(folder / tensors.WEIGHTS, weights)


def stamp(spec: BackboneSpec) -> dict[str, Any]:
    """Our entry in a config.json: what the other library's own keys cannot say."""
    return BACKBONE.stamp() | {key: getattr(spec, key) for key in _STAMPED}


def with_stamp(spec: BackboneSpec, config: dict[str, Any], folder: Path) -> BackboneSpec:
    if "sslvit" not in config:
        return spec
    own = config["sslvit"]
    BACKBONE.check(own, folder / CONFIG)
    own = {"eight_bit": own["version"] == 1} | own
    return replace(spec, **{key: _tuples(own[key]) for key in _STAMPED if key in own})


def _tuples(stored: Any) -> Any:
    return tuple(map(_tuples, stored)) if isinstance(stored, list) else stored


def per_channel(values: Sequence[float], channels: int) -> tuple[float, ...]:
    """Of a mean or standard deviation. Many a model of other channels states ImageNet's three."""
    return tuple(itertools.islice(itertools.cycle(values), channels))


def read(folder: Path, config: dict[str, Any]) -> Backbone:
    name, view = config["architecture"], config.get("pretrained_cfg", config)
    family = family_of(name)
    args: Any = config.get("model_args") or {}
    known = inspect.signature(family.timm_class).parameters
    require(args.keys() <= known.keys(), f"Unknown model_args: {sorted(args.keys() - known)}.")
    args = {key: value for key, value in args.items() if key not in _OURS_TO_CHOOSE}
    with torch.device("meta"):
        net: Any = timm.create_model(name, **args | {"img_size": tuple(view["input_size"][1:])})
    require(net.global_pool in ("token", "avg"), f"sslvit has no {net.global_pool} pooling.")

    shown, weights = family.from_timm(net, tensors.read_weights(folder))
    args = shown | {key: value for key, value in args.items() if key not in _IN_THE_SPEC}
    pool: Any = "mean_norm" if "fc_norm.weight" in weights else "mean"
    if net.global_pool == "token":  # for one token, the norm is the same before and after
        pool, weights = "cls", {key.replace("fc_norm.", "norm."): t for key, t in weights.items()}
    spec = BackboneSpec(
        architecture=name,
        args=args,
        image_size=net.patch_embed.img_size,
        pool=pool,
        mean=per_channel(view["mean"], net.patch_embed.proj.in_channels),
        std=per_channel(view["std"], net.patch_embed.proj.in_channels),
        crop_pct=view.get("crop_pct") or 0.875,
        crop_mode=view.get("crop_mode") or "center",
        interpolation=view.get("interpolation") or "bicubic",
        position_resize=family.position_resizes[0],
    )
    classes = len(weights.get(f"{family.classifier}.weight", ()))
    spec = replace(spec, classes=_class_names(config, classes))
    for part in ("weight", "bias") if classes else ():
        weights[f"{family.classifier}.{part}"] /= config.get("sslvit", {}).get("temperature", 1)
    return create(with_stamp(spec, config, folder), weights)


def _class_names(config: dict[str, Any], count: int) -> tuple[str, ...]:
    names = config.get("label_names") or config.get("pretrained_cfg", {}).get("label_names")
    if names and len(names) == count:
        return tuple(map(str, names))
    if subset := infer_imagenet_subset({"num_classes": count}):  # timm's own convention
        return tuple(map(ImageNetInfo(subset).index_to_description, range(count)))
    return tuple(map(str, range(count)))
