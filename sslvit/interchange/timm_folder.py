"""Reads and writes the folder that timm loads. An export is one, and every checkpoint holds one."""

import inspect
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset

from sslvit.backbones import families
from sslvit.backbones.base import BUILD_ERRORS, Backbone, Weights
from sslvit.backbones.build import create
from sslvit.backbones.families.any_timm import AnyTimm, is_sized
from sslvit.backbones.spec import BackboneSpec, Size, height_and_width, load_strictly
from sslvit.errors import InputError, require
from sslvit.interchange import tensors
from sslvit.runtime import storage
from sslvit.runtime.storage import Json

BACKBONE = storage.Format("sslvit-backbone", 3)
CONFIG = "config.json"
DECODER = "decoder.safetensors"  # apart from the weights, so that timm still loads those
_STAMPED: tuple[str, ...] = ("pool", "value_range", "view_by", "position_resize", "eps", "task")
_STAMPED += ("bands", "band_ranges", "band_colours", "eight_bit", "stretch", "attentive")
_STAMPED += ("decoder", "zoom", "min_region")
_IN_THE_SPEC = {"img_size", "global_pool", "fc_norm", "use_fc_norm", "num_classes", "in_chans"}
_OURS_TO_CHOOSE = {"drop_path_rate", "dynamic_img_size", "strict_img_size", "weight_init"}
# These tell timm where to load from, or to build something other than the model.
_FOR_THE_FACTORY = {"features_only", "pruned"}.union(
    inspect.signature(timm.create_model).parameters,
    inspect.signature(timm.models.build_model_with_cfg).parameters,
)
# transformers' `problem_type`, by task.
PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "tags": "multi_label_classification",
    "regression": "regression",
}


def write(backbone: Backbone, folder: Path, weights: Weights | None = None) -> None:
    spec = backbone.spec
    args, classes = backbone.model_args(spec), spec.linear_outputs
    # Written in full, so that nothing is inherited from the architecture's stock weights.
    config = {
        "architecture": spec.architecture,
        "num_classes": classes,
        "num_features": backbone.dim,
        **({"global_pool": args["global_pool"]} if "global_pool" in args else {}),
        **({"label_names": spec.classes} if spec.classes else {}),
        "model_args": args,
        "pretrained_cfg": spec.preprocessing()
        | {
            "fixed_input_size": spec.pool != "own" or is_sized(spec.architecture),
            "num_classes": classes,
            # Given its name, timm would take the filters for RGB ones to be adapted.
            "first_conv": _one_or_many(backbone.first_convs) if spec.channels in (1, 3) else None,
            "classifier": _one_or_many(backbone.classifiers),
        },
        "sslvit": stamp(spec) | {"temperature": backbone.temperature},
    }
    storage.write_json(folder / CONFIG, config)
    weights = weights or backbone.net.state_dict() | backbone.pooling_weights()
    if spec.pool == "own":  # CoaT's blocks share tensors, which safetensors refuses
        weights = {name: tensor.clone() for name, tensor in weights.items()}
    tensors.write_tensors(folder / tensors.WEIGHTS, weights)
    if backbone.decoder:
        tensors.write_tensors(folder / DECODER, backbone.decoder.state_dict())


def stamp(spec: BackboneSpec) -> Json:
    """Return our entry in a config.json, which holds what the other library's keys cannot say."""
    return BACKBONE.stamp() | {key: getattr(spec, key) for key in _STAMPED}


def with_stamp(spec: BackboneSpec, config: Json, folder: Path) -> BackboneSpec:
    """Return `spec` with the fields that `stamp` stored in `config`, if sslvit wrote it."""
    if "sslvit" not in config:
        return spec
    own = config["sslvit"]
    BACKBONE.check(own, folder / CONFIG)
    own = {"eight_bit": own["version"] == 1} | own
    return replace(spec, **{key: _tuples(own[key]) for key in _STAMPED if key in own})


def per_channel(values: Sequence[float], channels: int) -> tuple[float, ...]:
    """Return a mean or std for so many channels. Like timm, average one for other channels."""
    return tuple(values) if len(values) == channels else (sum(values) / len(values),) * channels


def mlp_ratio(hidden: int, width: int) -> float:
    """Return a ratio that gives `hidden` once timm has rounded its product with `width` down."""
    return hidden / width if hidden % width == 0 else (hidden + 0.5) / width


