"""Confidence intervals and paired tests. Groups of images count, which `groups` [N] numbers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import scipy

from sslvit.tasks.score import Metric

Z = 1.959964
_BLOCKS = 40
LEVEL = 0.05  # for all of the tests that are judged together
_FLIPS = 20_000  # random ones, where gains are no whole numbers
Bounds = tuple[float, float]
Judgement = Literal["better", "worse", "cannot tell"]
Verdict = Literal["better", "worse", "split", "cannot tell"]


def effective_count(hits: np.ndarray, groups: np.ndarray) -> float:
    """Return how many independent images would tell as much (Korn and Graubard)."""
    rate, count = hits.mean(), len(np.unique(groups))
    if count in (1, len(hits)) or rate in (0, 1):
        return count
    margin = grouped_margin((hits - rate) / len(hits), groups)
    return min(len(hits), rate * (1 - rate) * (Z / max(margin, 1e-9)) ** 2)


def group_sums(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return np.bincount(np.unique(groups, return_inverse=True)[1], values)


def grouped_margin(residuals: np.ndarray, groups: np.ndarray) -> float:
    """Return half the 95% interval of a sum, from each image's deviation [N]."""
    sums = group_sums(residuals, groups)
    if len(sums) < 2:
        return math.inf
    return _t(len(sums)) * math.sqrt((sums**2).sum() * len(sums) / (len(sums) - 1))


def wilson(rate: float, count: float) -> list[float]:
    """Return the 95% interval, in percent, of a rate from 0 to 1 among so many images."""
    spread = Z * math.sqrt(rate * (1 - rate) / count + (Z / count / 2) ** 2)
    centre, shrink = rate + Z**2 / count / 2, 100 / (1 + Z**2 / count)
    return around(centre * shrink, spread * shrink)


def blocks(groups: np.ndarray) -> np.ndarray:
    """Return a mask [1 + K, N] of all images, then of all but each of K blocks of whole groups."""
    numbers = np.unique(groups, return_inverse=True)[1]
    return np.arange(-1, min(_BLOCKS, numbers.max() + 1))[:, None] != numbers % _BLOCKS


def jackknife_error(replicates: np.ndarray) -> float:
    return math.sqrt((len(replicates) - 1) * np.var(replicates))


def jackknife(score: float, replicates: np.ndarray, bounds: Bounds = (0, 100)) -> list[float]:
    """Return the 95% interval of a score, from its value without each of `blocks`."""
    if len(replicates) < 2:
        return list(map(float, bounds))
    return around(score, _t(len(replicates)) * jackknife_error(replicates), bounds)


def around(centre: float, margin: float, bounds: Bounds = (0, 100)) -> list[float]:
    return np.clip([centre - margin, centre + margin], *bounds).tolist()


def _t(groups: int) -> float:
    return float(scipy.stats.t.ppf(0.975, groups - 1))


class GroupErrors(NamedTuple):
    """What a paired test needs of one model's predictions. It has one of the two lists."""

    score: float
    errors: Sequence[float] = ()  # the summed errors of each group
    replicates: Sequence[float] = ()  # the score without each block of groups
    metric: Metric = Metric("score", "score")

    @property
    def merit(self) -> float:
        return self.metric.merit(self.score)

    def perfect(self) -> "GroupErrors":
        best = self.metric.perfect
        return GroupErrors(best, [0] * len(self.errors), [best] * len(self.replicates), self.metric)


class PairedTest(NamedTuple):
    """The outcome of a paired test."""

    z: float  # the gain, in standard errors
    p: float
    won: int | None = None  # images, net within each group, where all count alike
    lost: int | None = None


@dataclass(frozen=True)
class Test:
    """One score of a model, against the best of the baselines' scores of that kind."""

    ours: GroupErrors
    baseline: GroupErrors
    paired: PairedTest
    judgement: Judgement


@dataclass(frozen=True)
class Comparison:
    tests: dict[str, Test]

    @property
    def won(self) -> list[str]:
        return [name for name, test in self.tests.items() if test.judgement == "better"]

    @property
    def lost(self) -> list[str]:
        """The tests that are clearly lost, or beside a win, by more than a standard error."""
        return [
            name
            for name, test in self.tests.items()
            if test.judgement == "worse" or (self.won and test.paired.z < -1)
        ]

    @property
    def verdict(self) -> Verdict:
        if self.won:
            return "split" if self.lost else "better"
        return "worse" if self.lost else "cannot tell"


