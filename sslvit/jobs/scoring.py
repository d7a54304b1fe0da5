"""Scores a job's models alike, and tests the trained one against the baseline at its best."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from accelerate import PartialState

from sslvit.backbones.base import Backbone
from sslvit.evaluation import linear_probe
from sslvit.evaluation.comparison import methods
from sslvit.evaluation.eval_split import Folds
from sslvit.evaluation.examples import examples_of
from sslvit.evaluation.labels import Labelled
from sslvit.features.extraction import Extractor
from sslvit.jobs.held_out import HeldOut
from sslvit.jobs.result import ImagesNeeded, MethodScore, MethodTest, Outcome
from sslvit.runtime import clock
from sslvit.tasks import significance
from sslvit.tasks.significance import GroupErrors

_MOST_PATCH_VALUES = 1 << 21  # that a mask's k-NN and probe learn from, to spare the budget
_LEAST_GAIN = 1.0  # points, that would be worth proving


class Scored(NamedTuple):
    scores: dict[str, MethodScore]  # by method
    errors: dict[str, GroupErrors]
    samples: int  # that are tested
    groups: int | None = None
    seconds: float = 0.0  # that it took, apart from embedding


def score(backbone: Backbone, held: HeldOut, extractor: Extractor) -> Scored:
    """Score a model by k-NN and a probe, as `sslvit compare` would."""
    embed = partial(examples_of, backbone, extractor=extractor, with_mean=True)
    folds = held.split.folds(embed)
    poolings = linear_probe.poolings_of(backbone.cpu(), folds.train)
    return score_features(folds, poolings, held, extractor.world)


@clock.running()  # if no command has started it
def score_features(
    folds: Folds, poolings: linear_probe.Poolings, held: HeldOut, world: PartialState
) -> Scored:
    began, samples = clock.elapsed(), held.tested(folds.val.labelled)
    tested = folds.val.labelled.subset(samples)
    found = Scored({}, {}, len(tested), tested.group_count)
    for name, method in methods(poolings, world, _MOST_PATCH_VALUES).items():
        predictions = folds.predict(method)[0, samples]
        score = tested.score(predictions)
        found.scores[name] = MethodScore(score.value, score.interval)
        found.errors[name] = tested.group_errors(predictions)
    return found._replace(seconds=clock.elapsed() - began)


def time_methods(
    backbone: Backbone, few: Labelled, predicted: int, extractor: Extractor
) -> tuple[float, float]:
    """Return the seconds to fit a probe to a few labels, and for both methods' prediction."""
    train = examples_of(backbone, few, extractor, with_mean=True)
    poolings, probes = linear_probe.poolings_of(backbone.cpu(), train), []
    fit = partial(linear_probe.fit, train, poolings, extractor.world.device, _MOST_PATCH_VALUES)
    fitting = clock.seconds_each(lambda: probes.append(fit()), warm_up=False)
    val = train.subset(train.labelled.random_samples(predicted))
    return fitting, 2 * clock.seconds_each(lambda: probes[0].predict(val)) / len(val.labelled)


def judge(trained: Scored, baselines: Sequence[Scored]) -> Outcome:
    """Test each method's score against that of the baseline which does best by it."""
    comparison = significance.compare(trained.errors, [each.errors for each in baselines])
    tests, needed = comparison.tests, None
    if comparison.verdict == "cannot tell":
        options = (_needed(test, trained.samples, len(tests)) for test in tests.values())
        needed = min(filter(None, options), key=lambda each: each.images, default=None)
    return Outcome(
        verdict=comparison.verdict,
        tests={
            m: MethodTest(t.ours.score, t.baseline.score, t.paired.p, t.paired.z)
            for m, t in tests.items()
        },
        won=comparison.won,
        lost=comparison.lost,
        needed=needed,
    )


def _needed(test: significance.Test, samples: int, tests: int) -> ImagesNeeded | None:
    """Return the images that would show the difference seen, or None if there is no room."""
    ours, baseline = test.ours, test.baseline
    gain = max(abs(ours.score - baseline.score), _LEAST_GAIN)
    if not ours.metric.is_percent or min(ours.score, baseline.score) + gain > 100:
        return None
    images = significance.images_needed(ours, baseline, samples, gain, tests)
    step = 10 ** max(int(math.log10(images)) - 1, 1)  # it is a rough figure
    return ImagesNeeded(step * math.ceil(max(images, samples + 1) / step), gain)
