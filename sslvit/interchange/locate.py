"""Finds or downloads the files of what the user calls MODEL, and gives their checksum."""

import hashlib
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import timm
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)

from sslvit.errors import InputError, require
from sslvit.interchange import hints
from sslvit.interchange.tensors import PYTORCH_WEIGHTS, WEIGHTS
from sslvit.interchange.timm_folder import CONFIG, DECODER
from sslvit.interchange.transformers_in import PREPROCESSOR
from sslvit.runtime import faults, storage
from sslvit.runtime.console import say, warn
from sslvit.runtime.run_folder import CHECKPOINT_BACKBONE, CHECKPOINT_STATE, RunFolder, damage

KINDS = (
    "Give a run folder, one of its checkpoints, a timm or transformers folder, a .pth file, "
    "an ONNX export, or a hub name such as facebook/dinov2-small."
)
_WEIGHTS = ("*.safetensors", "pytorch_model.bin")


@faults.explained_paths()
def locate(model: str | Path, quiet: bool = False) -> Path:
    """Return a MODEL's file or folder. A run gives its best checkpoint, or else its last."""
    model, _ = hints.split(model)
    path = Path(model).expanduser()
    faults.check_utf8(path)
    if (run := RunFolder(path.parent.parent)).marker.is_file():
        if path == run.last:
            return _last_checkpoint(run)
        if path == run.best:
            best = run.best_checkpoint()
            if best is None:
                raise InputError(f"The run {run.path} scored no checkpoint. Take {run.last}.")
            return _undamaged(best.folder)
    if str(model) and path.exists():
        run = RunFolder(path)
        return _checkpoint_of(run, quiet) if run.marker.is_file() else _undamaged(path)

    # `runs/typo` is a mistyped path, which is no business of the hub's.
    name = hub_name(model)
    local = path.parent != Path() and path.parent.is_dir()
    if name is None or local:
        raise InputError(f"No model at {path}. {KINDS}")
    try:
        return download(name)
    except GatedRepoError:
        raise InputError(
            f"{name} is gated. Accept its licence at https://huggingface.co/{name}, then log in "
            "with `hf auth login`, or set HF_TOKEN."
        ) from None
    except Exception as error:  # from the hub's client, its HTTP library or the disk
        log_in = ", or log in with `hf auth login` if it is private"
        cure = log_in if isinstance(error, RepositoryNotFoundError) else " and the network"
        raise InputError(
            f"No model at {name}, and the Hugging Face hub did not give one "
            f"({type(error).__name__}). Check the name{cure}. {KINDS}"
        ) from None


def hub_name(model: str | Path) -> str | None:
    """Return a MODEL's name on the Hugging Face hub, or None if it cannot be one."""
    name = str(model).removeprefix("hf-hub:")
    if "/" not in name and "." in name and timm.is_model(name):
        name = f"timm/{name}"
    return name if re.fullmatch(r"\w([\w.-]*\w)?/\w([\w.-]*\w)?", name) else None


def download(name: str) -> Path:
    """Download a model, and return its folder in the hub's cache."""
    config = Path(hf_hub_download(name, CONFIG))
    if "model_type" in storage.read_json(config):
        try:
            hf_hub_download(name, PREPROCESSOR)
        except RemoteEntryNotFoundError:
            pass
        except LocalEntryNotFoundError:
            # A lost connection must not change the mean and std. But the weights are fetched last,
            # so where they are cached without that file, the hub had none.
            if not any(config.parent.glob("*model*")):
                raise
    if storage.read_json(config).get("sslvit", {}).get("decoder"):
        hf_hub_download(name, DECODER)
    _download_weights(name)
    return config.parent


def revision_of(name: str) -> str | None:
    """Return the commit of a hub model that the cache holds, if any."""
    config = try_to_load_from_cache(name, CONFIG)
    return Path(config).parent.name if isinstance(config, str) else None


def checksum_of(model: str | Path) -> str:
    """Return a hash of a MODEL's weights and config files, or "" if the weights are gone."""
    path = locate(model, quiet=True)
    if (path / CHECKPOINT_STATE).is_file():
        path /= CHECKPOINT_BACKBONE
    files = [path] if path.is_file() else [f for name in _WEIGHTS for f in path.glob(name)]
    files = files or list(path.glob("*.onnx*"))
    if not files:
        return ""
    return digest_of_files(sorted([*files, *path.glob("*config.json")])).hex()


def digest_of_files(files: Iterable[Path]) -> bytes:
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.digest()


def _checkpoint_of(run: RunFolder, quiet: bool) -> Path:
    last = _last_checkpoint(run)
    best = run.best_checkpoint()
    if best is None or best.folder == last:
        return last
    if fault := damage(best.folder, CHECKPOINT_BACKBONE):
        warn(f"The best checkpoint, {best.folder}, is damaged: {fault}. Taking the last.")
        return last
    if not quiet:
        say(f"Using the best checkpoint of {run.path}, step {best.step:,}. The last is {run.last}.")
    return best.folder


def _last_checkpoint(run: RunFolder) -> Path:
    if latest := run.latest_checkpoint(CHECKPOINT_BACKBONE):
        return latest
    raise InputError(f"The run {run.path} has no checkpoint yet. Let it train for longer.")


def _undamaged(path: Path) -> Path:
    fault = (path / CHECKPOINT_STATE).exists() and damage(path, CHECKPOINT_BACKBONE)
    require(not fault, f"The checkpoint {path} is damaged: {fault}. Take another.")
    return path


def _download_weights(name: str) -> None:
    with suppress(EntryNotFoundError):
        hf_hub_download(name, WEIGHTS)
        return
    try:
        index = storage.read_json(Path(hf_hub_download(name, f"{WEIGHTS}.index.json")))
        files = set(index["weight_map"].values())
    except EntryNotFoundError:
        files = {PYTORCH_WEIGHTS}
    for file in sorted(files):
        hf_hub_download(name, file)
