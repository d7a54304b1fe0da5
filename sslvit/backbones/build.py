"""From a spec, or from another backbone, to a backbone of the right family."""

from typing import Any

import torch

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
    spec = backbone.spec_at(size, window).changed(**changes)
    if spec == backbone.spec:
        return backbone
    backbone.check(spec)
    weights = backbone.weights_for(spec)
    if spec.classes != backbone.spec.classes:
        head = f"{backbone.classifier}."
        weights = {name: tensor for name, tensor in weights.items() if not name.startswith(head)}
        if spec.classes:
            weights[f"{head}weight"] = torch.zeros(len(spec.classes), backbone.dim)
            weights[f"{head}bias"] = torch.zeros(len(spec.classes))
    return create(spec, weights)
