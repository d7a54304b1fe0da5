"""A job's result in words, for the terminal and for the report."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from sslvit import report, tasks
from sslvit.evaluation.comparison_result import METHODS
from sslvit.jobs.base import Job
from sslvit.jobs.result import HEAD, JobResult, ModelRow, Overlap
from sslvit.report.scores import ScoreSection
from sslvit.tasks.score import Metric
from sslvit.tasks.significance import LEVEL

_TITLES = METHODS | {HEAD: "Score"}
_COSTS = {  # a column's title, the field of `ModelCost` that it shows, and how
    "parameters": ("parameters", lambda count: f"{count / 1e6:,.2f}M"),
    "MB": ("megabytes", "{:,.1f}".format),
    "latency, ms": ("latency_ms", "{:,.1f}".format),
    "images/s": ("images_per_second", "{:,.1f}".format),
}


@dataclass(frozen=True)
class Summary:
    job: Job
    result: JobResult

    @property
    def metric(self) -> Metric:
        assert self.result.metric
        return tasks.by_metric(self.result.metric).metrics[0]

    @property
    def headline(self) -> str:
        return self.job.headlines[self.result.verdict]

    def findings(self) -> list[str]:
        """Return the sentences that back the verdict."""
        job, result = self.job, self.result
        if not result.test_set:
            advice = "For a verdict, repeat the command with a few labelled images as --labelled."
            return [f"{advice} That trains nothing again.", *job.remarks(result)]
        gains = ", ".join(
            f"{METHODS.get(method, self.metric.title)} {self.metric.format(test.start)} to "
            f"{self.metric.format(test.trained)} (p = {test.p:.2g})"
            for method, test in result.tests.items()
        )
        ours = job.title_of(result.judged.model)
        lines = [f"From the {job.baseline.title} at its best to the {ours}: {gains}."]
        is_clear = all(test.p <= LEVEL for test in result.tests.values())
        if needed := result.needed:
            lines.append(
                f"{result.test_set.samples:,} scored images are too few to tell. A difference of "
                f"{needed.points:.1f} points would take about {needed.images:,}."
            )
        elif result.verdict == "split":
            won, lost = (" and ".join(METHODS[m] for m in of) for of in (result.won, result.lost))
            lines.append(f"Won: {won}. Lost: {lost}.")
        elif result.verdict == "cannot tell" and self.metric.is_percent and not is_clear:
            lines.append("These labels leave no room to tell the two apart.")
        return lines + job.remarks(result)

    def training(self) -> str:
        """Say how much was trained, and in what time."""
        result = self.result
        text = f"It trained for {result.steps:,} steps"
        if result.steps < result.planned_steps:
            text += f" of {result.planned_steps:,}, when the time was up"
        if result.pool:
            text += " on the labels alone"
        if result.views:
            text += f", which saw {result.views:,} views of {result.images:,} images"
        if result.pool:
            text += f", then on {result.pool.learned:,} unlabelled ones"
        text += f", and took {result.minutes:.1f} of {result.budget_minutes:g} minutes."
        ends_early = result.at_epoch_limit and not result.pool
        return text + " More epochs on so few images would only overfit." * ends_early

    def scoring(self) -> list[str]:
        """Say which images were scored, and what became of the other labels."""
        if not (test := self.result.test_set):
            return []
        groups = f" in {test.groups:,} groups" if test.groups else ""
        how = ", by cross-validation of" if test.cross_validated else " of --val, learned from"
        scored = f"{self.metric.title} on {test.samples:,} images{groups}"
        lines = [f"Scores are {scored}{how} {test.labelled:,} labels."]
        if not self.metric.higher_is_better:
            lines[0] += " Lower is better."
        if test.choosing and test.cross_validated:
            lines.append(f"The {test.choosing:,} images that selected settings are not scored.")
        if test.probed:
            lines.append(f"The budget let the probe use {test.probed:,} of them, at its best size.")
        if test.not_afforded:
            lines.append(f"The budget left {test.not_afforded:,} labelled images unused.")
        if test.left_out:
            lines.append(
                f"{test.left_out:,} val images share a picture or a group with --labelled"
                f"{' or the pool' * bool(self.result.pool)}, and were left out."
            )
        seen = test.in_pretraining_data
        return [*lines, _describe_overlap(seen)] if seen else lines

    def name_of(self, row: ModelRow) -> str:
        return f"{self.job.title_of(row.model)} at {row.cost.describe_input()}"

    def table(self) -> dict[str, list[str]]:
        """Return each column by its title, with a cell for each model."""
        rows, columns = self.result.models, {}
        for method in rows[0].scores:
            scores = (row.scores[method] for row in rows)
            columns[_TITLES[method]] = [
                self.metric.format_interval(s.score, s.interval) for s in scores
            ]
        for title, (name, shown) in _COSTS.items():
            values = (getattr(row.cost, name) for row in rows)
            columns[title] = [shown(value) if value else "-" for value in values]
        return columns

    def text(self) -> str:
        lines = ["", *(f"  {self.name_of(row)}{' *' * row.winner}" for row in self.result.models)]
        for title, cells in self.table().items():
            left, width = max(map(len, lines)), 2 + max(map(len, [title, *cells]))
            pairs = zip(lines, [title, *cells], strict=True)
            lines = [line.ljust(left) + cell.rjust(width) for line, cell in pairs]
        details, score = [self.training(), *self.scoring()], self.result.score
        if whole := score and tasks.read_score(score):
            details += [*whole.describe_coverage(), *whole.describe_regions()]
        return "\n".join(["", *lines, "", *details, "", self.headline, *self.findings()])

    def write_report(self, path: Path, section: ScoreSection | None = None) -> None:
        """Write the page. `section` explains the winner's score, if that has a head."""
        charts = {_TITLES[method]: self._chart(method) for method in self.result.tests}
        values = {"result": self.result, "summary": self, "charts": charts, "section": section}
        report.render("job.html", path, name=path.resolve().parent.name, **values)

    def _chart(self, method: str) -> str:
        from sslvit.report import charts

        def point(row: ModelRow) -> charts.Point:
            label = self.name_of(row).replace(" at ", "\n").replace(", ", "\n")
            its, speed = row.scores[method], row.cost.images_per_second
            return charts.Point(
                speed, its.score, its.interval, label, f"{row.cost.image_size[1]} px"
            )

        kinds = groupby(self.result.models, key=lambda row: (row.model, row.cost.bands))
        *lines, (trained,) = [list(map(point, rows)) for _, rows in kinds]
        return charts.score_against_speed(lines, trained)


def _describe_overlap(seen: Overlap) -> str:
    searched = "" if seen.whole else f", going by the first {seen.searched:,} of that"
    text = f"{seen.images:,} of the {seen.of:,} held-out images are also in the pretraining data"
    text += f"{searched}."
    if seen.in_its_groups:
        text += f" {seen.in_its_groups:,} are of groups that it has too."
    if seen.images or seen.in_its_groups:
        text += " No label was trained on, but the gain on new images may be smaller."
    return text
