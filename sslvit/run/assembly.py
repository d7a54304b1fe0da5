"""From a config to the data and the objective that it describes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sslvit import objectives
from sslvit.backbones.build import adapt, create
from sslvit.data.loading.stream_order import FIRST_WINDOW
from sslvit.data.sources import opening, remote
from sslvit.data.sources.opening import open_data
from sslvit.data.sources.shards import Shards
from sslvit.data.sources.source import Source
from sslvit.data.sources.streamed import StreamedTars
from sslvit.errors import require
from sslvit.evaluation import labels
from sslvit.evaluation.labels import Labelled
from sslvit.interchange.heads_in import beside_backbones, read_heads
from sslvit.interchange.load import load_backbone
from sslvit.objectives.base import Objective
from sslvit.objectives.parts.supervised import Supervised
from sslvit.run.config import RunConfig
from sslvit.runtime import seeds
from sslvit.runtime import yaml_config as configs
from sslvit.runtime.console import say, warn
from sslvit.runtime.run_folder import RunFolder
from sslvit.training import checkpoint

_MOST_LABELS = 5_000_000  # that are listed just to watch a run


@dataclass(frozen=True)
class Data:
    train: Source
    labelled: Labelled | None  # whose labels may be used: `data.labelled`, or a part of `train`
    val: Labelled | None
    val_to_match: Source | None = None  # in its place, while the classes of a stream are unknown


def is_supervised(config: RunConfig) -> bool:
    return issubclass(objectives.find(config.objective.name), Supervised)


def open_all_data(config: RunConfig) -> Data:
    asked, supervised = config.data, is_supervised(config)
    require(
        not (supervised and asked.labelled),
        "data.labelled is for pretraining. To train on those labels, give them as data.train.",
    )
    train, val = _open_train(config), None
    if isinstance(train, StreamedTars) and asked.val and not asked.labelled:
        return _with_labels_to_come(config, train, open_data(asked.val, "data.val"))
    known = open_data(asked.labelled, "data.labelled") if asked.labelled else train
    if asked.val:
        labelled, val = labels.match(known, open_data(asked.val, "data.val"))
    elif supervised or asked.labelled:
        labelled = labels.labelled(known)
    elif len(train.classes) > 1 and len(train) <= _MOST_LABELS and not train.is_fetched:
        labelled = labels.labelled(train)
    else:
        return Data(train, None, None)
    if supervised and not val:
        warn("Without data.val nothing is validated, and no best checkpoint is kept.")
    labelled = labelled.fraction(asked.label_fraction, config.seed)
    return Data(labelled.source if supervised else train, labelled, val)


def scored_sets(config: RunConfig, data: Data) -> tuple[Labelled, Labelled] | None:
    """What a finished run's score is taken on: the labelled images, and val."""
    if isinstance(data.train, StreamedTars) and data.val_to_match:
        labelled, val = labels.match(data.train.whole(), data.val_to_match)
        return labelled.fraction(config.data.label_fraction, config.seed), val
    return (data.labelled, data.val) if data.labelled and data.val else None


def _open_train(config: RunConfig) -> Source:
    """Many remote tars without an index are streamed. A resumed run goes on as it began."""
    found = opening.find(config.data.train, "data.train")
    streamed = checkpoint.was_streamed(RunFolder(Path(config.output_dir).expanduser()))
    if streamed and isinstance(found, Shards):  # they have been given an index since
        found = opening.Tars(found.name, [shard.tar for shard in found.shards])
    if not isinstance(found, opening.Tars):
        return opening.opened(found)
    if streamed is None and sum(map(remote.is_url, found.locations)) > FIRST_WINDOW:
        streamed = not objectives.find(config.objective.name).reads_labels
        if not streamed:
            say("This objective reads labels, so every tar is fetched first to find the classes.")
    if not streamed:
        return opening.opened(found)
    stream = StreamedTars(found.name, found.locations, config.seed)
    opening.opened(stream.at_hand())
    return stream


def _with_labels_to_come(config: RunConfig, train: StreamedTars, val: Source) -> Data:
    """Checks make do with the labels of the first tars, and the last score reads them all."""
    first = train.first(FIRST_WINDOW)
    labels.require_labels(first)
    labels.require_labels(val)
    if len(first.classes) == 1:
        return Data(train, None, None, val)
    labelled = labels.labelled(first).fraction(config.data.label_fraction, config.seed)
    return Data(train, labelled, None, val)


def build_objective(
    config: RunConfig, classes: Sequence[str] = (), resumed: Path | None = None
) -> Objective:
    seeds.seed_all(config.seed, "init")
    asked, supervised = config.backbone, is_supervised(config)
    require(
        supervised or asked.pool != "mean_norm",
        "backbone.pool mean_norm is for fine-tuning. Pretrain with cls or mean.",
    )
    classes = tuple(classes) if supervised else ()
    # A resumed run needs nothing but its checkpoint: the starting weights may be gone.
    if model := resumed or asked.weights:
        backbone = load_backbone(model, classes=classes, window=asked.window, **asked.changes())
        if backbone.spec.pool == "mean_norm" and not supervised:
            backbone = adapt(backbone, pool="mean")
    else:
        backbone = create(replace(asked.spec(), classes=classes))
    backbone.set_drop_path(asked.drop_path, asked.drop_path_rule)
    if asked.trained_blocks is not None:
        backbone.train_only(asked.trained_blocks)
    objective = objectives.find(config.objective.name)(config.objective, backbone)
    if asked.weights and not (resumed or supervised):
        _reuse_heads(objective, asked.weights, config)
    return objective


def restored(config: RunConfig, train: Source, saved: Path | None) -> tuple[Objective, int]:
    """The objective as of that checkpoint, and the steps it has taken."""
    if own := train.value_range:  # so that the model knows how to read more such files
        require(
            tuple(config.backbone.value_range or own) == own,
            f"data.train was packed with the value range {list(own)}. Unset backbone.value_range.",
        )
        config = replace(config, backbone=replace(config.backbone, value_range=list(own)))
    objective = build_objective(config, train.classes, saved)
    return objective, checkpoint.restore_weights(saved, objective) if saved else 0


def _reuse_heads(objective: Objective, model: str, config: RunConfig) -> None:
    heads, needed = read_heads(model), beside_backbones(objective.state_dict())
    if heads and heads.settings["objective.name"] == config.objective.name:
        shapes = [{n: each.shape for n, each in side.items()} for side in (heads.weights, needed)]
        if shapes[0] == shapes[1]:
            objective.load_state_dict(heads.weights, strict=False)
            say(f"The decoder or heads of {model} are reused.")
            settings = configs.flatten(config)
            for key in ("objective.decoder_heads", "objective.normalize_pixels"):
                if (was := heads.settings.get(key)) != settings.get(key) and was is not None:
                    warn(f"That decoder learned with {key}={was}. Set that, or it must relearn.")
            return
        warn(f"The decoder or heads of {model} have another shape than this recipe's: not reused.")
    if needed and not config.optim.freeze_backbone:
        warn(
            "Fresh heads can wreck pretrained weights. Let them learn first, with "
            "optim.freeze_backbone=0.1, and use a low optim.lr."
        )
