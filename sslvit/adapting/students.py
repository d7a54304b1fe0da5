"""What `--student` names, as the recipe that trains it."""

from dataclasses import replace

import timm

from sslvit.errors import InputError, require, suggestion
from sslvit.interchange.locate import locate
from sslvit.run.config import RunConfig, load_config
from sslvit.runtime import yaml_config

_SMALL = {"vit": "eurosat/distill_vit", "swin": "eurosat/distill_swin"}
_PRETRAINED_LR = 3e-4  # a tenth of a fresh model's


def recipe_for(student: str, settings: list[str]) -> RunConfig:
    """The student sees all of an image, as the teacher does when its features are cached."""
    name, recipes = student.strip().lower(), yaml_config.recipes()
    recipe = recipes[_SMALL.get(name, "distill_vit_t")]
    config = load_config(recipe, [*settings, "backbone.stretch=true"])
    if name in _SMALL:
        return config
    require(name, "--student is empty. Name vit, swin, one of timm's architectures or a MODEL.")
    backbone = replace(config.backbone, pool=None, image_size=None)
    if name in timm.list_models():
        return replace(config, backbone=replace(backbone, name=name))
    try:
        locate(student)
    except InputError as error:
        raise InputError(
            f"--student {student} is not vit, swin or one of timm's architectures."
            f"{suggestion(name, [*_SMALL, *timm.list_models()])} Nor is it a MODEL: {error}"
        ) from None
    optim = replace(config.optim, lr=_PRETRAINED_LR, freeze_backbone=0.1, head_lr_scale=10)
    return replace(config, backbone=replace(backbone, weights=student), optim=optim)
