"""Hands a backbone to people who have only timm, after proving that it arrives unchanged."""

from pathlib import Path

import timm
import torch

from sslvit import storage
from sslvit.backbones.base import Backbone
from sslvit.errors import RunError
from sslvit.interchange import timm_folder

TOLERANCE = 1e-5


def export_timm(backbone: Backbone, out: Path) -> float:
    """Returns the largest difference between our features and those of the reloaded export."""
    with storage.new_folder(out) as partial:
        timm_folder.write(backbone, partial)
        reloaded = timm.create_model(f"local-dir:{partial}", pretrained=True).eval()
        shape = backbone.spec.preprocessing()["input_size"]
        images = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
        with torch.inference_mode():
            error = (reloaded(images) - backbone.eval()(images).pooled).abs().max().item()
        if not error <= TOLERANCE:
            raise RunError(
                f"Reloaded in timm, features differ by {error:.1e}. Nothing was written."
            )
    return error
