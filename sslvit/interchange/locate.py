"""From what the user calls MODEL to a file or folder on this machine."""

import re
from pathlib import Path

import timm
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from sslvit.errors import InputError, require
from sslvit.interchange import hints, hub
from sslvit.runtime import faults
from sslvit.runtime.console import say, warn
from sslvit.runtime.run_folder import CHECKPOINT_BACKBONE, CHECKPOINT_STATE, RunFolder, damage

KINDS = (
    "Give a run folder, one of its checkpoints, a timm or transformers folder, a .pth file, "
    "an ONNX export, or a hub name such as facebook/dinov2-small."
)


@faults.explained_paths()
def locate(model: str | Path, quiet: bool = False) -> Path:
    model, _ = hints.split(model)
    path = Path(model).expanduser()
    faults.check_utf8(path)
    if (run := RunFolder(path.parent.parent)).marker.is_file():
        if path == run.last:
            return _last(run)
        if path == run.best:
            best = run.best_checkpoint()
            if best is None:
                raise InputError(f"The run {run.path} scored no checkpoint. Take {run.last}.")
            return _whole(best.folder)
    if str(model) and path.exists():
        return _of_run(RunFolder(path), quiet) if RunFolder(path).marker.is_file() else _whole(path)

    # `runs/typo` is a mistyped path, which is no business of the hub's.
    name = hub_name(model)
    local = path.parent != Path() and path.parent.is_dir()
    if name is None or local:
        raise InputError(f"No model at {path}. {KINDS}")
    try:
        return hub.download(name)
    except GatedRepoError:
        raise InputError(
            f"{name} is gated. Accept its licence at https://huggingface.co/{name}, then log in "
            "with `hf auth login`, or set HF_TOKEN."
        ) from None
    except Exception as error:  # from the hub's client, its HTTP library or the disk
        private = isinstance(error, RepositoryNotFoundError)
        cure = (
            ", or log in with `hf auth login` if it is private" if private else " and the network"
        )
        raise InputError(
            f"No model at {name}, and the Hugging Face hub did not give one "
            f"({type(error).__name__}). Check the name{cure}. {KINDS}"
        ) from None


def hub_name(model: str | Path) -> str | None:
    """None if it cannot be one."""
    name = str(model).removeprefix("hf-hub:")
    if "/" not in name and "." in name and timm.is_model(name):
        name = f"timm/{name}"
    return name if re.fullmatch(r"\w([\w.-]*\w)?/\w([\w.-]*\w)?", name) else None


def _of_run(run: RunFolder, quiet: bool) -> Path:
    last = _last(run)
    best = run.best_checkpoint()
    if best is None or best.folder == last:
        return last
    if fault := damage(best.folder, CHECKPOINT_BACKBONE):
        warn(f"The best checkpoint, {best.folder}, is damaged: {fault}. Taking the last.")
        return last
    if not quiet:
        say(f"Using the best checkpoint of {run.path}, step {best.step:,}. The last is {run.last}.")
    return best.folder


def _last(run: RunFolder) -> Path:
    if latest := run.latest_checkpoint(CHECKPOINT_BACKBONE):
        return latest
    raise InputError(f"The run {run.path} has no checkpoint yet. Let it train for longer.")


def _whole(path: Path) -> Path:
    fault = (path / CHECKPOINT_STATE).exists() and damage(path, CHECKPOINT_BACKBONE)
    require(not fault, f"The checkpoint {path} is damaged: {fault}. Take another.")
    return path
