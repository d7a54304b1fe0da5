"""The page that shows a result: the verdict, each model's score and speed, and the choices."""

from itertools import groupby
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from sslvit import tasks
from sslvit.evaluation.comparison import METHODS
from sslvit.jobs import summary
from sslvit.run.report import curves, page

_MOODS = {"better": "good", "worse": "bad"}
_GREY, _BLUE = "#5b6472", "#2563eb"


def write(result: summary.Result, path: Path) -> None:
    scored = result["verdict"] != "not scored"
    page.render(
        "adapt.html",
        path,
        name=path.resolve().parent.name,
        result=result,
        summary=summary,
        mood=_MOODS.get(result["verdict"], "unclear"),
        metric=tasks.of_score(result).title if scored else "",
        charts={title: _chart(result["models"], key) for key, title in METHODS.items() if scored},
    )


def _chart(rows: list[dict[str, Any]], method: str) -> str:
    """Score against speed, so that the best place is the top right."""
    figure = Figure(figsize=(5, 2.6))
    axes = figure.add_axes((0.09, 0.18, 0.88, 0.79))
    lines = [list(each) for _, each in groupby(rows[:-1], key=lambda row: row.get("bands"))]
    for own, colour in (*((line, _GREY) for line in lines), (rows[-1:], _BLUE)):
        speeds = [row["images_per_second"] for row in own]
        scores = [row[method]["score"] for row in own]
        low, high = zip(*(row[method]["interval"] for row in own), strict=True)
        axes.vlines(speeds, low, high, colour)
        axes.plot(speeds, scores, "o-", color=colour, lw=1, ms=5)
        for row, speed, score in zip(own, speeds, scores, strict=True):
            label, side = f"{row['image_size'][1]} px", 1  # more would overlap
            if speed == min(speeds):  # it has room on its left
                label, side = summary.name_of(row).replace(" at ", "\n").replace(", ", "\n"), -1
            axes.annotate(
                label,
                (speed, score),
                (6 * side, 4 * side),
                textcoords="offset points",
                horizontalalignment="left" if side > 0 else "right",
                color=colour,
                size=8,
            )
    axes.set_xscale("log")
    axes.margins(x=0.3, y=0.1)
    axes.set_xlabel("images per second", size=8, color=_GREY)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter("{x:,.4g}")
    axes.xaxis.set_minor_locator(NullLocator())
    return curves.as_uri(figure)
