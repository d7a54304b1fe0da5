"""Readies a distilling run's teacher: fits it to the data, and caches its features if that pays."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from sslvit.backbones.build import with_spec
from sslvit.data.images.reading import UnreadableImage
from sslvit.data.sources import cache
from sslvit.data.sources.streamed import StreamedTars
from sslvit.errors import require
from sslvit.evaluation import embedding, speed
from sslvit.evaluation.features import ample_resolution
from sslvit.interchange import fitting
from sslvit.objectives.distill import Distill
from sslvit.objectives.parts.frozen import Frozen
from sslvit.run.setup import Run
from sslvit.runtime import distributed
from sslvit.runtime.console import say

# Passes that a live teacher would make over the images. With fewer, a cache would hardly be read.
# With more, the student would learn its few targets by heart.
_WORTH_CACHING = 2, 100


def worth_caching(passes: float) -> bool:
    return _WORTH_CACHING[0] <= passes <= _WORTH_CACHING[1]


def room_for(objective: Distill) -> int:
    """The images whose features the cache can hold."""
    return cache.largest_file() // embedding.room_needed(1, objective.row_width)


def prepare(run: Run) -> None:
    """Before the first step, and again before a run resumes."""
    if not isinstance(objective := run.objective, Distill):
        return
    _fit_teacher(run, objective)
    cached = bool(objective.was_cached) if run.resumed else _chooses_cache(run, objective)
    objective.was_cached.fill_(cached)
    teacher, images = objective.teacher.backbone, run.data.train
    size = "{}x{}".format(*teacher.image_size)
    if not cached:
        say(f"The teacher sees every view live, at {size}.")
        return
    needed = embedding.room_needed(len(images), objective.row_width) / 1e9
    require(
        not isinstance(images, StreamedTars),
        "A stream's features cannot be cached. Set objective.targets=live, or use sslvit index.",
    )
    require(
        not distributed.meet(len(images) > room_for(objective)),
        f"The teacher's features take {needed:.2g} GB, and may have half of the cache. Raise "
        "SSLVIT_CACHE_GB, or begin a run with objective.targets=live.",
    )
    say(f"The teacher sees each image once, at {size}. Its features take {needed:.2g} GB of cache.")
    extractor = replace(run.extractor, cached=True, resolution=ample_resolution(teacher))
    kind = ["teaching", objective.map_size, embedding.identity_of(teacher, extractor)]
    work = extractor.through(teacher, images, lambda x: objective.as_rows(teacher(x)))
    objective.cache = _Cached(embedding.on_disk(work, images, extractor, kind))


def _fit_teacher(run: Run, objective: Distill) -> None:
    teacher, images = objective.teacher.backbone, run.data.train.at_hand()
    student = objective.backbone.spec if run.resumed else None
    bands = fitting.bands_of_teacher(teacher.spec, images, run.config.data.bands, student)
    spec = fitting.for_scoring(teacher.spec.seen_whole(), images, bands)
    objective.teacher = Frozen(with_spec(teacher, spec))


def _chooses_cache(run: Run, objective: Distill) -> bool:
    train, images = run.config.train, run.data.train
    if objective.config.targets != "auto":
        return objective.config.targets == "cached"
    if isinstance(images, StreamedTars) or distributed.meet(len(images) > room_for(objective)):
        return False
    views: float = train.total_steps(len(images)) * train.batch_size
    if train.minutes:
        quiet = replace(run.extractor, quiet=True)
        rate = speed.images_per_second(objective.teacher.backbone, images, quiet)
        views = 60 * train.minutes * rate * run.world.num_processes
    return worth_caching(views / len(images))


@dataclass(frozen=True)
class _Cached:
    """A sample's companion: the teacher's features of it."""

    rows: embedding.OnDisk

    def __call__(self, sample: int, data: bytes) -> Tensor:
        row = int(np.searchsorted(self.rows.samples, sample))
        if sample not in self.rows.samples[row : row + 1]:
            raise UnreadableImage("the teacher could not read it")
        return self.rows.values[row : row + 1].read()[0]
