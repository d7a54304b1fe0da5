"""From a spec, or from another backbone, to a ViT or a Swin."""

from dataclasses import replace
from typing import Any

import torch

from sslvit.backbones.base import Backbone, Weights
from sslvit.backbones.families.swin import Swin
from sslvit.backbones.families.vit import ViT
from sslvit.backbones.spec import BackboneSpec


def create(spec: BackboneSpec, weights: Weights | None = None) -> Backbone:
    return Swin(spec, weights) if spec.is_swin else ViT(spec, weights)


def adapt(backbone: Backbone, window: int | None = None, **changes: Any) -> Backbone:
    """The same weights under a changed spec. Other `classes` get a head of zeros."""
    size = changes.get("image_size", backbone.image_size)
    spec = backbone.spec
    if window and spec.is_swin:
        spec = replace(spec, args=spec.args | {"window_size": window})
    elif size != backbone.image_size:
        spec = backbone.spec_at(size)
    spec = spec.changed(**changes)
    if spec == backbone.spec:
        return backbone
    weights = backbone.weights_for(spec)
    if spec.classes != backbone.spec.classes:
        weights = {name: each for name, each in weights.items() if not name.startswith("head.")}
        if spec.classes:
            weights[f"{spec.head}.weight"] = torch.zeros(len(spec.classes), backbone.dim)
            weights[f"{spec.head}.bias"] = torch.zeros(len(spec.classes))
    return create(spec, weights)
