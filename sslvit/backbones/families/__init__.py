"""One file for each family of timm models."""

from typing import Any

import timm

from sslvit.backbones.base import Backbone
from sslvit.backbones.families.any_timm import AnyTimm
from sslvit.runtime import plugins


def available() -> list[type[Backbone]]:
    return list(plugins.discover(__name__, Backbone).values())


def find(architecture: str, net: Any = None) -> type[Backbone]:
    """Return the family of a timm model name if it supports that `net`, or else `AnyTimm`."""
    for family in available():
        named = timm.models.is_model_in_modules(architecture, family.timm_modules)
        if named and (net is None or family.supports(net)):
            return family
    return AnyTimm
