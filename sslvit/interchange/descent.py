"""Where a model's weights came from, in words that name no path of this machine."""

import json
from pathlib import Path
from typing import Any

from sslvit.interchange import hints, hub
from sslvit.interchange.locate import hub_name, locate
from sslvit.interchange.timm_folder import CONFIG
from sslvit.runtime import storage
from sslvit.runtime.run_folder import CHECKPOINT, CHECKPOINT_STATE

UNTRAINED = "Began untrained."


def descent_of(model: str | Path) -> list[str]:
    """One sentence for each stage of its life, the first one first."""
    if not Path(model).expanduser().exists():
        name = hub_name(model)
        revision = name and hub.revision_of(name)
        return [_given(public_name(model)) + (f" Hub revision: {revision}." if revision else "")]
    found = locate(model, quiet=True)
    if (found / CHECKPOINT_STATE).is_file():
        return _of_checkpoint(CHECKPOINT.read(found / CHECKPOINT_STATE))
    config = storage.read_json(found / CONFIG) if (found / CONFIG).is_file() else {}
    stored = config.get("sslvit", {}).get("descent")
    return [str(line) for line in stored] if stored else [_given(public_name(model))]


def keep_descent(folder: Path, descent: list[str]) -> None:
    """For the card of whatever is made from the model in that folder."""
    path = folder / CONFIG
    config = storage.read_json(path) if path.is_file() else {}
    if "sslvit" in config:
        storage.write_json(path, config | {"sslvit": config["sslvit"] | {"descent": descent}})


def public_name(model: str | Path) -> str:
    """A hub name whole, and of a path only the last part."""
    model, suffix = hints.split(model)
    name = hub_name(model)
    # `runs/mine` looks like a hub name too, once that folder has gone.
    name = name if name and hub.revision_of(name) else Path(model).expanduser().resolve().name
    return f"{name}#{suffix}" if suffix else name


def _of_checkpoint(state: dict[str, Any]) -> list[str]:
    settings = state["settings"]
    start, objective = settings["backbone.weights"], settings["objective.name"]
    earlier = state.get("descent") or [_given(public_name(start)) if start else UNTRAINED]
    if not state["step"] and settings.get("objective.head") == "probe":
        return [*earlier, "Given a head by a linear probe, and not fine-tuned."]
    if objective == "linear" or not state["step"]:  # a probe's head is not exported
        return earlier
    return [
        *earlier,
        f"Trained with sslvit's objective `{objective}` on {state['data_samples']:,} images, for "
        f"{state['step']:,} steps of {settings['train.batch_size']:,} in {state['precision']}.",
    ]


def _given(name: str) -> str:
    return f"Began as `{json.dumps(name)[1:-1].replace('`', '')}`, whose licence still applies."
