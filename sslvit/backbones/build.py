"""From a spec, or from another backbone, to a backbone of the right family."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sslvit.backbones import families
from sslvit.backbones.base import Backbone, Weights
from sslvit.backbones.spec import BackboneSpec
from sslvit.errors import InputError


def family_of(architecture: str) -> type[Backbone]:
    if family := families.of(architecture):
        return family
    raise InputError(f"It is a {architecture}, and sslvit takes only timm's {families.in_words()}.")


def create(spec: BackboneSpec, weights: Weights | None = None) -> Backbone:
    return family_of(spec.architecture)(spec, weights)


def adapt(backbone: Backbone, window: int | None = None, **changes: Any) -> Backbone:
    """The same weights under a changed spec. Other `classes` get a head of zeros."""
    size = changes.get("image_size", backbone.image_size)
    return with_spec(backbone, backbone.spec_at(size, window).changed(**changes))


def with_spec(backbone: Backbone, spec: BackboneSpec) -> Backbone:
    if spec == backbone.spec:
        return backbone
    if reused := backbone.reused_as(spec):
        return reused
    backbone.check(spec)
    weights = backbone.weights_for(spec)
    if spec.channels != backbone.spec.channels:
        _change_channels(weights, backbone.spec, spec)
    if spec.classes != backbone.spec.classes:
        head = f"{backbone.classifier}."
        weights = {name: tensor for name, tensor in weights.items() if not name.startswith(head)}
        if spec.classes:
            weights[f"{head}weight"] = torch.zeros(len(spec.classes), backbone.dim)
            weights[f"{head}bias"] = torch.zeros(len(spec.classes))
        return create(replace(spec, attentive=False), weights)
    return create(spec, weights | backbone.pooling_weights())


def with_head(
    backbone: Backbone, weight: Tensor, bias: Tensor, pooling: Weights | None = None, **changes: Any
) -> Backbone:
    """With this linear head [classes, D], behind an attentive `pooling` if there is one."""
    bare = adapt(backbone, classes=(), pool=changes.get("pool", backbone.spec.pool))
    head = {f"{bare.classifier}.weight": weight, f"{bare.classifier}.bias": bias}
    spec = bare.spec.changed(attentive=bool(pooling), **changes)
    return create(spec, bare.net.state_dict() | head | (pooling or {}))


def _change_channels(weights: Weights, old: BackboneSpec, new: BackboneSpec) -> None:
    """The features stay those of the first channels: a further one starts with a zero filter.

    With fewer channels, the last one stands for all that follow it, as grey does for RGB.
    """
    filters = weights["patch_embed.proj.weight"]  # [D, C, p, p]
    widened = filters.new_zeros(len(filters), new.channels, *filters.shape[2:])
    shift = filters.new_zeros(len(filters))
    for channel in range(old.channels):
        source = min(channel, new.channels - 1)
        widened[:, source] += filters[:, channel] * (new.std[source] / old.std[channel])
        offset = (new.mean[source] - old.mean[channel]) / old.std[channel]
        shift += filters[:, channel].sum(dim=(1, 2)) * offset
    weights["patch_embed.proj.weight"] = widened
    if "patch_embed.proj.bias" in weights:
        weights["patch_embed.proj.bias"] = weights["patch_embed.proj.bias"] + shift
