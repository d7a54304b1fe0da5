"""Decides what may change when a run resumes, and refuses anything else."""

from contextlib import suppress

from sslvit.backbones.backbone_config import ARCHITECTURE_KEYS
from sslvit.errors import InputError, require
from sslvit.interchange.locate import checksum_of
from sslvit.run.config import RunConfig, from_settings
from sslvit.run.datasets import Datasets
from sslvit.runtime import yaml_config
from sslvit.runtime.console import warn
from sslvit.training.checkpoint import Identity

# What a resumed run may change. The data may move, since its content is compared instead.
FREE_KEYS = frozenset({
    "output_dir", "data.train", "data.val", "data.labelled", "data.labels", "data.masks",
    "data.keep_leaks", "data.workers", "data.max_unreadable",
    "train.fsdp", "train.micro_batch_size", "train.compile", "train.gradient_checkpointing",
    "train.threads", "train.checkpoint_every", "train.keep_checkpoints",
    "train.log_every", "train.validate_every", "train.monitor_every", "train.monitor_images",
    "train.report", "train.trackers",
})  # fmt: skip
# A new run fills these in where they are unset.
_FILLED_IN = (
    "data.metric", "data.calibration_fraction", "optim.freeze_backbone", "train.loss_batch_size"
)  # fmt: skip


def with_first_settings(config: RunConfig, began: yaml_config.Settings) -> RunConfig:
    """Return the config with the values that the run derived when it began.

    A key that the user has set stays, to be compared. One that comes from a recipe gives way, so
    that a run still resumes by the name of a recipe that has since gained or lost that key.
    """
    keys = [*_FILLED_IN, "backbone.crop_pct"]
    if config.backbone.weights and began["objective.name"] == config.objective.name:
        keys += [f"objective.{name}" for name in config.objective_class.decoder_settings]
    now = yaml_config.flatten(config)
    kept = {
        key: began.get(key)
        for key in keys
        if not config.is_chosen(key) or (key in _FILLED_IN and now[key] is None)
    }
    if config.train.minutes:  # they were turned into steps
        kept["train.steps"] = began["train.steps"]
    return config.with_settings(kept)


def content_checksums(config: RunConfig, data: Datasets) -> dict[str, str]:
    """Return checksums of the data and models that could change under one name, by config key."""
    checksums = {"data.train": data.checksum(data.train)}
    selects_best = config.backbone.weights and config.train.monitor_images != 0
    if selects_best and data.labelled and not config.supervised:
        checksums["data.labelled"] = data.checksum(data.labelled.source)
    frozen = config.objective_class.frozen_models
    models = {f"objective.{key}": getattr(config.objective, key) for key in frozen}
    for key, model in (models | {"backbone.weights": config.backbone.weights}).items():
        with suppress(InputError):  # a resumed run does not need its pretrained weights
            checksums[key] = checksum_of(model) if model else ""
    return {key: checksum for key, checksum in checksums.items() if checksum}


def check_same_run(was: Identity, now: Identity, config: RunConfig, data: Datasets) -> None:
    """Refuse to resume if the settings, the data or the models differ from the stored ones."""
    changes = _changed_settings(was, now, data)
    if was.data_fingerprint != now.data_fingerprint:
        changes.append(
            f"data.train holds other data ({was.data_samples:,} images then, "
            f"{now.data_samples:,} now)"
        )
    changes = changes or _changed_contents(was, now)
    require(
        not changes,
        f"{config.folder.path} holds a run that these changes would alter:\n  "
        + "\n  ".join(changes)
        + "\nUndo them to resume it, or choose another output_dir.",
    )
    if was.precision != now.precision:
        warn(f"The run trained in {was.precision}; on this machine it goes on in {now.precision}.")


def _changed_settings(was: Identity, now: Identity, data: Datasets) -> list[str]:
    old, new = was.settings, now.settings
    # Only then: a name that was read from a checkpoint must never be imported.
    if old["objective.name"] == new["objective.name"]:
        # A checkpoint may be older than a key, or hold a config that was not yet resolved.
        old = yaml_config.flatten(from_settings(old).resolved(data.train.value_range))
    free = set(FREE_KEYS)
    if new["backbone.weights"]:
        free.update(f"backbone.{key}" for key in ARCHITECTURE_KEYS)
    if {old.get("backbone.channels"), new["backbone.channels"]} == {None, 3}:  # once the default
        free.add("backbone.channels")
    if not (old.get("optim.freeze_backbone") or new["optim.freeze_backbone"]):  # 0 or unset
        free.add("optim.freeze_backbone")
    if new["train.steps"] is not None:
        free.add("train.epochs")
    if new["train.precision"] in ("auto", was.precision):
        free.add("train.precision")
    if new["data.lanes"] in (None, was.lanes):
        free.add("data.lanes")
    return [
        f"{key} was {old.get(key)}, now {value}"
        for key, value in new.items()
        if key not in free and old.get(key) != value
    ]


def _changed_contents(was: Identity, now: Identity) -> list[str]:
    old, new = was.contents or {}, now.contents or {}
    return [
        f"{key} holds {'other images' if key.startswith('data.') else 'another model'} now"
        for key in sorted(old.keys() & new.keys())
        if old[key] != new[key]
    ]
