"""Scores models alike, and says whether the trained one beats the start at its best."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from accelerate import PartialState

from sslvit.backbones.base import Backbone
from sslvit.evaluation import linear_probe
from sslvit.evaluation.comparison import METHODS, methods
from sslvit.evaluation.examples import examples_of
from sslvit.evaluation.features import Extractor
from sslvit.evaluation.labels import Labelled
from sslvit.evaluation.protocol import Rounds
from sslvit.jobs.held_out import HeldOut
from sslvit.runtime import clock
from sslvit.tasks import significance
from sslvit.tasks.significance import Evidence

_MOST_PATCH_VALUES = 1 << 21  # that a mask's k-NN and probe learn from, to spare the budget
_LEAST_GAIN = 1.0  # points, that would be worth proving


class Scored(NamedTuple):
    scores: dict[str, dict[str, Any]]  # by method
    evidence: dict[str, Evidence]
    counts: dict[str, int]  # of the samples that are tested, and of any groups
    seconds: float = 0.0  # that it took, apart from embedding


def score(backbone: Backbone, held: HeldOut, extractor: Extractor) -> Scored:
    """Score a model by k-NN and a probe, as `sslvit compare` would."""
    embed = partial(examples_of, backbone, extractor=extractor, with_mean=True)
    rounds = held.protocol.rounds(embed)
    heads = linear_probe.heads_of(backbone.cpu(), rounds.train)
    return score_features(rounds, heads, held, extractor.world)


@clock.running()  # if no command has started it
def score_features(
    rounds: Rounds, heads: linear_probe.Heads, held: HeldOut, world: PartialState
) -> Scored:
    began, samples = clock.elapsed(), held.tested(rounds.val.labelled)
    tested = rounds.val.labelled.part(samples)
    found = Scored({}, {}, tested.counts())
    for name, method in methods(heads, world, _MOST_PATCH_VALUES).items():
        answers = rounds.answers(method)[0, samples]
        figures = tested.score(answers)
        interval = figures[f"{tested.task.metric}_interval"]
        found.scores[name] = {"score": figures["score"], "interval": interval}
        found.evidence[name] = tested.evidence(answers)
    return found._replace(seconds=clock.elapsed() - began)


def time_methods(
    backbone: Backbone, few: Labelled, answered: int, extractor: Extractor
) -> tuple[float, float]:
    """Return the seconds to fit a probe to a few labels, and those for both methods' answer."""
    train = examples_of(backbone, few, extractor, with_mean=True)
    heads, probes = linear_probe.heads_of(backbone.cpu(), train), []
    fit = partial(linear_probe.fit, train, heads, extractor.world.device, _MOST_PATCH_VALUES)
    fitting = clock.seconds_each(lambda: probes.append(fit()), warm_up=False)
    val = train.part(train.labelled.some(answered))
    return fitting, 2 * clock.seconds_each(lambda: probes[0].answers(val)) / len(val.labelled)


def best_of(starts: Sequence[Scored]) -> int:
    """Return which has the best mean over the methods."""
    totals = [sum(each.score for each in start.evidence.values()) for start in starts]
    return totals.index(max(totals))


def judge(trained: Scored, starts: Sequence[Scored]) -> dict[str, Any]:
    """Return the `verdict`, its `tests`, and if it cannot tell, the images that are `needed`."""
    comparison = significance.compare(trained.evidence, [start.evidence for start in starts])
    tests, needed = comparison.tests, None
    if comparison.verdict == "cannot tell":
        samples = trained.counts["samples"]
        options = (_needed(test.ours, test.baseline, samples) for test in tests.values())
        needed = min(filter(None, options), key=lambda each: each["images"], default=None)
    figures = {
        method: {"trained": test.ours.score, "start": test.baseline.score, "p": test.paired.p}
        for method, test in tests.items()
    }
    outcome = {"verdict": comparison.verdict, "won": comparison.won, "lost": comparison.lost}
    return outcome | {"tests": figures, "needed": needed}


def _needed(ours: Evidence, start: Evidence, samples: int) -> dict[str, Any] | None:
    """Return the images that would show the difference seen, or None if there is no room."""
    gain = max(abs(ours.score - start.score), _LEAST_GAIN)
    if min(ours.score, start.score) + gain > 100:
        return None
    images = significance.images_needed(ours, start, samples, gain, len(METHODS))
    step = 10 ** max(int(math.log10(images)) - 1, 1)  # it is a rough figure
    return {"images": step * math.ceil(max(images, samples + 1) / step), "points": gain}
