"""Fetches a model from the Hugging Face hub, file by file: not every mirror lists a repository."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
)

from sslvit.interchange.tensors import PYTORCH_WEIGHTS, WEIGHTS
from sslvit.interchange.timm_folder import CONFIG
from sslvit.interchange.transformers_in import PREPROCESSOR
from sslvit.runtime import storage


def download(name: str) -> Path:
    """The model's folder in the hub's cache."""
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
    _download_weights(name)
    return config.parent


def revision_of(name: str) -> str | None:
    """The commit that the cache holds of it, if any."""
    config = try_to_load_from_cache(name, CONFIG)
    return Path(config).parent.name if isinstance(config, str) else None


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