def read(folder: Path, config: Json) -> tuple[Backbone, Size]:
    """Return the backbone at the size of its positions, and the size its preprocessing gives."""
    name, view = config["architecture"], config.get("pretrained_cfg", config)
    own = config.get("sslvit", {})
    require(timm.is_model(name), f"timm {timm.__version__} has no model {name}. Upgrade timm.")
    name, args = name.partition(".")[0], safe_args(config.get("model_args") or {})
    weights = tensors.read_weights(folder)
    channels, *sides = view["input_size"]
    size = wanted = height_and_width(sides)
    fixed = view.get("fixed_input_size", True)
    if is_sized(name) and args.get("img_size") and (fixed or "pos_embed" in weights):
        size = height_and_width(args["img_size"])
        wanted = size if fixed else wanted  # older timm kept the stock model's input_size
    stated_classes = config.get("num_classes", view.get("num_classes"))
    stated = {"in_chans": channels, "num_classes": stated_classes}
    sized: Any = {"img_size": size} if is_sized(name) else {}
    try:
        with torch.device("meta"):
            net: Any = timm.create_model(name, **stated | args | sized)
    except BUILD_ERRORS as error:
        raise InputError(f"timm cannot build {name} with its model_args: {error}.") from None

    family = AnyTimm if own.get("pool") == "own" else families.find(name, None if own else net)
    classes = net.num_classes
    if family is AnyTimm:
        ours = {"num_classes", "in_chans", "drop_path_rate", *sized}
    else:
        shown, weights = family.from_timm(net, weights)
        args, ours = shown | args, _IN_THE_SPEC | _OURS_TO_CHOOSE
        if net.global_pool == "token":  # for one token, the norm is the same before and after
            weights = {key.replace("fc_norm.", "norm."): t for key, t in weights.items()}
        classes = net.num_classes = len(weights.get(f"{family.classifiers[0]}.weight", ()))
    channels = args.get("in_chans") or channels
    spec = BackboneSpec(
        architecture=name,
        args={key: value for key, value in args.items() if key not in ours},
        image_size=size,
        pool=family.pool_of(net),
        mean=per_channel(view["mean"], channels),
        std=per_channel(view["std"], channels),
        crop_pct=view.get("crop_pct") or 0.875,
        crop_mode=view.get("crop_mode") or "center",
        interpolation=view.get("interpolation") or "bicubic",
        position_resize=family.position_resizes[0],
    )
    classes = len(config["label_names"]) if own.get("decoder") else classes
    spec = with_classes(with_stamp(spec, config, folder), config, classes)
    if family is AnyTimm and weights and not spec.attentive:
        with suppress(*BUILD_ERRORS):  # then `create` names the tensors that do not fit
            if weights.keys() != net.state_dict().keys():
                weights = AnyTimm.load_through_timm(spec, weights, spec)
    backbone = create(spec, weights)
    if backbone.decoder:
        require((folder / DECODER).is_file(), f"It has no {DECODER}. Copy it again.")
        load_strictly(backbone.decoder, tensors.read_tensors(folder / DECODER))
    with torch.no_grad():
        for parameter in (each for layer in backbone.head_layers() for each in layer.parameters()):
            parameter /= own.get("temperature", 1)
    return backbone, wanted


def safe_args(args: Json) -> Json:
    """Pass only numbers and plain words on to timm, so that no file, URL or loader can be named."""

    def plain(value: Any) -> bool:
        if isinstance(value, dict | list):
            return all(map(plain, value.values() if isinstance(value, dict) else value))
        return not isinstance(value, str) or bool(re.fullmatch(r"[\w-]*", value))

    args = {key: value for key, value in args.items() if key not in ("device", "dtype")}
    odd = sorted(key for key in args if key in _FOR_THE_FACTORY or not plain(args[key]))
    require(not odd, f"Unknown model_args: {odd}. Take them out of its {CONFIG}.")
    return args


def with_classes(spec: BackboneSpec, config: Json, count: int) -> BackboneSpec:
    """Return `spec` with a head of `count` outputs. One of no stated task is a tag."""
    ours = "sslvit" in config and "architecture" in config  # then the stamp has the last word
    tasks = {problem: task for task, problem in PROBLEM_TYPES.items()} if count else {}
    task = tasks.get(config.get("problem_type", ""), spec.task)
    if task == "classification" and count == 1 and not ours:  # as in transformers' pipeline
        task = "tags"
    return replace(spec, classes=_class_names(config, count), task=task)


def _one_or_many(names: tuple[str, ...]) -> str | tuple[str, ...]:
    return names[0] if len(names) == 1 else names


def _tuples(stored: Any) -> Any:
    return tuple(map(_tuples, stored)) if isinstance(stored, list) else stored


def _class_names(config: Json, count: int) -> tuple[str, ...]:
    """Read class names from a list or a mapping by number. A gap is named by its number."""
    keys, places = ("label_names", "labels", "id2label"), (config, config.get("pretrained_cfg", {}))
    names = next((place[key] for place in places for key in keys if place.get(key)), None)
    names = names or {number: name for name, number in (config.get("label2id") or {}).items()}
    if not names and "architecture" in config:  # timm's own convention
        subset = infer_imagenet_subset({"num_classes": count})
        names = list(map(ImageNetInfo(subset).index_to_description, range(count))) if subset else []
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    known = {int(number): str(name) for number, name in pairs}
    return tuple(known.get(number, str(number)) for number in range(count))
