"""Where a model's weights came from, in words that name no path of this machine."""

import json
from pathlib import Path

from sslvit.interchange import hints, locate
from sslvit.interchange.timm_folder import CONFIG
from sslvit.runtime import storage
from sslvit.runtime.run_folder import CHECKPOINT, CHECKPOINT_STATE, RunFolder

UNTRAINED = "Began untrained."


def provenance_of(model: str | Path) -> list[str]:
    """Return one sentence for each stage of a model's training, the earliest first."""
    given = Path(model).expanduser()
    # A copied run may lack the links `best` and `last`.
    if not (given.exists() or RunFolder(given.parent.parent).marker.is_file()):
        name = locate.hub_name(model)
        revision = name and locate.revision_of(name)
        return [_began_as(model) + (f" Hub revision: {revision}." if revision else "")]
    path = locate.locate(model, quiet=True)
    if (path / CHECKPOINT_STATE).is_file():
        return _checkpoint_provenance(CHECKPOINT.read(path / CHECKPOINT_STATE))
    config = storage.read_json(path / CONFIG) if (path / CONFIG).is_file() else {}
    stored = config.get("sslvit", {}).get("descent")
    return [str(line) for line in stored] if stored else [_began_as(model)]


def store_provenance(folder: Path, provenance: list[str]) -> None:
    """Add the provenance to a model folder's config, for the cards of models made from it."""
    path = folder / CONFIG
    config = storage.read_json(path) if path.is_file() else {}
    if "sslvit" in config:
        storage.write_json(path, config | {"sslvit": config["sslvit"] | {"descent": provenance}})


def public_name(model: str | Path) -> str:
    """Return a hub name whole, or only the last part of a path."""
    model, suffix = hints.split(model)
    name = locate.hub_name(model)
    # `runs/mine` looks like a hub name too, once that folder has gone.
    name = name if name and locate.revision_of(name) else Path(model).expanduser().resolve().name
    return f"{name}#{suffix}" if suffix else name


def _checkpoint_provenance(state: storage.Json) -> list[str]:
    settings = state["settings"]
    weights, objective = settings["backbone.weights"], settings["objective.name"]
    earlier = state.get("descent") or [_began_as(weights) if weights else UNTRAINED]
    if not state["step"] and settings.get("objective.head") == "probe":
        return [*earlier, "Given a head by a linear probe, and not fine-tuned."]
    if objective == "linear" or not state["step"]:  # a probe's head is not exported
        return earlier
    return [
        *earlier,
        f"Trained with sslvit's objective `{objective}` on {state['data_samples']:,} images, for "
        f"{state['step']:,} steps of {settings['train.batch_size']:,} in {state['precision']}.",
    ]


def _began_as(model: str | Path) -> str:
    name = json.dumps(public_name(model))[1:-1].replace("`", "")
    return f"Began as `{name}`, whose licence still applies."
