"""From a config to the datasets that a run trains and is scored on."""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from sslvit import tasks
from sslvit.data.loading.stream_order import FIRST_WINDOW
from sslvit.data.sources import opening, remote
from sslvit.data.sources.by_folder import with_folder_labels
from sslvit.data.sources.shards import Shards
from sslvit.data.sources.source import Source
from sslvit.data.sources.streamed import StreamedTars
from sslvit.errors import require
from sslvit.evaluation import labels, splits
from sslvit.evaluation.features import Extractor
from sslvit.evaluation.labels import Labelled
from sslvit.evaluation.leaks import Leaks, find_leaks, remove_leaks
from sslvit.evaluation.protocol import Protocol
from sslvit.run.config import RunConfig
from sslvit.runtime import distributed
from sslvit.runtime.console import say
from sslvit.tasks.balanced import Balanced
from sslvit.tasks.base import Task
from sslvit.tasks.tags import Tags
from sslvit.training import checkpoint

# A resumed run treats its data by the rules that it began with. Under the first, datasets are told
# apart by `Source.fingerprint`, classes are scored by top-1, leaks are kept, subfolders may choose
# the best checkpoint, and no image is held out for calibration.
RULES = 2
_MOST_LABELS = 5_000_000  # that are listed just to watch a run
_CALIBRATION_FRACTION, _MOST_TO_CALIBRATE = 0.2, 1000  # of the images, and their number


@dataclass(frozen=True)
class Datasets:
    train: Source
    labelled: Labelled | None  # whose labels may be used: `data.labelled`, or a part of `train`
    val: Labelled | None
    val_to_match: Source | None = None  # in its place, while the classes of a stream are unknown
    calibration: Labelled | None = None  # held out from a classifier that has no `val`
    leaks: Leaks = field(default_factory=Leaks)  # of a classifier's `val`
    listing: int = opening.LISTING
    rules: int = RULES

    @property
    def task(self) -> Task | None:
        return self.labelled.task if self.labelled else None

    def identify(self, source: Source) -> str:
        """Return the digest by which this run knows a dataset."""
        return source.identity() if self.rules > 1 else source.fingerprint()

    def checksum(self, source: Source) -> str:
        """Return a digest of whatever content `identify` leaves out."""
        return "" if self.rules > 1 else source.checksum()


def open_datasets(config: RunConfig, extractor: Extractor) -> Datasets:
    """Open a run's data, without leaks. A resumed run reads it as it began to."""
    data = _with_labels(config, open_unlabelled(config, config.data.train, "data.train"))
    if not (config.supervised and data.labelled):
        return data
    if data.val:
        protocol = _without_leaks(config, data, data.labelled, data.val, extractor)
        require(protocol, _all_leak(data.train, data.val.source))
        assert protocol
        data = replace(data, val=protocol.val, leaks=protocol.leaks)
    return _with_calibration(config, data, extractor)


def settled_keys(config: RunConfig, data: Datasets) -> dict[str, str | float]:
    """Return what a new run fills in, so that another data.val cannot change it on resuming."""
    settled: dict[str, str | float] = {}
    if data.task and (config.supervised or config.backbone.weights):  # its checkpoints compete
        settled["data.metric"] = data.task.metric
    if config.supervised:
        settled["data.calibration_fraction"] = _calibration_fraction(config, data)
    return settled


def open_unlabelled(config: RunConfig, data: opening.Data, given_as: str = "DATA") -> Datasets:
    began = checkpoint.first_identity(config.folder)
    listing, rules = (began.listing, began.data_rules) if began else (opening.LISTING, RULES)
    streamed = began.stated_counts is not None if began else None
    train = _open_train(config, opening.find(data, given_as, listing), streamed, listing)
    return Datasets(train, None, None, listing=listing, rules=rules)


def final_protocol(config: RunConfig, data: Datasets, extractor: Extractor) -> Protocol | None:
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
        return Protocol(labelled, val, leaks=data.leaks)
    # Only now, since the search reads every labelled image, as the score itself will.
    if not (protocol := _without_leaks(config, data, labelled, val, extractor)):
        say(f"The run is not scored. {_all_leak(labelled.source, val.source)}")
    return protocol


def _with_labels(config: RunConfig, data: Datasets) -> Datasets:
    open_data = partial(opening.open_data, listing=data.listing)
    asked, supervised, train = config.data, config.supervised, data.train
    require(
        not (supervised and asked.labelled),
        "data.labelled is for pretraining. To train on those labels, give them as data.train.",
    )
    val = None
    if isinstance(train, StreamedTars) and asked.val and not asked.labelled:
        return _with_labels_to_come(config, data, train, open_data(asked.val, "data.val"))
    known = open_data(asked.labelled, "data.labelled") if asked.labelled else train
    if asked.val:
        given, metric = open_data(asked.val, "data.val"), _metric(config, data, known)
        labelled, val = labels.match(known, given, config.seed, metric)
        is_same = data.identify(known) == data.identify(given)
        require(_keeps_leaks(config, data) or not is_same, _all_leak(known, given))
    elif supervised or asked.labelled or _watches_own_classes(config, data):
        labelled = labels.labelled(known, config.seed, _metric(config, data, known))
    else:
        return data
    require(
        not (supervised and labelled.task.dense),
        f"{known.name} has masks, and fine-tuning takes classes or tags. Use sslvit probe --save.",
    )
    if isinstance(labelled.task, Balanced) and not asked.metric:
        say(
            "Some classes are rare, so each counts alike. For plain accuracy, set data.metric=top1."
        )
    labelled = labelled.fraction(asked.label_fraction)
    return replace(data, train=labelled.source if supervised else train, labelled=labelled, val=val)


