"""From a config to the datasets that a run trains and is scored on."""

from dataclasses import dataclass, replace
from functools import partial

from sslvit.data.loading.stream_order import FIRST_WINDOW
from sslvit.data.sources import opening, remote
from sslvit.data.sources.by_folder import with_folder_labels
from sslvit.data.sources.shards import Shards
from sslvit.data.sources.source import Source
from sslvit.data.sources.streamed import StreamedTars
from sslvit.errors import require
from sslvit.evaluation import labels
from sslvit.evaluation.labels import Labelled
from sslvit.run.config import RunConfig
from sslvit.runtime.console import say, warn
from sslvit.tasks.base import Task
from sslvit.training import checkpoint

_MOST_LABELS = 5_000_000  # that are listed just to watch a run


@dataclass(frozen=True)
class Datasets:
    train: Source
    labelled: Labelled | None  # whose labels may be used: `data.labelled`, or a part of `train`
    val: Labelled | None
    val_to_match: Source | None = None  # in its place, while the classes of a stream are unknown
    listing: int = opening.LISTING

    @property
    def task(self) -> Task | None:
        return self.labelled.task if self.labelled else None


def open_datasets(config: RunConfig) -> Datasets:
    """A resumed run reads its data as it began to."""
    bare = open_unlabelled(config, config.data.train, "data.train")
    return replace(_with_labels(config, bare.train, bare.listing), listing=bare.listing)


def open_unlabelled(config: RunConfig, data: opening.Data, given_as: str = "DATA") -> Datasets:
    began = checkpoint.first_identity(config.folder)
    listing = began.listing if began else opening.LISTING
    streamed = began.stated_counts is not None if began else None
    train = _open_train(config, opening.find(data, given_as, listing), streamed, listing)
    return Datasets(train, None, None, listing=listing)


def _with_labels(config: RunConfig, train: Source, listing: int) -> Datasets:
    open_data = partial(opening.open_data, listing=listing)
    asked, supervised = config.data, config.supervised
    require(
        not (supervised and asked.labelled),
        "data.labelled is for pretraining. To train on those labels, give them as data.train.",
    )
    val = None
    if isinstance(train, StreamedTars) and asked.val and not asked.labelled:
        return _with_labels_to_come(config, train, open_data(asked.val, "data.val"))
    known = open_data(asked.labelled, "data.labelled") if asked.labelled else train
    if asked.val:
        labelled, val = labels.match(known, open_data(asked.val, "data.val"), config.seed)
    elif supervised or asked.labelled:
        labelled = labels.labelled(known, seed=config.seed)
    elif len(train.classes) > 1 and len(train) <= _MOST_LABELS and not train.is_fetched:
        labelled = labels.labelled(train, seed=config.seed)
    else:
        return Datasets(train, None, None)
    require(
        not (supervised and labelled.task.dense),
        f"{known.name} has masks, and fine-tuning takes classes or tags. Use sslvit probe --save.",
    )
    if supervised and not val:
        warn("Without data.val nothing is validated, and no best checkpoint is kept.")
    labelled = labelled.fraction(asked.label_fraction)
    return Datasets(labelled.source if supervised else train, labelled, val)


def scored_sets(config: RunConfig, data: Datasets) -> tuple[Labelled, Labelled] | None:
    """What a finished run's score is taken on: the labelled images, and val."""
    if isinstance(data.train, StreamedTars) and data.val_to_match:
        whole = with_folder_labels(data.train.whole())
        labelled, val = labels.match(whole, data.val_to_match, config.seed)
        return labelled.fraction(config.data.label_fraction), val
    return (data.labelled, data.val) if data.labelled and data.val else None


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


def _with_labels_to_come(config: RunConfig, train: StreamedTars, val: Source) -> Datasets:
    """Checks make do with the labels of the first tars, and the last score reads them all."""
    first = with_folder_labels(train.first(FIRST_WINDOW))
    labels.require_labels(first)
    labels.require_labels(val)
    if len(first.classes) == 1:
        return Datasets(train, None, None, val)
    labelled = labels.labelled(first, seed=config.seed).fraction(config.data.label_fraction)
    return Datasets(train, labelled, None, val)
