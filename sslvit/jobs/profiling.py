"""Times every kind of work that a job does, on its own images and on this machine."""

import math
import statistics
from dataclasses import dataclass, field, replace
from functools import cached_property

from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import Size
from sslvit.data.images.formats.base import Resolution
from sslvit.data.sources.source import Source
from sslvit.data.sources.streamed import StreamedTars
from sslvit.evaluation.eval_split import EvalSplit
from sslvit.features import speed
from sslvit.features.extraction import Extractor
from sslvit.jobs import scoring
from sslvit.jobs.held_out import subsample
from sslvit.jobs.planning import LabelCosts, Measurements, ModelCost
from sslvit.jobs.pretrained import Pretrained
from sslvit.run.config import RunConfig
from sslvit.runtime import clock, distributed

# Sizes, as shares of the pretrained model's own.
_RUN_AT, _SCORED_AT = (1, 0.75, 0.5, 0.375, 0.25), (1, 0.75, 0.5, 0.25)
_LARGER = 1.5  # is added to both, if the images have more pixels than the pretrained model sees
_LEAST_SCORED = 32  # on each side, however short the budget
_FITTED, _PREDICTED = 64, 8  # images that are timed
REDUCED_FROM = 4  # times the pretrained model's side. Larger images are not decoded whole.


@dataclass
class Profiler:
    recipe: RunConfig
    pretrained: Pretrained
    data: Source
    split: EvalSplit | None
    given: Extractor  # the user's, before `extractor` suits it to the job
    _costs: dict[Size, ModelCost] = field(default_factory=dict)

    @cached_property
    def side(self) -> float:
        """The side, in pixels, of a square with the median image's area."""
        return median_side(self.data.preview())

    @cached_property
    def extractor(self) -> Extractor:
        """The extractor for every model of the job, so that all are scored on the same pixels."""
        own = max(self.pretrained.own.image_size)
        sources = [self.data.preview(), *([self.split.train.source] if self.split else [])]
        large = max(map(median_side, sources)) > REDUCED_FROM * own
        resolution = Resolution(0, math.ceil(_LARGER * own)) if large else None
        return replace(self.given, resolution=resolution, quiet=True)

    def measure(self, *sizes: Size | None) -> Measurements:
        """Time the loading, and the pretrained model at `sizes` or else at all that suit it."""
        images, own = self.data.preview(), self.pretrained.own
        options = list(dict.fromkeys(filter(None, sizes))) or self._sizes(_RUN_AT)
        baselines = [self._pretrained_cost(own.image_size)]
        if self.split:
            choices = self.pretrained.band_choices(self.split.train, self.extractor)
            costs = list(map(self._pretrained_cost, self._sizes(_SCORED_AT)))
            baselines = [replace(cost, bands=bands) for bands in choices for cost in costs]
        return Measurements(
            machine=speed.Machine.of(self.given.world),
            images=len(self.data),
            streamed=isinstance(self.data, StreamedTars),
            decoding=speed.decoding_seconds(own, images, self.extractor),
            options=list(map(self._pretrained_cost, options)),
            baselines=baselines,
            labels=self._label_costs(self.split) if self.split else None,
            spent=distributed.max_seconds(clock.elapsed()),
        )

    def cost_of(self, model: Backbone, with_head: bool = False) -> ModelCost:
        weights, images = list(model.parameters()), self.data.preview()
        return ModelCost(
            model.image_size,
            parameters=sum(tensor.numel() for tensor in weights) or None,
            megabytes=sum(tensor.nbytes for tensor in weights) / 1e6 or None,
            latency_ms=1000 / speed.images_per_second(model, images, self.extractor, 1, with_head),
            images_per_second=speed.images_per_second(
                model, images, self.extractor, None, with_head
            ),
        )

    def _pretrained_cost(self, size: Size) -> ModelCost:
        if size not in self._costs:
            self._costs[size] = self.cost_of(self.pretrained.at(size))
        return self._costs[size]

    def _sizes(self, shares: tuple[float, ...]) -> list[Size]:
        """Return the pretrained model's size times each share that it can take, largest first."""
        larger = [_LARGER] if self.side > max(self.pretrained.own.image_size) else []
        return list(dict.fromkeys(filter(None, map(self.pretrained.scaled, [*larger, *shares]))))

    def _label_costs(self, split: EvalSplit) -> LabelCosts:
        """Time the scoring of a few labels, on real features, which a fit's time depends on."""
        train, model = split.train, self.pretrained.at(self._sizes(_SCORED_AT)[-1])
        few = subsample(train, _FITTED)
        fitting, predicting = scoring.time_methods(model, few, _PREDICTED, self.extractor)
        return LabelCosts(
            train=len(train),
            val=len(split.val or ()),
            least=max(_LEAST_SCORED, 2 * len(train.task.outputs)),
            decoding=speed.decoding_seconds(self.pretrained.own, train.source, self.extractor),
            fitting=distributed.max_seconds(fitting),
            fitted=len(few),
            predicting=distributed.max_seconds(predicting),
        )


def median_side(images: Source) -> float:
    return statistics.median([math.sqrt(h * w) for h, w in speed.shapes_of(images)] or [math.inf])
