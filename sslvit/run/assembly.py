"""Builds the objective that a config describes, with its backbone and any frozen models."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from sslvit.backbones.backbone_config import BackboneConfig
from sslvit.backbones.base import Backbone
from sslvit.backbones.build import create, reconfigure, with_spec
from sslvit.backbones.spec import BackboneSpec, Size, check_side, height_and_width
from sslvit.data.loading.batches import Phase
from sslvit.data.sources.source import Source
from sslvit.errors import require
from sslvit.features import fitting
from sslvit.interchange.hints import Hints
from sslvit.interchange.load import Heads, load_backbone, load_weights, read_heads
from sslvit.objectives.base import Frozen, Objective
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
    """Build the config's objective. A supervised one needs its `task`.

    A `checkpoint` gives only the backbone (`restore` loads the rest). Without one, the backbone's
    input is fitted to `train`.
    """
    if checkpoint:
        backbone, extras = _build_models(config, task, None, checkpoint)
        return config.objective_class(config.objective, backbone, **extras)
    return assemble(config, task, train)[1]


def assemble(
    config: RunConfig, task: Task | None = None, train: Source | None = None
) -> tuple[RunConfig, Objective]:
    """Build a new run's objective, and fill in the keys that it and the weights decide."""
    backbone, extras = _build_models(config, task, train)
    objective = config.objective_class(config.objective, backbone, **extras)
    # A classifier's head starts near zero or as a probe, and the papers freeze nothing for it.
    if config.backbone.weights and not config.supervised:
        if heads := _reusable_heads(objective, config):
            config = _with_decoder_settings(config, heads)
            if config.objective != objective.config:
                objective = config.objective_class(config.objective, backbone, **extras)
            objective.load_state_dict(heads.weights, strict=False)
        config = _with_freezing(config, objective, heads)
    if size := plan.loss_batch_size(objective, config.train):
        config = config.with_settings({"train.loss_batch_size": size})
    return config, objective


def _build_models(
    config: RunConfig, task: Task | None, train: Source | None, checkpoint: Path | None = None
) -> tuple[Backbone, dict[str, Any]]:
    """Return the backbone, and the further arguments of the objective's constructor."""
    kind, extras = config.objective_class, dict[str, Any]()
    for key in kind.frozen_models:
        model = getattr(config.objective, key)
        require(model, f"objective.{key} is not set. Name a MODEL there.")
        size = getattr(config.objective, f"{key}_size", None)
        changes = {"image_size": height_and_width(size)} if size else {}
        extras[key] = Frozen(load_backbone(model, **changes))
    if kind.supervised:
        extras["task"] = task

    seeds.seed_all(config.seed, "init")
    return build_backbone(config, train, extras.get("task"), checkpoint), extras


def restore(config: RunConfig, task: Task | None, checkpoint: Path) -> Objective:
    """Return the objective as that checkpoint saved it. The pretrained weights are not read."""
    objective = build_objective(config, task, checkpoint)
    restore_weights(checkpoint, objective)
    return objective


def load_pretrained(asked: BackboneConfig, **changes: Any) -> Backbone:
    """Load `backbone.weights`. The other keys describe what a file of bare tensors omits."""
    heads = asked.heads if isinstance(asked.heads, int) else None
    size = None if asked.image_size is None else height_and_width(asked.image_size)
    hints = Hints(heads, width=asked.width, wanted_size=size)
    return load_weights(asked.weights or "", hints, **changes)


def build_backbone(
    config: RunConfig,
    train: Source | None,
    task: Task | None = None,
    checkpoint: Path | None = None,
) -> Backbone:
    """Load or create the backbone, with the head of `task` and an input that suits `train`."""
    asked = config.backbone
    require(
        task or asked.pool != "mean_norm",
        "backbone.pool mean_norm is for fine-tuning. Pretrain with cls or mean.",
    )
    head = (task.head._asdict() if task else {"classes": ()}) | {"attentive": False}
    head["decoder"] = config.objective_class.dense
    # The mean and standard deviation wait until the number of channels is known.
    shape = replace(asked, mean=None, std=None)
    if checkpoint:  # its spec already reflects the config and the data
        backbone = load_backbone(checkpoint, **head)
    elif asked.weights:
        backbone = load_pretrained(asked, window=asked.window, **head, **shape.changes())
        if backbone.spec.pool == "mean_norm" and not task:
            backbone = reconfigure(backbone, pool="mean")
        backbone = with_spec(backbone, _fit_input(backbone.spec, config, train))
    else:
        backbone = create(_fit_input(replace(shape.spec(), **head), config, train))
        if asked.sincos_positions:
            backbone.init_sincos_positions()
    backbone.set_drop_path(asked.drop_path, asked.drop_path_rule)
    if asked.trained_blocks is not None:
        backbone.train_only(asked.trained_blocks)
    return backbone


