"""From a config to the objective that it describes, with its backbone and any frozen models."""

from collections.abc import Iterable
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
from sslvit.interchange.heads_in import Heads, read_heads
from sslvit.interchange.hints import Hints
from sslvit.interchange.load import load_backbone, load_weights
from sslvit.objectives.base import Objective
from sslvit.objectives.parts.frozen import Frozen
from sslvit.run.config import RunConfig
from sslvit.runtime import seeds, yaml_config
from sslvit.runtime.console import say
from sslvit.runtime.yaml_config import Settings
from sslvit.tasks.base import Task
from sslvit.training import plan
from sslvit.training.checkpoint import restore_weights

_FROZEN_SHARE = 0.1  # of the run


def build_objective(
    config: RunConfig,
    task: Task | None = None,
    checkpoint: Path | None = None,
    train: Source | None = None,
) -> Objective:
    """A supervised one needs its `task`. A `checkpoint` gives only the backbone: see `restore`.

    Otherwise the backbone's input is fitted to `train`.
    """
    if checkpoint:
        backbone, needs = _models(config, task, None, checkpoint)
        return config.objective_class(config.objective, backbone, **needs)
    return assemble(config, task, train)[1]


def assemble(
    config: RunConfig, task: Task | None = None, train: Source | None = None
) -> tuple[RunConfig, Objective]:
    """Build a new run's objective, and fill in the keys that it and the weights decide."""
    backbone, needs = _models(config, task, train)
    objective = config.objective_class(config.objective, backbone, **needs)
    # A classifier's head starts near zero or as a probe, and the papers freeze nothing for it.
    if config.backbone.weights and not config.supervised:
        if heads := _fitting_heads(objective, config):
            config = _with_decoder_settings(config, heads)
            if config.objective != objective.config:
                objective = config.objective_class(config.objective, backbone, **needs)
            objective.load_state_dict(heads.weights, strict=False)
        config = _with_freezing(config, objective, heads)
    if size := plan.loss_batch_size(objective, config.train):
        config = config.with_settings({"train.loss_batch_size": size})
    return config, objective


def _models(
    config: RunConfig, task: Task | None, train: Source | None, checkpoint: Path | None = None
) -> tuple[Backbone, dict[str, Any]]:
    """Return the backbone, and the further arguments of the objective's constructor."""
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
    return build_backbone(config, train, needs.get("task"), checkpoint), needs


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
            spec, train, bool(asked.weights), bands, asked.channels, _stretches(config)
        )
    given = {key: tuple(values) for key in ("mean", "std") if (values := getattr(asked, key))}
    if spec.channels != channels and all(len(values) == channels for values in given.values()):
        return spec  # any are a recipe's, for RGB
    return spec.changed(**given)


def _stretches(config: RunConfig) -> bool | None:
    """A classifier sees all of an image by default. None leaves it to the images' shape."""
    asked = config.backbone
    if asked.stretch is None and asked.crop_pct is None and config.supervised:
        return True
    return asked.stretch


def _fitting_heads(objective: Objective, config: RunConfig) -> Heads | None:
    """Return the decoder or heads of `backbone.weights`, if the objective can take them."""
    model = config.backbone.weights or ""
    heads = read_heads(model)
    if not heads or heads.settings["objective.name"] != config.objective.name:
        return None
    given = objective.outside_backbones(heads.weights.items())
    if _shapes(given) != _shapes(objective.outside_backbones(objective.state_dict().items())):
        say(f"The decoder or heads of {model} have another shape than this recipe's: not reused.")
        return None
    say(f"The decoder or heads of {model} are reused.")
    return Heads(given, heads.settings)


def _differences(heads: Heads, config: RunConfig, names: Iterable[str]) -> Settings:
    """Return those of the named `objective` keys that the heads learned with other values of."""
    now, keys = yaml_config.flatten(config), {f"objective.{name}" for name in names}
    return {key: was for key, was in heads.settings.items() if key in keys and was != now[key]}


def _with_decoder_settings(config: RunConfig, heads: Heads) -> RunConfig:
    for key, was in _differences(heads, config, config.objective_class.decoder_settings).items():
        if config.is_chosen(key):
            say(f"That decoder learned with {key}={was}, so it must relearn for your value.")
        else:
            say(f"That decoder brings its {key}={was}.")
            config = config.with_settings({key: was})
    return config


def _with_freezing(config: RunConfig, objective: Objective, heads: Heads | None) -> RunConfig:
    """Freeze the backbone while heads are untrained, since their gradients would wreck it."""
    if config.optim.freeze_backbone is not None:
        return config
    learned_for = (*objective.decoder_settings, *objective.frozen_models)
    ready = heads and not _differences(heads, config, learned_for)
    trained = (name for name, tensor in objective.named_parameters() if tensor.requires_grad)
    if ready or all(objective.network_of(name) == "backbone" for name in trained):
        return config.with_settings({"optim.freeze_backbone": 0.0})
    say(f"The heads first learn on a frozen backbone (optim.freeze_backbone={_FROZEN_SHARE}).")
    return config.with_settings({"optim.freeze_backbone": _FROZEN_SHARE})


def _shapes(weights: Weights) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in weights.items()}
