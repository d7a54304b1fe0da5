"""Opens the datasets that a run trains and is scored on."""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from sslvit import tasks
from sslvit.data.labels.attach import with_labels
from sslvit.data.loading.stream_order import FIRST_WINDOW
from sslvit.data.sources import opening, remote
from sslvit.data.sources.opening import with_folder_labels
from sslvit.data.sources.shards import Shards
from sslvit.data.sources.source import Source
from sslvit.data.sources.streamed import StreamedTars
from sslvit.errors import InputError, require
from sslvit.evaluation import labels, splits
from sslvit.evaluation.eval_split import EvalSplit
from sslvit.evaluation.labels import Labelled
from sslvit.evaluation.leaks import Leaks, find_leaks, remove_leaks
from sslvit.features.extraction import Extractor
from sslvit.run.config import RunConfig
from sslvit.runtime import distributed
from sslvit.runtime.console import say
from sslvit.runtime.yaml_config import Settings
from sslvit.tasks.base import Task
from sslvit.training import checkpoint

RULES = 2  # stored as `data_rules`. See `Datasets.legacy` for what a run with 1 does.
_GENTLE = {
    "crop_area": [0.9, 1.0],
    "rand_augment": None,
    "erase_prob": 0.0,
    "mixup": 0.0,
    "cutmix": 0.0,
    "mask_ratio": 0.0,
}
_MOST_LABELS = 5_000_000  # that are listed only for online evaluation
_CALIBRATION_FRACTION, _MOST_TO_CALIBRATE = 0.2, 1000  # as a share, and in images


@dataclass(frozen=True)
class Datasets:
    train: Source
    labelled: Labelled | None  # whose labels may be used: `data.labelled`, or a part of `train`
    val: Labelled | None
    val_to_match: Source | None = None  # in its place, while the classes of a stream are unknown
    calibration: Labelled | None = None  # held out from a classifier that has no `val`
    leaks: Leaks = field(default_factory=Leaks)  # of a classifier's `val`
    listing: int = opening.LISTING
    # A run that began under rules 1 goes on by them: datasets are told apart by `fingerprint`,
    # classes are scored by top-1, leaks are kept, subfolders may choose the best checkpoint, and no
    # image is held out for calibration.
    legacy: bool = False
    first_settings: Settings | None = None  # those that a resumed run began with

    @property
    def task(self) -> Task | None:
        return self.labelled.task if self.labelled else None

    def identify(self, source: Source) -> str:
        """Return the digest by which this run knows a dataset."""
        return source.fingerprint() if self.legacy else source.identity()

    def checksum(self, source: Source) -> str:
        """Return a digest of whatever content `identify` leaves out."""
        return source.checksum() if self.legacy else ""


def open_datasets(config: RunConfig, extractor: Extractor) -> Datasets:
    """Open a run's data, without leaks. A resumed run reads it as it began to."""
    data = _with_labels(config, open_unlabelled(config, config.data.train, "data.train"))
    if not (config.supervised and data.labelled):
        return data
    if data.val:
        split = _without_leaks(config, data, data.labelled, data.val, extractor)
        if not split:
            raise InputError(_all_leak_message(data.train, data.val.source))
        data = replace(data, val=split.val, leaks=split.leaks)
    return _with_calibration(config, data, extractor)


def derived_settings(config: RunConfig, data: Datasets) -> dict[str, str | float]:
    """Return what a new run fills in, so that another data.val cannot change it on resuming."""
    derived: dict[str, str | float] = {}
    if data.task and (config.supervised or config.backbone.weights):  # its checkpoints compete
        derived["data.metric"] = data.task.metric.name
    if config.supervised:
        derived["data.calibration_fraction"] = _calibration_fraction(config, data)
    return derived


def for_measurements(config: RunConfig, data: Datasets) -> RunConfig:
    """Turn off those of a recipe's augmentations that would change a size or a brightness."""
    if not (config.supervised and data.labelled and data.labelled.targets.kind == "numbers"):
        return config
    require(
        not config.train.fsdp,
        "FSDP does not work with regression. Turn it off, in train.fsdp or in your Accelerate "
        "settings.",
    )
    keys = {
        f"objective.{key}": value
        for key, value in _GENTLE.items()
        if hasattr(config.objective, key)
    }
    return config.with_settings({key: keys[key] for key in keys if not config.is_chosen(key)})


