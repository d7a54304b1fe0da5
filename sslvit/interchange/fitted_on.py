"""Where the images lie that a head was fitted to. The user's cache knows; no model names them."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from sslvit.backbones.base import Backbone
from sslvit.data.sources import cache, remote
from sslvit.data.sources.opening import Data
from sslvit.errors import InputError, RunError
from sslvit.runtime import storage
from sslvit.runtime.run_folder import CHECKPOINT_STATE, read_state


def remember(model: Backbone, train: Data | None, val: Data | None = None) -> None:
    """Note the places of a model's data, if it has a head and the cache can be written."""
    if note := _note(model):
        with suppress(OSError, InputError, RunError):
            storage.make_folder(note.parent)
            storage.write_json(note, {"train": _local(train), "val": _local(val)})


def places(model: Backbone, found: Path) -> list[tuple[Data, bool]]:
    """Return the known places, best first, and for each whether the head learned from it."""
    note, known = _note(model), {}
    if note and (found / CHECKPOINT_STATE).is_file():
        settings = read_state(found)["settings"]
        known = {key: _local(settings.get(f"data.{key}")) for key in ("train", "val")}
    elif note:
        with suppress(InputError):
            known = storage.read_json(note)
    return [(place, key == "train") for key in ("val", "train") if (place := known.get(key))]


def _note(model: Backbone) -> Path | None:
    """Name it by the signs of the head's weights, which moving, exporting and calibrating keep."""
    layers = model.head_layers() if model.spec.classes else []
    if not layers:
        return None
    signs = (layers[0].weight > 0).cpu().numpy().tobytes()
    return cache.home() / "fitted" / f"{hashlib.sha256(signs).hexdigest()[:32]}.json"


def _local(data: Data | None) -> str | list[str] | None:
    """Return it with absolute paths. An address may hold a token, so it gives None."""
    if not data:
        return None
    names = [os.fspath(each) for each in ([data] if isinstance(data, str | os.PathLike) else data)]
    if any(map(remote.is_url, names)):
        return None
    paths = [str(Path(name).expanduser().absolute()) for name in names]
    return paths[0] if len(paths) == 1 else paths
