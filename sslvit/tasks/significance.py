"""Whether one model beats another on the same images. Groups count, not their images."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats
from scipy.signal import convolve

from sslvit.tasks.intervals import jackknife_error

LEVEL = 0.05  # for all of the tests that are judged together
NEARLY_PERFECT = 90  # percent. Under that, a test that none can pass has too few images.
Judgement = Literal["better", "worse", "cannot tell"]


class Evidence(NamedTuple):
    """What a paired test needs of one model's answers. Each has one of the two lists."""

    score: float
    errors: Sequence[int] = ()  # the wrong answers in each group
    replicates: Sequence[float] = ()  # the score without each block of groups

    def perfect(self) -> "Evidence":
        return Evidence(100, [0] * len(self.errors), [100] * len(self.replicates))


class Paired(NamedTuple):
    gain: float
    p: float
    won: int | None = None  # images, net within each group, where answers are right or wrong
    lost: int | None = None


def pair(ours: Evidence, reference: Evidence) -> Paired:
    gain = ours.score - reference.score
    if len(ours.errors):
        return sign_flip(np.subtract(reference.errors, ours.errors))
    changes = np.subtract(ours.replicates, reference.replicates)
    if len(changes) < 2 or not gain:
        return Paired(gain, 1.0)
    p = 2 * stats.t.sf(abs(gain) / max(jackknife_error(changes), 1e-12), len(changes) - 1)
    # Blocks that all agree have no spread, yet say no more than as many coins.
    return Paired(gain, max(float(p), 2.0 ** (1 - len(changes))))


def sign_flip(gains: np.ndarray) -> Paired:
    """The exact test that each group's gain could as well have been a loss.

    For groups of one image it is McNemar's.
    """
    won, lost = int(gains.clip(min=0).sum()), -int(gains.clip(max=0).sum())
    chances = np.ones(1)  # of each number of images won
    for size, count in zip(*np.unique(np.abs(gains[gains != 0]), return_counts=True), strict=True):
        of_size = np.zeros(size * count + 1)
        of_size[::size] = stats.binom.pmf(np.arange(count + 1), count, 0.5)
        chances = convolve(chances, of_size)
    p = np.clip(2 * chances[: min(won, lost) + 1].sum(), 0, 1)
    return Paired(won - lost, float(p), won, lost)


def judge(tests: Sequence[Paired]) -> list[Judgement]:
    """With Holm's correction."""
    judgements: list[Judgement] = ["cannot tell"] * len(tests)
    for passed, i in enumerate(sorted(range(len(tests)), key=lambda i: tests[i].p)):
        if tests[i].p > LEVEL / (len(tests) - passed):
            break
        judgements[i] = "better" if tests[i].gain > 0 else "worse"
    return judgements


def overall(judgements: Sequence[Judgement]) -> Judgement:
    """What the clear ones say, if they agree."""
    clear = set(judgements) - {"cannot tell"}
    return clear.pop() if len(clear) == 1 else "cannot tell"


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