def _watches_own_classes(config: RunConfig, data: Datasets) -> bool:
    """Subfolders may be dates or cameras, so unnamed they never choose the best checkpoint."""
    train = data.train
    if len(train.classes) < 2 or len(train) > _MOST_LABELS or train.is_fetched:
        return False
    if config.backbone.weights and data.rules > 1:
        say(
            "Without data.labelled, no step is compared with the starting weights. If the classes "
            "of data.train are real ones, give it as data.labelled too."
        )
        return False
    return True


def _metric(config: RunConfig, data: Datasets, known: Source) -> str | None:
    """Return None to let the labels decide. A run keeps any metric that it has settled on."""
    if config.data.metric:
        return config.data.metric
    if data.rules == 1:
        return tasks.of_dataset(known).metric
    began = checkpoint.first_identity(config.folder)
    return began.settings["data.metric"] if began else None


def _keeps_leaks(config: RunConfig, data: Datasets) -> bool:
    return config.data.keep_leaks or data.rules == 1


def _without_leaks(
    config: RunConfig, data: Datasets, train: Labelled, val: Labelled, extractor: Extractor
) -> Protocol | None:
    if _keeps_leaks(config, data):  # the search would read every image, only to count
        return Protocol(train, val)
    distributed.wait_for_data()
    rest, leaks = remove_leaks(train.source, val, extractor)
    return Protocol(train, rest, leaks=leaks) if rest else None


def _all_leak(train: Source, val: Source) -> str:
    return (
        f"Every image of {val.name} copies one of {train.name} or shares its group. Make data.val "
        "with sslvit split. To score them all the same, set data.keep_leaks=true."
    )


def _calibration_fraction(config: RunConfig, data: Datasets) -> float:
    if config.data.calibration_fraction is not None:
        return config.data.calibration_fraction
    if began := checkpoint.first_identity(config.folder):
        return began.settings.get("data.calibration_fraction") or 0.0
    return 0.0 if data.val or data.rules == 1 else _CALIBRATION_FRACTION


def _with_calibration(config: RunConfig, data: Datasets, extractor: Extractor) -> Datasets:
    """Hold out some images, since a model is surer of those that it has learned than of others."""
    labelled = data.labelled
    assert labelled
    held = np.zeros(len(labelled), bool)
    if share := _calibration_fraction(config, data):
        held = _some_groups(labelled, share)
    if held.any():  # a copy of a training image goes back among those
        distributed.wait_for_data()
        rest, taken = (labelled.part(np.flatnonzero(side)).source for side in (~held, held))
        held[held] = ~find_leaks(rest, taken, extractor)[0]
    if not held.any():
        if not data.val:
            say("No image is held out, so nothing is validated and no confidence is calibrated.")
        return data
    say(f"{held.sum():,} of the {len(held):,} images are held out to calibrate the confidences.")
    train, calibration = (labelled.part(np.flatnonzero(part)) for part in (~held, held))
    return replace(data, train=train.source, labelled=train, calibration=calibration)


def _some_groups(labelled: Labelled, share: float) -> np.ndarray:
    """Return a mask [N] of up to that share of the images, or of none if groups are too large."""
    enough = min(len(labelled), math.ceil(_MOST_TO_CALIBRATE / share))
    among = labelled.groups <= np.sort(labelled.groups)[enough - 1]  # their order is by chance
    strata, groups = labelled.strata[among], labelled.groups[among]
    held = np.zeros(len(labelled), bool)
    held[among] = splits.held_out(strata, groups, share, isinstance(labelled.task, Tags))
    return held & (held.sum() <= 2 * share * enough)


def _open_train(
    config: RunConfig, found: Source | opening.Tars, streamed: bool | None, listing: int
) -> Source:
    """Many remote tars without an index are streamed."""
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
    opening.opened(stream.at_hand())
    return stream


def _with_labels_to_come(
    config: RunConfig, data: Datasets, train: StreamedTars, val: Source
) -> Datasets:
    """Checks make do with the labels of the first tars, and the last score reads them all."""
    first = with_folder_labels(train.first(FIRST_WINDOW))
    labels.require_labels(first)
    labels.require_labels(val)
    if len(first.classes) == 1:
        return replace(data, val_to_match=val)
    labelled = labels.labelled(first, config.seed, _metric(config, data, first))
    return replace(data, labelled=labelled.fraction(config.data.label_fraction), val_to_match=val)
