"""Scores models alike, and says whether the trained one beats the start at its best."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from accelerate import PartialState

from sslvit.adapting.held_out import HeldOut
from sslvit.backbones.base import Backbone
from sslvit.evaluation import linear_probe
from sslvit.evaluation.comparison import METHODS, methods
from sslvit.evaluation.examples import examples_of
from sslvit.evaluation.features import Extractor
from sslvit.evaluation.protocol import Rounds
from sslvit.tasks import significance
from sslvit.tasks.significance import Evidence

_MOST_PATCH_VALUES = 1 << 21  # that teach a mask's k-NN and probe, for the sake of the budget
_ONE_ERROR = 0.32  # the p of a difference of one standard error
_LEAST_GAIN = 1.0  # points, that would be worth proving


class Scored(NamedTuple):
    scores: dict[str, dict[str, Any]]  # by method
    evidence: dict[str, Evidence]
    counts: dict[str, int]  # of the samples that prove, and of any groups


def score(backbone: Backbone, held: HeldOut, extractor: Extractor) -> Scored:
    """As `sslvit compare` would."""
    embed = partial(examples_of, backbone, extractor=extractor, with_mean=True)
    rounds = held.protocol.rounds(embed)
    heads = linear_probe.heads_of(backbone.cpu(), rounds.train)
    return score_features(rounds, heads, held, extractor.world)


def score_features(
    rounds: Rounds, heads: linear_probe.Heads, held: HeldOut, world: PartialState
) -> Scored:
    samples = held.proves(rounds.val.labelled)
    proving = rounds.val.labelled.part(samples)
    found = Scored({}, {}, proving.counts())
    for name, method in methods(heads, world, _MOST_PATCH_VALUES).items():
        answers = rounds.answers(method)[0, samples]
        figures = proving.score(answers)
        interval = figures[f"{proving.task.metric}_interval"]
        found.scores[name] = {"score": figures["score"], "interval": interval}
        found.evidence[name] = proving.evidence(answers)
    return found


def best_of(starts: Sequence[Scored]) -> int:
    """By the mean of the methods."""
    totals = [sum(each.score for each in start.evidence.values()) for start in starts]
    return totals.index(max(totals))


def judge(trained: Scored, starts: Sequence[Scored]) -> dict[str, Any]:
    """Each method meets the start at the size that does best on these very images.

    That favours the start. `better` needs a clear gain by one method, while the other has lost
    less than a standard error.
    """
    samples = trained.counts["samples"]
    pairs = {
        method: (ours, max((start.evidence[method] for start in starts), key=lambda e: e.score))
        for method, ours in trained.evidence.items()
    }
    tests = [significance.pair(*pair) for pair in pairs.values()]
    judgements = significance.judge(tests)
    verdict = significance.overall(judgements)
    undecided = set(judgements) == {"cannot tell"}
    if verdict == "better" and any(test.gain < 0 and test.p < _ONE_ERROR for test in tests):
        verdict = "cannot tell"
    figures = {
        method: {"trained": ours.score, "start": theirs.score, "p": test.p}
        for (method, (ours, theirs)), test in zip(pairs.items(), tests, strict=True)
    }
    needed = None
    if undecided:
        options = (_needed(*pair, samples) for pair in pairs.values())
        needed = min(filter(None, options), key=lambda each: each["images"], default=None)
    return {"verdict": verdict, "tests": figures, "needed": needed}


def _needed(ours: Evidence, start: Evidence, samples: int) -> dict[str, Any] | None:
    """To show a difference as large as the one seen. None if the start leaves no room for one."""
    gain = max(abs(ours.score - start.score), _LEAST_GAIN)
    if min(ours.score, start.score) + gain > 100:
        return None
    images = significance.images_needed(ours, start, samples, gain, len(METHODS))
    step = 10 ** max(int(math.log10(images)) - 1, 1)  # it is a rough figure
    return {"images": step * math.ceil(max(images, samples + 1) / step), "points": gain}