def open_unlabelled(config: RunConfig, data: opening.Data, given_as: str = "DATA") -> Datasets:
    """Open only the training images. Messages call `data` by the name `given_as`."""
    began = checkpoint.first_identity(config.folder)
    listing = began.listing if began else opening.LISTING
    streamed = began.stated_counts is not None if began else None
    train = _open_train(config, opening.find(data, given_as, listing), streamed, listing)
    rules, settings = (began.data_rules, began.settings) if began else (RULES, None)
    return Datasets(train, None, None, listing=listing, legacy=rules == 1, first_settings=settings)


def final_split(config: RunConfig, data: Datasets, extractor: Extractor) -> EvalSplit | None:
    """Return the labelled images and the val images that a finished run is scored on."""
    labelled, val = data.labelled, data.val
    if isinstance(data.train, StreamedTars) and data.val_to_match:
        whole = with_folder_labels(data.train.whole())
        metric = _metric(config, data, whole)
        labelled, val = labels.match(whole, data.val_to_match, config.seed, metric)
        labelled = labelled.fraction(config.data.label_fraction)
    distributed.wait_for_data()
    if not (labelled and val):
        return None
    if config.supervised:
        return EvalSplit(labelled, val, leaks=data.leaks)
    # Only now, since the search reads every labelled image, as the score itself will.
    if not (split := _without_leaks(config, data, labelled, val, extractor)):
        say(f"The run is not scored. {_all_leak_message(labelled.source, val.source)}")
    return split


def _with_labels(config: RunConfig, data: Datasets) -> Datasets:
    open_data = partial(opening.open_data, listing=data.listing)
    asked, supervised, train = config.data, config.supervised, data.train
    require(
        not (supervised and asked.labelled),
        "data.labelled is for pretraining. To train on those labels, give them as data.train.",
    )
    val, has_own = None, bool(asked.labels or asked.masks)
    require(
        not (has_own and data.legacy),
        "This run began without data.labels and data.masks. Unset them, or use another output_dir.",
    )
    if isinstance(train, StreamedTars) and not asked.labelled:
        require(not has_own, "A stream's images are not listed. Give data.labelled, or index it.")
        if asked.val:
            return _with_stream_labels(config, data, train, open_data(asked.val, "data.val"))
    known = open_data(asked.labelled, "data.labelled") if asked.labelled else train
    given = open_data(asked.val, "data.val") if asked.val else None
    if given or supervised or asked.labelled or has_own:
        known, *rest = with_labels([known, given] if given else [known], asked)
        if config.objective_class.reads_labels and not asked.labelled:
            train = known
        if given:
            labelled, val = labels.match(known, rest[0], config.seed, _metric(config, data, known))
            is_same = data.identify(known) == data.identify(rest[0])
            require(keeps_leaks(config, data) or not is_same, _all_leak_message(known, given))
        else:
            labelled = labels.labelled(known, config.seed, _metric(config, data, known))
    elif _evaluates_on_subfolders(config, data):
        labelled = labels.labelled(known, config.seed, _metric(config, data, known))
    else:
        return data
    if supervised:
        _check_objective(config, labelled)
    if not asked.metric:
        labels.report_metric(labelled.task, "set data.metric=top1")
    labelled = labelled.fraction(asked.label_fraction)
    if supervised and labelled.task.dense:
        labels.check_mask_classes(labelled, val)
    return replace(data, train=labelled.source if supervised else train, labelled=labelled, val=val)


def _check_objective(config: RunConfig, train: Labelled) -> None:
    name, learns_masks = train.source.name, config.objective_class.dense
    require(
        learns_masks or not train.task.dense,
        f"{name} has masks, and this recipe takes other labels. Use --config finetune/segment.",
    )
    require(
        train.task.dense or not learns_masks,
        f"This recipe learns masks, and {name} has none. Give them as data.masks.",
    )


def _evaluates_on_subfolders(config: RunConfig, data: Datasets) -> bool:
    """Return whether to evaluate online by train's subfolders, which may be dates or cameras."""
    train = data.train
    if len(train.classes) < 2 or len(train) > _MOST_LABELS or train.is_fetched:
        return False
    if config.backbone.weights and not data.legacy:
        say(
            "Without data.labelled, no step is compared with the starting weights. If the classes "
            "of data.train are real ones, give it as data.labelled too."
        )
        return False
    return True


