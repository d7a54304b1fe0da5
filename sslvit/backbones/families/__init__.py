"""One file for each family of timm models."""

import timm

from sslvit.backbones.base import Backbone
from sslvit.runtime import plugins


def available() -> list[type[Backbone]]:
    return list(plugins.discover(__name__, Backbone).values())


def of(architecture: str) -> type[Backbone] | None:
    """The family of one of timm's model names."""
    for family in available():
        if timm.models.is_model_in_modules(architecture, [family.timm_module]):
            return family
    return None


def in_words() -> str:
    return " and ".join(f"{family.family}s" for family in available())
