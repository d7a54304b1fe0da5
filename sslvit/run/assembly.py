"""From a config to the objective that it describes, with its backbone and any frozen models."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from sslvit.backbones.backbone_config import BackboneConfig
from sslvit.backbones.base import Backbone, Weights
from sslvit.backbones.build import adapt, create, with_spec
from sslvit.backbones.spec import BackboneSpec, height_and_width
from sslvit.data.sources.source import Source
from sslvit.errors import require
from sslvit.interchange import fitting
from sslvit.interchange.heads_in import read_heads
from sslvit.interchange.hints import Hints
from sslvit.interchange.load import load_backbone, load_weights
from sslvit.objectives.base import Objective
from sslvit.objectives.parts.frozen import Frozen
from sslvit.run.config import RunConfig
from sslvit.runtime import seeds, yaml_config
from sslvit.runtime.console import say, warn
from sslvit.tasks.base import Task
from sslvit.training.checkpoint import restore_weights


def build_objective(
    config: RunConfig,
    task: Task | None = None,
    checkpoint: Path | None = None,
    train: Source | None = None,
) -> Objective:
    """A supervised one needs its `task`. A `checkpoint` gives only the backbone: see `restore`.

    Otherwise the backbone's input is fitted to `train`.
    """
    kind, needs = config.objective_class, dict[str, Any]()
    for key in kind.frozen_models:
        model = getattr(config.objective, key)
        require(model, f"objective.{key} is not set. Name a MODEL there.")
        size = getattr(config.objective, f"{key}_size", None)
        changes = {"image_size": height_and_width(size)} if size else {}
        needs[key] = Frozen(load_backbone(model, **changes))
    if kind.supervised:
        needs["task"] = task

    seeds.seed_all(config.seed, "init")
    backbone = build_backbone(config, train, needs.get("task"), checkpoint)
    objective = kind(config.objective, backbone, **needs)
    if config.backbone.weights and not (checkpoint or kind.supervised):
        _reuse_heads(objective, config.backbone.weights, config)
    return objective


def restore(config: RunConfig, task: Task | None, checkpoint: Path) -> Objective:
    """The objective as of that checkpoint. The starting weights are not needed."""
    objective = build_objective(config, task, checkpoint)
    restore_weights(checkpoint, objective)
    return objective


def load_start(asked: BackboneConfig, **changes: Any) -> Backbone:
    """`backbone.weights`. The section's other keys say what a file of bare tensors does not."""
    heads = asked.heads if isinstance(asked.heads, int) else None
    size = None if asked.image_size is None else height_and_width(asked.image_size)
    known = Hints(heads, width=asked.width, wanted_size=size)
    return load_weights(asked.weights or "", known, **changes)


def build_backbone(
    config: RunConfig,
    train: Source | None,
    task: Task | None = None,
    checkpoint: Path | None = None,
) -> Backbone:
    asked = config.backbone
    require(
        task or asked.pool != "mean_norm",
        "backbone.pool mean_norm is for fine-tuning. Pretrain with cls or mean.",
    )
    head: dict[str, Any] = {"classes": (), "attentive": False}
    if task:
        head |= {"classes": tuple(task.outputs), "task": task.name}
    # The mean and standard deviation wait until the number of channels is known.
    shape = replace(asked, mean=None, std=None)
    if checkpoint:  # which has all that the config and the data have settled
        backbone = load_backbone(checkpoint, **head)
    elif asked.weights:
        backbone = load_start(asked, window=asked.window, **head, **shape.changes())
        if backbone.spec.pool == "mean_norm" and not task:
            backbone = adapt(backbone, pool="mean")
        backbone = with_spec(backbone, _fitted(backbone.spec, config, train))
    else:
        backbone = create(_fitted(replace(shape.spec(), **head), config, train))
        if asked.sincos_positions:
            backbone.start_positions_as_sincos()
    backbone.set_drop_path(asked.drop_path, asked.drop_path_rule)
    if asked.trained_blocks is not None:
        backbone.train_only(asked.trained_blocks)
    return backbone


def _fitted(spec: BackboneSpec, config: RunConfig, train: Source | None) -> BackboneSpec:
    asked, channels = config.backbone, spec.channels
    if asked.value_range and spec.band_ranges:  # it replaces the scale that the weights bring
        spec = replace(spec, band_ranges=None)
    if train is not None:
        bands = tuple(config.data.bands) if config.data.bands else None
        spec = fitting.for_training(
            spec, train, bool(asked.weights), bands, asked.channels, asked.stretch
        )
    given = {key: tuple(values) for key in ("mean", "std") if (values := getattr(asked, key))}
    if spec.channels != channels and all(len(values) == channels for values in given.values()):
        return spec  # any are a recipe's, for RGB
    return spec.changed(**given)


def _reuse_heads(objective: Objective, model: str, config: RunConfig) -> None:
    heads, needed = read_heads(model), objective.outside_backbones(objective.state_dict().items())
    if heads and heads.settings["objective.name"] == config.objective.name:
        given = objective.outside_backbones(heads.weights.items())
        if _shapes(given) == _shapes(needed):
            objective.load_state_dict(given, strict=False)
            say(f"The decoder or heads of {model} are reused.")
            settings = yaml_config.flatten(config)
            for key in ("objective.decoder_heads", "objective.normalize_pixels"):
                if (was := heads.settings.get(key)) not in (None, settings.get(key)):
                    warn(f"That decoder learned with {key}={was}. Set that, or it must relearn.")
            return
        warn(f"The decoder or heads of {model} have another shape than this recipe's: not reused.")
    if needed and not config.optim.freeze_backbone:
        warn(
            "Fresh heads can wreck pretrained weights. Let them learn first, with "
            "optim.freeze_backbone=0.1, and use a low optim.lr."
        )


def _shapes(weights: Weights) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in weights.items()}
