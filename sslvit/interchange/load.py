"""From what the user calls MODEL to a backbone."""

from pathlib import Path
from typing import cast, get_args

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import adapt
from sslvit.backbones.spec import Pool, PositionResize, height_and_width
from sslvit.errors import InputError, require
from sslvit.interchange import timm_folder
from sslvit.run_folder import CHECKPOINT, CHECKPOINT_BACKBONE, CHECKPOINT_STATE, RunFolder


def load_backbone(
    model: str | Path,
    image_size: int | list[int] | tuple[int, int] | None = None,
    pool: str | None = None,
    position_resize: PositionResize | None = None,
) -> Backbone:
    require(pool in (None, *get_args(Pool)), f"Unknown pooling {pool}. Use cls or mean.")
    size = None if image_size is None else height_and_width(image_size)
    backbone = timm_folder.read(_locate(Path(model).expanduser()))
    return adapt(backbone, size, cast(Pool | None, pool), position_resize)


def _locate(path: Path) -> Path:
    run = RunFolder(path)
    if run.marker.is_file():
        latest = run.latest_checkpoint()
        if latest is None:
            raise InputError(f"The run {path} has no checkpoint yet. Let it train for longer.")
        path = latest
    if (path / CHECKPOINT_STATE).is_file():
        CHECKPOINT.read(path / CHECKPOINT_STATE)
        return path / CHECKPOINT_BACKBONE
    require(
        (path / timm_folder.CONFIG).is_file(),
        f"No model at {path}. Give a run folder, one folder under its checkpoints/, "
        "or a folder from `sslvit export`.",
    )
    return path
