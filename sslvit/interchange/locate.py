"""From what the user calls MODEL to a file or folder on this machine."""

import re
from pathlib import Path

import timm

from sslvit.errors import InputError, require
from sslvit.interchange import hub
from sslvit.run_folder import CHECKPOINT_BACKBONE, CHECKPOINT_STATE, RunFolder, damage

KINDS = (
    "Give a run folder, one of its checkpoints, a timm or transformers folder, a .pth file, "
    "or a hub name such as facebook/dinov2-small."
)


def locate(model: str | Path) -> Path:
    path = Path(model).expanduser()
    if str(model) and path.exists():
        run = RunFolder(path)
        if not run.marker.is_file():
            fault = (path / CHECKPOINT_STATE).exists() and damage(path, CHECKPOINT_BACKBONE)
            require(not fault, f"The checkpoint {path} is damaged: {fault}. Take another.")
            return path
        if latest := run.latest_checkpoint(CHECKPOINT_BACKBONE):
            return latest
        raise InputError(f"The run {path} has no checkpoint yet. Let it train for longer.")

    name = str(model).removeprefix("hf-hub:")
    name = f"timm/{name}" if "/" not in name and "." in name and timm.is_model(name) else name
    # `runs/typo` is a mistyped path, which is no business of the hub's.
    local = path.parent != Path() and path.parent.is_dir()
    on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not local
    require(on_hub, f"No model at {path}. {KINDS}")
    try:
        return hub.download(name)
    except Exception as error:  # from the hub's client, its HTTP library or the disk
        raise InputError(
            f"No model at {name}, and the Hugging Face hub did not give one "
            f"({type(error).__name__}). Check the name and the network. {KINDS}"
        ) from None
