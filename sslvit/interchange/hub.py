"""Fetches a model from the Hugging Face hub, file by file: not every mirror lists a repository."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, RemoteEntryNotFoundError

from sslvit.interchange.tensors import PYTORCH_WEIGHTS, WEIGHTS
from sslvit.interchange.timm_folder import CONFIG
from sslvit.interchange.transformers_in import PREPROCESSOR
from sslvit.runtime import storage


def download(name: str) -> Path:
    """The model's folder in the hub's cache."""
    config = Path(hf_hub_download(name, CONFIG))
    if "model_type" in storage.read_json(config):
        # Only the hub's word counts as absence: a lost connection must not change the mean and std.
        with suppress(RemoteEntryNotFoundError):
            hf_hub_download(name, PREPROCESSOR)
    _download_weights(name)
    return config.parent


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
