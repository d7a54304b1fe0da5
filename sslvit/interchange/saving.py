"""Saves a backbone, with any probe's head, as a model folder."""

from pathlib import Path

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import check_head
from sslvit.errors import require
from sslvit.interchange import timm_folder
from sslvit.interchange.onnx_in import FROZEN, OnnxBackbone
from sslvit.interchange.provenance import store_provenance
from sslvit.runtime import faults, storage


def check(backbone: Backbone, out: Path, on_patches: bool) -> None:
    """Refuse a probe that could not be saved to `out`, before time is spent on fitting it."""
    require(not isinstance(backbone, OnnxBackbone), f"Cannot save a probe of it. {FROZEN}")
    check_head(backbone, on_patches)
    faults.check_utf8(out.resolve())
    storage.check_unused(out)
    storage.make_folder(out.resolve().parent)


def save(model: Backbone, out: Path, provenance: list[str]) -> None:
    with storage.new_folder(out) as folder:
        timm_folder.write(model, folder)
        store_provenance(folder, provenance)
