"""Metrics, and a model's score on labelled images: as a dataclass, as JSON and as text."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

from sslvit.errors import some_of
from sslvit.runtime.storage import Json

Figures = dict[str, float | None]  # by the names of metrics
_OPTIONAL = (
    "samples", "groups", "folds", "train_samples", "chance", "ece", "confusion", "temperature",
    "coverage", "per_target", "mistakes", "points", "regions",
)  # fmt: skip
_MOST_PRINTED, _WEAKEST_PRINTED = 30, 10  # classes: all of them up to here, or else the weakest
_PER_CLASS = {"top1": ("class", "recall"), "map": ("tag", "AP"), "miou": ("class", "IoU")}


class Metric(NamedTuple):
    name: str  # its key in JSON, and its value of --metric
    title: str  # in messages
    higher_is_better: bool = True
    bounds: tuple[float, float] = (0, 100)

    @property
    def is_percent(self) -> bool:
        return self.bounds == (0, 100)

    @property
    def perfect(self) -> float:
        return self.bounds[self.higher_is_better]

    def merit(self, value: float) -> float:
        """Return the value with the sign that makes larger mean better."""
        return value if self.higher_is_better else -value

    def is_nearly_perfect(self, value: float) -> bool:
        return self.is_percent and abs(value - self.perfect) <= 10

    def format(self, value: float, decimals: int = 1, unit: str = "%") -> str:
        if self.is_percent:
            return f"{value:.{decimals}f}{unit}"
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.{decimals + 2}g}"

    def format_interval(self, value: float, interval: list[float]) -> str:
        """Return a table's cell, such as "91.3 (89.0-93.1)"."""
        return "{} ({}-{})".format(*(self.format(each, unit="") for each in (value, *interval)))