def _metric(config: RunConfig, data: Datasets, known: Source) -> str | None:
    """Return the metric that was asked for or that the run began with. None lets labels decide."""
    if config.data.metric:
        return config.data.metric
    if data.legacy:
        return tasks.for_targets(known.targets()).metrics[0].name
    return data.first_settings["data.metric"] if data.first_settings else None


def keeps_leaks(config: RunConfig, data: Datasets) -> bool:
    return config.data.keep_leaks or data.legacy


def _without_leaks(
    config: RunConfig, data: Datasets, train: Labelled, val: Labelled, extractor: Extractor
) -> EvalSplit | None:
    """Return the split without the val images that leak, or None if all of them do."""
    if keeps_leaks(config, data):  # the search would read every image, only to count
        return EvalSplit(train, val)
    distributed.wait_for_data()
    rest, leaks = remove_leaks(train.source, val, extractor)
    return EvalSplit(train, rest, leaks=leaks) if rest else None


def _all_leak_message(train: Source, val: Source) -> str:
    return (
        f"Every image of {val.name} copies one of {train.name} or shares its group. Make data.val "
        "with sslvit split. To score them all the same, set data.keep_leaks=true."
    )


def _calibration_fraction(config: RunConfig, data: Datasets) -> float:
    if config.data.calibration_fraction is not None:
        return config.data.calibration_fraction
    if data.first_settings:
        return data.first_settings.get("data.calibration_fraction") or 0.0
    return 0.0 if data.val or data.legacy else _CALIBRATION_FRACTION


def _with_calibration(config: RunConfig, data: Datasets, extractor: Extractor) -> Datasets:
    """Hold out images to calibrate on, since a model is overconfident on its training images."""
    labelled, share = data.labelled, _calibration_fraction(config, data)
    assert labelled
    held = _calibration_mask(labelled, share) if share else np.zeros(len(labelled), bool)
    if held.any():  # a copy of a training image goes back among those
        distributed.wait_for_data()
        rest, taken = (labelled.subset(np.flatnonzero(side)).source for side in (~held, held))
        held[held] = ~find_leaks(rest, taken, extractor)[0]
    if not held.any():
        if not data.val:
            say("No image is held out, so nothing is validated and no confidence is calibrated.")
        return data
    say(f"{held.sum():,} of the {len(held):,} images are held out to calibrate the confidences.")
    train, calibration = (labelled.subset(np.flatnonzero(part)) for part in (~held, held))
    return replace(data, train=train.source, labelled=train, calibration=calibration)


def _calibration_mask(labelled: Labelled, share: float) -> np.ndarray:
    """Return a mask [N] of up to that share of the images, or of none if groups are too large."""
    enough = min(len(labelled), math.ceil(_MOST_TO_CALIBRATE / share))
    among = labelled.groups <= np.sort(labelled.groups)[enough - 1]  # groups are numbered at random
    strata, groups = labelled.strata[among], labelled.groups[among]
    held = np.zeros(len(labelled), bool)
    held[among] = splits.held_out(strata, groups, share, labelled.targets.kind == "tags")
    return held & (held.sum() <= 2 * share * enough)


def _open_train(
    config: RunConfig, found: Source | opening.Tars, streamed: bool | None, listing: int
) -> Source:
    """Open the training set. Many remote tars without an index are streamed."""
    if streamed and isinstance(found, Shards):  # they have been given an index since
        found = opening.Tars(found.name, [shard.tar for shard in found.shards])
    if not isinstance(found, opening.Tars):
        return opening.opened(found, listing)
    if streamed is None and sum(map(remote.is_url, found.locations)) > FIRST_WINDOW:
        streamed = not config.objective_class.reads_labels
        if not streamed:
            say("This objective reads labels, so every tar is fetched first to find the classes.")
    if not streamed:
        return opening.opened(found, listing)
    stream = StreamedTars(found.name, found.locations, config.seed)
    opening.opened(stream.preview())
    return stream


def _with_stream_labels(
    config: RunConfig, data: Datasets, train: StreamedTars, val: Source
) -> Datasets:
    """Take a stream's first labels for online evaluation. The final score reads them all."""
    first = with_folder_labels(train.first(FIRST_WINDOW))
    labels.required_targets(first)
    labels.required_targets(val)
    if len(first.classes) == 1:
        return replace(data, val_to_match=val)
    labelled = labels.labelled(first, config.seed, _metric(config, data, first))
    return replace(data, labelled=labelled.fraction(config.data.label_fraction), val_to_match=val)
