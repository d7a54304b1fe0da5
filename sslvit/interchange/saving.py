"""A backbone, with any probe's head, as a MODEL."""

from pathlib import Path
from typing import Any

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import check_head
from sslvit.errors import require
from sslvit.interchange import timm_folder
from sslvit.interchange.descent import keep_descent
from sslvit.interchange.onnx_in import FROZEN, Exported
from sslvit.runtime import faults, storage


def check(backbone: Backbone, out: Path, on_patches: bool) -> None:
    """Before the long work."""
    require(not isinstance(backbone, Exported), f"Cannot save a probe of it. {FROZEN}")
    check_head(backbone, on_patches)
    faults.check_utf8(out.resolve())
    storage.check_unused(out)
    storage.make_folder(out.resolve().parent)


def save_probe(
    model: Backbone, out: Path, descent: list[str], labelled: int, score: dict[str, Any]
) -> None:
    held_out = "by cross-validation" if "folds" in score else "on held-out images"
    stage = (
        f"Given a head by `sslvit probe`, from {labelled:,} labelled images. At that image size, "
        f"{'x'.join(map(str, model.image_size))}, it scored {score['metric']} "
        f"{score['score']:.2f}% {held_out}."
    )
    save(model, out, [*descent, stage])


def save(model: Backbone, out: Path, descent: list[str]) -> None:
    with storage.new_folder(out) as folder:
        timm_folder.write(model, folder)
        keep_descent(folder, descent)