@dataclass(frozen=True)
class Score:
    metrics: tuple[Metric, ...]  # the main one first
    figures: Figures
    intervals: dict[str, list[float]] = field(default_factory=dict)  # of 95%, by metric
    per_class: dict[str, Json] = field(default_factory=dict)  # the main figure first
    chance: float | None = None  # the score of a guess that never sees the image
    samples: int | None = None
    groups: int | None = None  # where some have several images
    folds: int | None = None
    train_samples: int | None = None  # in cross-validation, of a mean fold
    unreadable: dict[str, list[str]] = field(default_factory=dict)  # keys, of "train" and "val"
    # Of a trained head: its expected calibration error, and its predictions by true class.
    ece: float | None = None
    confusion: dict[str, dict[str, int]] | None = None
    temperature: float | None = None
    coverage: list[Json] | None = None  # for each `accuracy`, a `share` and its least `confidence`
    mistakes: list[Json] | None = None  # the worst, each with its `key`, `truth` and `predicted`
    per_target: dict[str, Figures] | None = None  # of a regression
    points: dict[str, list[list[float]]] | None = None  # some true and predicted values of each
    regions: Json | None = (
        None  # of masks: how many `regions`, the share `found`, `false_per_image`
    )

    @property
    def metric(self) -> Metric:
        return self.metrics[0]

    @property
    def value(self) -> float:
        value = self.figures[self.metric.name]
        assert value is not None
        return value

    @property
    def interval(self) -> list[float]:
        return self.intervals[self.metric.name]

    @property
    def merit(self) -> float:
        return self.metric.merit(self.value)

    def to_json(self) -> Json:
        content: Json = {"metric": self.metric.name, "score": self.value, **self.figures}
        content |= {} if self.metric.higher_is_better else {"lower_is_better": True}
        content |= {f"{name}_interval": each for name, each in self.intervals.items()}
        content |= {key: value for key in _OPTIONAL if (value := getattr(self, key)) is not None}
        lists = {"per_class": self.per_class, "unreadable": self.unreadable}
        return content | {key: value for key, value in lists.items() if value}

    @classmethod
    def from_json(cls, content: Json, metrics: tuple[Metric, ...]) -> Self:
        names = [metric.name for metric in metrics]
        return cls(
            metrics,
            {name: content.get(name) for name in names} | {names[0]: content["score"]},
            {name: found for name in names if (found := content.get(f"{name}_interval"))},
            **{
                key: content[key]
                for key in (*_OPTIONAL, "per_class", "unreadable")
                if key in content
            },
        )

    def __str__(self) -> str:
        return f"{self.metric.title} {self.metric.format(self.value, 2)}"

    def describe_images(self) -> str:
        groups = f" in {self.groups:,} groups" if self.groups else ""
        return f"{self.samples:,} images{groups}" + (f" ({self.folds} folds)" if self.folds else "")

    def other_figures(self) -> list[str]:
        """Return the further metrics in words. Among five classes or fewer, top-5 says nothing."""
        return [
            f"{metric.title} {metric.format(value, 2)}"
            for metric in self.metrics[1:]
            if (value := self.figures[metric.name]) is not None
            and (metric.name != "top5" or len(self.per_class) > 5)
        ]

    def describe_coverage(self) -> list[str]:
        """Say what share of new images can be answered without a person, at each accuracy."""
        return [
            f"At {each['accuracy']}% accuracy, it can answer {each['share']:.0f}% of new images: "
            f"those with a confidence of {each['confidence']:.4f} or more."
            if each["share"]
            else f"These images show no confidence at which it is {each['accuracy']}% accurate."
            for each in self.coverage or ()
        ]

    def describe_regions(self) -> list[str]:
        if not self.regions:
            return []
        count, false = self.regions["regions"], self.regions["false_per_image"]
        if not count:
            return [f"The masks have no regions to find. False ones per image: {false:.2f}."]
        found = f"{self.regions['found']:.0f}% of {count:,} regions"
        return [f"{found} were found, with {false:.2f} false ones per image."]

    def weakest_first(self) -> list[str]:
        values = {name: next(iter(each.values())) for name, each in self.per_class.items()}
        return sorted(values, key=lambda name: self.metric.merit(values[name]))

    def table(self, most: int) -> list[list[str]]:
        """Return titles, then a row for each target, or for up to `most` classes, weakest first."""
        if self.per_target:
            shown = [metric for metric in self.metrics if self.figures[metric.name] is not None]
            rows = [["target", *(metric.title for metric in shown), "images"]]
            for name, its in self.per_target.items():
                cells = ("-" if (x := its[m.name]) is None else m.format(x, 2) for m in shown)
                rows.append([name, *cells, f"{its['samples']:,}"])
            return rows
        if self.regions:
            titles = ["class", "IoU", "Dice", "pixels", "regions", "found", "false per image"]
            weakest = self.weakest_first()[:most]
            return [titles, *([name, *_mask_cells(self.per_class[name])] for name in weakest)]
        rows = []
        for name in self.weakest_first()[:most]:
            figures = self.per_class[name]
            key, counted = next(iter(figures)), "pixels" if "pixels" in figures else "samples"
            rows.append([name, self.metric.format(figures[key]), f"{figures[counted]:,}"])
        if not rows:
            return []
        kind, title = _PER_CLASS.get(key, ("class", self.metric.title))
        return [[kind, title, "pixels" if counted == "pixels" else "images"], *rows]

    def describe(self) -> str:
        """Return the indented lines that a command prints."""
        low, high = (self.metric.format(each, unit="") for each in self.interval)
        lines = ["   ".join([f"{self} (95% interval {low} to {high})", *self.other_figures()])]
        if self.ece is not None:
            lines.append(f"expected calibration error: {self.ece:.3f}")
        lines += self.describe_regions()
        count = len(self.per_class)
        rows = self.table(_WEAKEST_PRINTED if count > _MOST_PRINTED else count)
        if len(rows) > 2 or (rows and not self.per_target):
            first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
            for name, *cells in rows:
                lines.append("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]))
        if count > _MOST_PRINTED:
            zeros = sum(not next(iter(each.values())) for each in self.per_class.values())
            lines.append(f"Those are the weakest of {count:,}, of which {zeros:,} are at zero.")
        if unreadable := [key for keys in self.unreadable.values() for key in keys]:
            lines.append(f"not counted, since unreadable: {some_of(unreadable)}")
        return "\n".join(f"  {line}" for line in lines)


def _mask_cells(of_class: Json) -> list[str]:
    iou, dice, found = (
        "-" if of_class[key] is None else f"{of_class[key]:.1f}%"
        for key in ("miou", "dice", "found")
    )
    counts = (f"{of_class[key]:,}" for key in ("pixels", "regions"))
    return [iou, dice, *counts, found, f"{of_class['false_per_image']:.2f}"]
