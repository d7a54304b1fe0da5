"""The result of `sslvit compare`, with its paired tests: as JSON and as a table."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from sslvit.backbones.spec import Size
from sslvit.evaluation.labels import LabelBudget
from sslvit.evaluation.leaks import Leaks
from sslvit.runtime.storage import Json
from sslvit.tasks import significance
from sslvit.tasks.score import Score
from sslvit.tasks.significance import Comparison, GroupErrors

METHODS = {"knn": "k-NN", "probe": "probe"}
_MARKS = {"better": "+", "worse": "-", "cannot tell": "?"}


class Cell(NamedTuple):
    """A model's score by one method, with one number of labels."""

    method: str
    budget: LabelBudget
    score: Score
    errors: GroupErrors

    @property
    def name(self) -> str:
        return f"{METHODS[self.method]} with {self.score.train_samples:,} labels"

    def to_json(self) -> Json:
        score, name = self.score, self.score.metric.name
        content: Json = {"method": self.method, "label_fraction": self.budget.fraction}
        content |= {"shots": self.budget.shots, "train_samples": score.train_samples}
        return content | Score(score.metrics, score.figures, {name: score.interval}).to_json()


class Row(NamedTuple):
    model: str
    image_size: Size
    pool: str | None
    cells: list[Cell]

    def against(self, baseline: "Row") -> Comparison:
        ours, theirs = ({cell.name: cell.errors for cell in row.cells} for row in (self, baseline))
        return significance.compare(ours, [theirs])


@dataclass(frozen=True)
class ComparisonResult:
    rows: list[Row]  # the others are tested against the first
    own_size: int | None  # the row of the first model at its own size, if it was resized
    leaks: Leaks
    precision: str

    @cached_property
    def comparisons(self) -> dict[int, Comparison]:
        return {i: row.against(self.rows[0]) for i, row in enumerate(self.rows) if i}

    @cached_property
    def verdicts_at_own_size(self) -> dict[int, str]:
        own = self.own_size or 0
        return {i: self.rows[i].against(self.rows[own]).verdict for i in range(1, own)}

    def has_room(self, cell: Cell) -> bool:
        return significance.has_room(cell.errors, len(self.rows[0].cells))

    def to_json(self) -> Json:
        score = self.rows[-1].cells[-1].score  # of raw pixels, which met the unreadable images
        copies = [] if score.folds else [key for key, _ in self.leaks.pairs]
        counts = "samples", "groups", "train_samples", "unreadable", "folds"
        return {
            "duplicates": list(dict.fromkeys(copies)),
            "leaks": self.leaks.to_json(),
            "precision": self.precision,
            "models": [self._row_to_json(i, row) for i, row in enumerate(self.rows)],
        } | {key: value for key, value in score.to_json().items() if key in counts}

    def _row_to_json(self, number: int, row: Row) -> Json:
        content: Json = {"model": row.model, "image_size": list(row.image_size), "pool": row.pool}
        if number == 0:
            scores = [cell.to_json() | {"room": self.has_room(cell)} for cell in row.cells]
            return content | {"verdict": None, "scores": scores}
        comparison, scores = self.comparisons[number], []
        for cell, test in zip(row.cells, comparison.tests.values(), strict=True):
            _, p, won, lost = test.paired
            outcome = {"won": won, "lost": lost, "p": p, "verdict": test.judgement}
            scores.append(cell.to_json() | outcome)
        content |= {"verdict": comparison.verdict, "won": comparison.won, "lost": comparison.lost}
        if number in self.verdicts_at_own_size:
            content["verdict_at_own_size"] = self.verdicts_at_own_size[number]
        return content | {"scores": scores}

    def describe(self) -> str:
        first, lines = self.rows[0], []
        for method in METHODS:
            lines += ["", *self._table(method)]
        score = first.cells[-1].score
        lines += [
            "",
            f"Scores are {score.metric.title}{' in percent' * score.metric.is_percent} "
            f"(95% interval) on {score.describe_images()}, in {self.precision}.",
            f"Against {first.model}, by a paired test (+ better, - worse, ? cannot tell):",
            *map(self._verdict, self.comparisons),
        ]
        if full := [cell for cell in first.cells if not self.has_room(cell)]:
            names = ", or ".join(cell.name for cell in full)
            which = (
                "any of these tests" if len(full) == len(first.cells) else f"the test of {names}"
            )
            cure = ". Score more images, in more groups."
            if all(score.metric.is_nearly_perfect(cell.score.value) for cell in full):
                cure = ": there is no room to improve."
            lines.append(f"Even a perfect model would not pass {which}{cure}")
        return "\n".join(line.rstrip() for line in lines)

    def _table(self, method: str) -> Iterable[str]:
        width = max(len(row.model) for row in self.rows)

        def line(name: str, view: str, cells: Iterable[str]) -> str:
            return f"{name:{width}}  {view:13}" + "".join(cell.rjust(25) for cell in cells)

        titles = (_title(cell) for cell in self.rows[0].cells if cell.method == method)
        yield line(METHODS[method], "", titles)
        for number, row in enumerate(self.rows):
            cells = (self._cell(number, cell) for cell in row.cells if cell.method == method)
            yield line(row.model, "{}x{} {}".format(*row.image_size, row.pool or ""), cells)

    def _cell(self, row: int, cell: Cell) -> str:
        mark = _MARKS[self.comparisons[row].tests[cell.name].judgement] if row else " "
        return f"{cell.score.metric.format_interval(cell.score.value, cell.score.interval)} {mark}"

    def _verdict(self, row: int) -> str:
        comparison = self.comparisons[row]
        text = f"  {self.rows[row].model}: {comparison.verdict}"
        if row in self.verdicts_at_own_size:
            text += f" at this size; against it at its own size: {self.verdicts_at_own_size[row]}"
        if comparison.verdict == "split":
            text += (
                f"\n    won: {'; '.join(comparison.won)}\n    lost: {'; '.join(comparison.lost)}"
            )
        return text


def _title(cell: Cell) -> str:
    fraction, shots = cell.budget
    return (
        f"{f'{shots}-shot' if shots else f'{fraction:.0%}'}: {cell.score.train_samples:,} labels  "
    )
