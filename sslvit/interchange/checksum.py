"""Tells whether a MODEL is still the one that a run began with."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from sslvit.interchange.locate import locate
from sslvit.runtime.run_folder import CHECKPOINT_BACKBONE, CHECKPOINT_STATE

_WEIGHTS = ("*.safetensors", "pytorch_model.bin")


def checksum_of(model: str | Path) -> str:
    """Of its weights and their description, wherever they lie. Empty if the weights are gone."""
    path = locate(model, quiet=True)
    if (path / CHECKPOINT_STATE).is_file():
        path /= CHECKPOINT_BACKBONE
    files = [path] if path.is_file() else [f for name in _WEIGHTS for f in path.glob(name)]
    files = files or list(path.glob("*.onnx*"))
    if not files:
        return ""
    return digest_of(sorted([*files, *path.glob("*config.json")])).hex()


def digest_of(files: Iterable[Path]) -> bytes:
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.digest()
