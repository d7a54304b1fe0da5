"""From the arguments that the public functions share to a model that is ready for its data."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import adapt, with_spec
from sslvit.backbones.spec import BackboneSpec, height_and_width
from sslvit.data.sources.opening import Data, open_data
from sslvit.data.sources.source import Source
from sslvit.errors import require
from sslvit.evaluation import labels
from sslvit.evaluation.features import SMALLER_JOB, Extractor
from sslvit.evaluation.protocol import Protocol
from sslvit.interchange.hints import Hints
from sslvit.interchange.load import load_backbone
from sslvit.runtime import distributed, faults, hardware
from sslvit.runtime.console import say
from sslvit.tasks.balanced import Balanced

ImageSize = int | str | tuple[int, int] | None  # 224, "224x320" or (224, 320)


def backbone_of(
    model: str | Path, image_size: ImageSize, pool: str | None, resize: bool = True
) -> Backbone:
    """Without `resize`, the size only tells the grid of a file that does not show its own."""
    require(pool in (None, "cls", "mean"), f"Unknown pooling {pool}. Use cls or mean.")
    size = None if image_size is None else height_and_width(image_size)
    changes = {"image_size": size} if size and resize else {}
    backbone = load_backbone(model, Hints(wanted_size=size), **changes)
    return backbone if backbone.spec.pool.startswith(pool or "") else adapt(backbone, pool=pool)


@contextmanager
def preparing(precision: str, workers: int | None) -> Iterator[Extractor]:
    """The settings are checked before the block opens models and data. The ranks meet after it."""
    require((workers or 0) >= 0, "The number of workers must be 0 or more.")
    with faults.explained(SMALLER_JOB):
        world = distributed.start()
        chosen = hardware.choose_precision(precision, world.device)
        falls_back = hardware.may_fall_back(precision, chosen)
        yield Extractor(world, chosen, workers, cached=True, falls_back=falls_back)
        distributed.wait_for_data()


def fitted(
    backbone: Backbone,
    rule: Callable[..., BackboneSpec],
    source: Source,
    bands: Sequence[int] | None,
    whole: bool = False,
) -> Backbone:
    spec = backbone.spec.seen_whole() if whole else backbone.spec
    return with_spec(backbone, rule(spec, source, tuple(bands) if bands else None))


def protocol_of(
    known: Source, val: Data | None, seed: int, metric: str | None, fraction: float = 1.0
) -> Protocol:
    """Open the labels of a command. Without `val`, it cross-validates."""
    if val is None:
        protocol = Protocol(labels.labelled(known, seed, metric), None, fraction)
    else:
        protocol = Protocol(*labels.match(known, open_data(val, "--val"), seed, metric), fraction)
    if metric is None and isinstance(protocol.train.task, Balanced):
        say("Some classes are rare, so each counts alike. For plain accuracy, add --metric top1.")
    return protocol
