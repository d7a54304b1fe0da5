"""Whether one model beats another on the same images. Groups count, not their images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats
from scipy.signal import convolve

from sslvit.tasks.intervals import jackknife_error

LEVEL = 0.05  # for all of the tests that are judged together
NEARLY_PERFECT = 90  # percent. Under that, a test that none can pass has too few images.
_FLIPS = 20_000  # random ones, where gains are no whole numbers
Judgement = Literal["better", "worse", "cannot tell"]
Verdict = Literal["better", "worse", "split", "cannot tell"]


class Evidence(NamedTuple):
    """What a paired test needs of one model's answers. Each has one of the two lists."""

    score: float
    errors: Sequence[float] = ()  # the wrong answers in each group, perhaps weighted
    replicates: Sequence[float] = ()  # the score without each block of groups

    def perfect(self) -> "Evidence":
        return Evidence(100, [0] * len(self.errors), [100] * len(self.replicates))


class Paired(NamedTuple):
    """The outcome of a paired test."""

    z: float  # the gain, in standard errors
    p: float
    won: int | None = None  # images, net within each group, where all count alike
    lost: int | None = None


@dataclass(frozen=True)
class Test:
    """One score of a model, against the best of the baselines' scores of that kind."""

    ours: Evidence
    baseline: Evidence
    paired: Paired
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
    ours: Mapping[str, Evidence], baselines: Sequence[Mapping[str, Evidence]]
) -> Comparison:
    """Test each named score against the baseline that does best at it, which favours those."""
    best = [max((each[name] for each in baselines), key=lambda e: e.score) for name in ours]
    tests = [pair(*both) for both in zip(ours.values(), best, strict=True)]
    found = map(Test, ours.values(), best, tests, judge(tests))
    return Comparison(dict(zip(ours, found, strict=True)))


def pair(ours: Evidence, reference: Evidence) -> Paired:
    if len(ours.errors):
        return sign_flip(np.subtract(reference.errors, ours.errors))
    gain, changes = ours.score - reference.score, np.subtract(ours.replicates, reference.replicates)
    if len(changes) < 2 or not gain:
        return Paired(0.0, 1.0)
    z = gain / max(jackknife_error(changes), 1e-12)
    # Blocks that all agree have no spread, yet say no more than as many coins.
    p = max(2 * stats.t.sf(abs(z), len(changes) - 1), 2.0 ** (1 - len(changes)))
    return Paired(z, float(p))


def sign_flip(gains: np.ndarray) -> Paired:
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
        return Paired(z, (as_large + 1) / (_FLIPS + 1))
    won, lost = int(gains.clip(min=0).sum()), -int(gains.clip(max=0).sum())
    chances = np.ones(1)  # of each number of images won
    for size, count in zip(sizes, counts, strict=True):
        of_size = np.zeros(size * count + 1)
        of_size[::size] = stats.binom.pmf(np.arange(count + 1), count, 0.5)
        chances = convolve(chances, of_size)
    p = np.clip(2 * chances[: min(won, lost) + 1].sum(), 0, 1)
    return Paired(z, float(p), won, lost)


def judge(tests: Sequence[Paired]) -> list[Judgement]:
    """With Holm's correction."""
    judgements: list[Judgement] = ["cannot tell"] * len(tests)
    for passed, i in enumerate(sorted(range(len(tests)), key=lambda i: tests[i].p)):
        if tests[i].p > LEVEL / (len(tests) - passed):
            break
        judgements[i] = "better" if tests[i].z > 0 else "worse"
    return judgements


def images_needed(
    ours: Evidence, reference: Evidence, images: int, gain: float, tests: int
) -> float:
    """Of this kind, for one of that many tests to show a true `gain` four times in five."""
    if len(ours.errors):
        error = 100 * np.linalg.norm(np.subtract(ours.errors, reference.errors)) / images
    else:
        error = jackknife_error(np.subtract(ours.replicates, reference.replicates))
    variance = max(images * float(error) ** 2, 100 * gain)  # so many answers at least must change
    return float(variance * ((stats.norm.isf(LEVEL / tests / 2) + stats.norm.ppf(0.8)) / gain) ** 2)


def has_room(reference: Evidence, tests: int) -> bool:
    """Whether a perfect model would be judged better, in one of that many tests."""
    return pair(reference.perfect(), reference).p <= LEVEL / tests