def _fit_input(spec: BackboneSpec, config: RunConfig, train: Source | None) -> BackboneSpec:
    asked, channels, pretrained = config.backbone, spec.channels, bool(config.backbone.weights)
    if asked.value_range and spec.band_ranges:  # it replaces the scale that the weights bring
        spec = replace(spec, band_ranges=None)
    if train is not None:
        bands = tuple(config.data.bands) if config.data.bands else None
        stretch = asked.stretch  # None leaves it to the images' shape
        if stretch is None and asked.crop_pct is None and config.supervised:
            stretch = True  # a classifier sees all of an image by default
        spec = fitting.for_training(spec, train, pretrained, bands, asked.channels, stretch)
    given = {key: tuple(values) for key in ("mean", "std") if (values := getattr(asked, key))}
    if spec.channels != channels and all(len(values) == channels for values in given.values()):
        return spec  # any mean and std are a recipe's, meant for RGB
    return spec.changed(**given)


def _reusable_heads(objective: Objective, config: RunConfig) -> Heads | None:
    """Return the decoder or heads of `backbone.weights`, if the objective can take them."""
    model = config.backbone.weights or ""
    heads = read_heads(model)
    if not heads or heads.settings["objective.name"] != config.objective.name:
        return None
    given = objective.outside_backbones(heads.weights.items())
    own = objective.outside_backbones(objective.state_dict().items())
    if given.keys() != own.keys() or any(given[name].shape != own[name].shape for name in own):
        say(f"The decoder or heads of {model} have another shape than this recipe's: not reused.")
        return None
    say(f"The decoder or heads of {model} are reused.")
    return Heads(given, heads.settings)


def _changed_keys(heads: Heads, config: RunConfig, names: Iterable[str]) -> Settings:
    """Return the heads' values of the named `objective` keys, where the config has others."""
    now, keys = yaml_config.flatten(config), {f"objective.{name}" for name in names}
    return {key: was for key, was in heads.settings.items() if key in keys and was != now[key]}


def _with_decoder_settings(config: RunConfig, heads: Heads) -> RunConfig:
    for key, was in _changed_keys(heads, config, config.objective_class.decoder_settings).items():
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
    ready = heads and not _changed_keys(heads, config, learned_for)
    trained = (name for name, tensor in objective.named_parameters() if tensor.requires_grad)
    if ready or all(objective.network_of(name) == "backbone" for name in trained):
        return config.with_settings({"optim.freeze_backbone": 0.0})
    say(f"The heads first learn on a frozen backbone (optim.freeze_backbone={_FROZEN_SHARE}).")
    return config.with_settings({"optim.freeze_backbone": _FROZEN_SHARE})


def phases_of(objective: Objective, sides: list[int] | None) -> list[Phase]:
    """Return the decoder and transform for each of `sides`, which share the run equally."""
    decoder, backbone = objective.image_decoder(), objective.backbone
    if not sides:
        return [Phase(decoder, objective.transform())]
    own = min(backbone.image_size)
    require(
        sides[-1] == own,
        f"train.resolutions must end with {own}, the side that the backbone is scored at. Change "
        "it or backbone.image_size, or set train.resolutions=null.",
    )
    phases = []
    for side in sides:
        needed = decoder.resolution and decoder.resolution.scaled(side / own)
        transform = objective.transform_at(_scaled_size(side, backbone))
        phases.append(Phase(replace(decoder, resolution=needed), transform))
    return phases


def _scaled_size(side: int, backbone: Backbone) -> Size:
    """Scale the backbone's image size, in whole patches, so that its shorter side is `side`."""
    stride, own = backbone.stride, min(backbone.image_size)
    why = f"(train.resolutions) does not divide by the backbone's stride of {stride}"
    check_side(side, lambda n: n % stride == 0, why)
    rows, columns = (round(patches * side / own) for patches in backbone.grid)
    return rows * stride, columns * stride