def compare(
    ours: Mapping[str, GroupErrors], baselines: Sequence[Mapping[str, GroupErrors]]
) -> Comparison:
    """Test each named score against the baseline that does best at it, which favours those."""
    best = [max((each[name] for each in baselines), key=lambda e: e.merit) for name in ours]
    tests = [paired_test(*both) for both in zip(ours.values(), best, strict=True)]
    found = map(Test, ours.values(), best, tests, judge(tests))
    return Comparison(dict(zip(ours, found, strict=True)))


def paired_test(ours: GroupErrors, reference: GroupErrors) -> PairedTest:
    if len(ours.errors):
        return sign_flip(np.subtract(reference.errors, ours.errors))
    gain, changes = ours.merit - reference.merit, np.subtract(ours.replicates, reference.replicates)
    if len(changes) < 2 or not gain:
        return PairedTest(0.0, 1.0)
    z = gain / max(jackknife_error(changes), 1e-12)
    # Blocks that all agree have no spread, yet say no more than as many coins.
    p = max(2 * scipy.stats.t.sf(abs(z), len(changes) - 1), 2.0 ** (1 - len(changes)))
    return PairedTest(z, float(p))


def sign_flip(gains: np.ndarray) -> PairedTest:
    """Test whether each group's gain could as well have been a loss.

    For whole numbers it is exact, and for groups of one image it is McNemar's test.
    """
    z = float(gains.sum() / max(np.linalg.norm(gains), 1e-12))
    sizes, counts = np.unique(np.abs(gains[gains != 0]).round(9), return_counts=True)
    if gains.dtype.kind == "f":
        rng, totals = np.random.default_rng(0), np.zeros(_FLIPS)
        for size, count in zip(sizes, counts, strict=True):
            totals += size * (2 * rng.binomial(count, 0.5, _FLIPS) - count)
        as_large = np.count_nonzero(np.abs(totals) >= abs(gains.sum()) - 1e-6)
        return PairedTest(z, float(as_large + 1) / (_FLIPS + 1))
    won, lost = int(gains.clip(min=0).sum()), -int(gains.clip(max=0).sum())
    chances = np.ones(1)  # of each number of images won
    for size, count in zip(sizes, counts, strict=True):
        of_size = np.zeros(size * count + 1)
        of_size[::size] = scipy.stats.binom.pmf(np.arange(count + 1), count, 0.5)
        chances = scipy.signal.convolve(chances, of_size)
    p = np.clip(2 * chances[: min(won, lost) + 1].sum(), 0, 1)
    return PairedTest(z, float(p), won, lost)


def judge(tests: Sequence[PairedTest]) -> list[Judgement]:
    """Judge several tests together, with Holm's correction."""
    judgements: list[Judgement] = ["cannot tell"] * len(tests)
    for passed, i in enumerate(sorted(range(len(tests)), key=lambda i: tests[i].p)):
        if tests[i].p > LEVEL / (len(tests) - passed):
            break
        judgements[i] = "better" if tests[i].z > 0 else "worse"
    return judgements


def images_needed(
    ours: GroupErrors, reference: GroupErrors, images: int, gain: float, tests: int
) -> float:
    """Return the images with which one of `tests` shows a `gain` in points, 4 times in 5."""
    if len(ours.errors):
        error = 100 * np.linalg.norm(np.subtract(ours.errors, reference.errors)) / images
    else:
        error = jackknife_error(np.subtract(ours.replicates, reference.replicates))
    variance = max(
        images * float(error) ** 2, 100 * gain
    )  # so many predictions at least must change
    return float(
        variance
        * ((scipy.stats.norm.isf(LEVEL / tests / 2) + scipy.stats.norm.ppf(0.8)) / gain) ** 2
    )


def has_room(reference: GroupErrors, tests: int) -> bool:
    """Return whether a perfect model would be judged better, in one of that many tests."""
    return bool(paired_test(reference.perfect(), reference).p <= LEVEL / tests)
