"""The part of a report that explains a score: each class, the confusion and the worst mistakes."""

from dataclasses import dataclass, field
from typing import NamedTuple

from sslvit.tasks.score import Score

_MOST_CONFUSED, _MOST_LISTED = 20, 300  # classes, of which the weakest are shown


class ConfusionRow(NamedTuple):
    name: str
    cells: list[int]
    total: int


@dataclass(frozen=True)
class ScoreSection:
    """What `templates/score_section.html` shows."""

    score: Score
    pictures: dict[str, str] = field(default_factory=dict)  # of the mistakes, as URIs by key
    masks: str | None = None  # a URI of some images with their true and predicted masks

    def table(self) -> list[list[str]]:
        """Return the titles, then a row for each class or target."""
        return self.score.table(_MOST_LISTED)

    def confusion(self) -> list[ConfusionRow]:
        counts = self.score.confusion or {}
        weakest = set(self.score.weakest_first()[:_MOST_CONFUSED])
        names = [name for name in counts if name in weakest]
        return [
            ConfusionRow(
                true, [counts[true].get(name, 0) for name in names], sum(counts[true].values())
            )
            for true in names
        ]

    def plots(self) -> dict[str, str]:
        """Return a chart of predicted against true for each target."""
        from sslvit.report import charts

        points = self.score.points or {}
        return {name: charts.predicted_against_true(each) for name, each in points.items()}
