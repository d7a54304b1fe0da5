"""Times every kind of work that a job does, on its own images and on this machine."""

import math
import statistics
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import Size
from sslvit.data.images.formats.base import Resolution
from sslvit.data.images.reading import UnreadableImage, open_image
from sslvit.data.sources.source import Source
from sslvit.data.sources.streamed import StreamedTars
from sslvit.evaluation import speed
from sslvit.evaluation.features import Extractor
from sslvit.evaluation.protocol import Protocol
from sslvit.jobs import scoring
from sslvit.jobs.held_out import subsample
from sslvit.jobs.planning import LabelCosts, Measurements, ModelCost
from sslvit.jobs.start import Start
from sslvit.run.config import RunConfig
from sslvit.runtime import clock, distributed

# Sizes, as shares of the start's own.
_RUN_AT, _SCORED_AT = (1, 0.75, 0.5, 0.375, 0.25), (1, 0.75, 0.5, 0.25)
_LARGER = 1.5  # joins both, if the images have more pixels than the start sees
_LEAST_SCORED = 32  # on each side, however short the budget
_OPENED, _FITTED, _ANSWERED = 16, 64, 8  # images that are timed
_REDUCED_FROM = 4  # times the start's side. Larger images are not decoded whole.


@dataclass
class Bench:
    recipe: RunConfig
    start: Start
    data: Source
    protocol: Protocol | None
    given: Extractor
    _costs: dict[Size, ModelCost] = field(default_factory=dict)

    @cached_property
    def side(self) -> float:
        """The side, in pixels, of a square with the median image's area."""
        return usual_side(self.data.at_hand())

    @cached_property
    def extractor(self) -> Extractor:
        """What embeds for every model of the job, so that all are scored on the same pixels."""
        own = max(self.start.own.image_size)
        sources = [self.data.at_hand(), *([self.protocol.train.source] if self.protocol else [])]
        large = max(map(usual_side, sources)) > _REDUCED_FROM * own
        resolution = Resolution(0, math.ceil(_LARGER * own)) if large else None
        return replace(self.given, resolution=resolution, quiet=True)

    def measure(self, only_size: Size | None = None) -> Measurements:
        """Time the start at the sizes that it may run at, or at `only_size`, and the loading."""
        images, own = self.data.at_hand(), self.start.own
        options = [only_size] if only_size else self._sizes(_RUN_AT)
        baselines = [self._start_cost(own.image_size)]
        if self.protocol:
            choices = self.start.band_choices(self.protocol.train, self.extractor)
            costs = list(map(self._start_cost, self._sizes(_SCORED_AT)))
            baselines = [replace(cost, bands=bands) for bands in choices for cost in costs]
        return Measurements(
            machine=speed.Machine.of(self.given.world),
            images=len(self.data),
            streamed=isinstance(self.data, StreamedTars),
            decoding=speed.decoding_seconds(own, images, self.extractor),
            options=list(map(self._start_cost, options)),
            baselines=baselines,
            labels=self._label_costs(self.protocol) if self.protocol else None,
            spent=distributed.slowest(clock.elapsed()),
        )

    def cost_of(self, model: Backbone) -> ModelCost:
        weights, images = list(model.parameters()), self.data.at_hand()
        return ModelCost(
            model.image_size,
            parameters=sum(tensor.numel() for tensor in weights) or None,
            megabytes=sum(tensor.nbytes for tensor in weights) / 1e6 or None,
            latency_ms=1000 / speed.images_per_second(model, images, self.extractor, 1),
            images_per_second=speed.images_per_second(model, images, self.extractor),
        )

    def _start_cost(self, size: Size) -> ModelCost:
        if size not in self._costs:
            self._costs[size] = self.cost_of(self.start.at(size))
        return self._costs[size]

    def _sizes(self, shares: tuple[float, ...]) -> list[Size]:
        """Return those that the start can take, largest first."""
        larger = [_LARGER] if self.side > max(self.start.own.image_size) else []
        return list(dict.fromkeys(filter(None, map(self.start.scaled, [*larger, *shares]))))

    def _label_costs(self, protocol: Protocol) -> LabelCosts:
        """Score the smallest start on a few labels, since a fit's time depends on its features."""
        train, model = protocol.train, self.start.at(self._sizes(_SCORED_AT)[-1])
        few = subsample(train, _FITTED)
        fitting, answering = scoring.time_methods(model, few, _ANSWERED, self.extractor)
        return LabelCosts(
            train=len(train),
            val=len(protocol.val or ()),
            least=max(_LEAST_SCORED, 2 * len(train.task.outputs)),
            decoding=speed.decoding_seconds(self.start.own, train.source, self.extractor),
            fitting=distributed.slowest(fitting),
            fitted=len(few),
            answering=distributed.slowest(answering),
        )


def usual_side(images: Source) -> float:
    sides = []
    for data, _ in images.iterate(images.spread(_OPENED)):
        with suppress(UnreadableImage):
            sides.append(math.sqrt(math.prod(open_image(data)[0].size)))
    return statistics.median(sides or [math.inf])
