"""The one test of whether a model beats another: McNemar's, exact, with Holm's correction."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import binomtest

LEVEL = 0.05  # for all of the tests that are judged together
Judgement = Literal["better", "worse", "cannot tell"]


class Paired(NamedTuple):
    """Of the same images, those that only the one model got right, and only the other."""

    won: int
    lost: int

    @property
    def p(self) -> float:
        changed = self.won + self.lost
        return float(binomtest(self.won, changed).pvalue) if changed else 1.0


def pair(hits: ArrayLike, reference: ArrayLike) -> Paired:
    ours, theirs = np.asarray(hits, dtype=bool), np.asarray(reference, dtype=bool)
    return Paired(int((ours & ~theirs).sum()), int((theirs & ~ours).sum()))


def judge(tests: Sequence[Paired]) -> list[Judgement]:
    judgements: list[Judgement] = ["cannot tell"] * len(tests)
    for passed, i in enumerate(sorted(range(len(tests)), key=lambda i: tests[i].p)):
        if tests[i].p > LEVEL / (len(tests) - passed):
            break
        judgements[i] = "better" if tests[i].won > tests[i].lost else "worse"
    return judgements


def overall(judgements: Sequence[Judgement]) -> Judgement:
    """What the clear ones say, if they agree."""
    clear = set(judgements) - {"cannot tell"}
    return clear.pop() if len(clear) == 1 else "cannot tell"
