"""From a spec, or from another backbone, to a backbone of the right family."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sslvit.backbones import families
from sslvit.backbones.base import Backbone, Weights
from sslvit.backbones.spec import BackboneSpec
from sslvit.errors import require


def create(spec: BackboneSpec, weights: Weights | None = None) -> Backbone:
    family = families.AnyTimm if spec.pool == "own" else families.of(spec.architecture)
    return family(spec, weights)


def adapt(backbone: Backbone, window: int | None = None, **changes: Any) -> Backbone:
    """The same weights under a changed spec. Other `classes` get a head of zeros."""
    size = changes.get("image_size", backbone.image_size)
    return with_spec(backbone, backbone.spec_at(size, window).changed(**changes))


def with_spec(backbone: Backbone, spec: BackboneSpec) -> Backbone:
    if spec == backbone.spec or (spec := backbone.check(spec)) == backbone.spec:
        return backbone
    if reused := backbone.reused_as(spec):
        return reused
    weights = backbone.weights_for(spec)
    if spec.channels != backbone.spec.channels:
        _change_channels(weights, backbone, spec)
    if spec.classes != backbone.spec.classes:
        return create(replace(spec, attentive=False), backbone.with_blank_head(weights, spec))
    return create(spec, weights | backbone.pooling_weights())


def with_head(
    backbone: Backbone, weight: Tensor, bias: Tensor, pooling: Weights | None = None, **changes: Any
) -> Backbone:
    """With this linear head [classes, D], behind an attentive `pooling` if there is one."""
    bare = adapt(backbone, classes=(), pool=changes.get("pool", backbone.spec.pool))
    spec = bare.check(bare.spec.changed(attentive=bool(pooling), **changes))
    headed = create(spec, bare.with_blank_head(bare.net.state_dict(), spec) | (pooling or {}))
    headed.set_head(weight, bias)
    return headed


def check_head(backbone: Backbone, on_patches: bool) -> None:
    """Refuses now what `with_head` would refuse after the long work."""
    if backbone.spec.pool == "own":
        weight, task = torch.eye(2, backbone.dim), "masks" if on_patches else "classification"
        with_head(backbone, weight, torch.zeros(2), classes=("a", "b"), task=task)


def _change_channels(weights: Weights, backbone: Backbone, new: BackboneSpec) -> None:
    """The features stay those of the first channels: a further one starts with a zero filter.

    With fewer channels, the last one stands for all that follow it, as grey does for RGB.
    """
    old = backbone.spec
    stems = {name: weights.get(f"{name}.weight", Tensor()) for name in backbone.first_convs}
    require(
        stems and all(each.ndim == 4 and each.shape[1] == old.channels for each in stems.values()),
        f"The first layer of {old.architecture} takes only {old.channels} channels. Choose as many "
        "with data.bands.",
    )
    for name, filters in stems.items():  # [D, C, p, p]
        widened = filters.new_zeros(len(filters), new.channels, *filters.shape[2:])
        shift = filters.new_zeros(len(filters))
        for channel in range(old.channels):
            source = min(channel, new.channels - 1)
            widened[:, source] += filters[:, channel] * (new.std[source] / old.std[channel])
            offset = (new.mean[source] - old.mean[channel]) / old.std[channel]
            shift += filters[:, channel].sum(dim=(1, 2)) * offset
        weights[f"{name}.weight"] = widened
        if f"{name}.bias" in weights:
            weights[f"{name}.bias"] = weights[f"{name}.bias"] + shift
