"""The values that a config key may take, declared in its type: `lr: Positive[float]`.

On a list, a range holds for each item. `None` always passes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Range:
    words: str  # the rule as a message says it, after "must be"
    holds: Callable[[Any], bool]

    def admits(self, value: Any) -> bool:
        return all(map(self.holds, value if isinstance(value, list) else [value]))


@dataclass(frozen=True)
class Form(Range):
    """A rule for a list as a whole."""

    def admits(self, value: Any) -> bool:
        return self.holds(value)


def length(count: int, words: str) -> Form:
    return Form(words, lambda values: not isinstance(values, list) or len(values) == count)


Count = Annotated[T, Range("at least 1", lambda x: x >= 1)]
Positive = Annotated[T, Range("above 0", lambda x: 0 < x < math.inf)]
NonNegative = Annotated[T, Range("0 or more", lambda x: 0 <= x < math.inf)]
Fraction = Annotated[T, Range("from 0 to 1", lambda x: 0 <= x <= 1)]
PositiveFraction = Annotated[T, Range("above 0 and at most 1", lambda x: 0 < x <= 1)]
ProperFraction = Annotated[T, Range("between 0 and 1", lambda x: 0 < x < 1)]
BelowOne = Annotated[T, Range("at least 0 and below 1", lambda x: 0 <= x < 1)]
PartOfRun = Annotated[T, Range("a fraction of the run: at least 0, below 1", lambda x: 0 <= x < 1)]

ASCENDING = Form("[least, greatest]", lambda pair: len(pair) == 2 and pair[0] <= pair[1])
FIRST_AND_LAST = length(2, "[first, last]")
FractionInterval = Annotated[PositiveFraction[list[float]], ASCENDING]
