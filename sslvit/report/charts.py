"""Small charts as data URIs. Import it only to draw, since matplotlib is slow to import."""

import io
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

from sslvit.report import as_uri

_MOST_POINTS = 400
_GREY, _BLUE = "#5b6472", "#2563eb"


class Point(NamedTuple):
    speed: float  # images per second
    score: float
    interval: list[float]
    label: str
    short_label: str


def curve(points: np.ndarray, from_zero: bool) -> str:
    """Draw `points` [N, 2] of a step and a value."""
    if len(points) > _MOST_POINTS:
        points = np.array([part.mean(axis=0) for part in np.array_split(points, _MOST_POINTS)])
    figure = Figure(figsize=(3.4, 1.8))
    axes = figure.add_axes((0.17, 0.14, 0.79, 0.81))
    axes.plot(*points.T, "o-" if len(points) < 25 else "-", color=_BLUE, lw=1.5, ms=3)
    axes.set_xlim(left=0)
    if from_zero:
        axes.set_ylim(0, 1.08 * points[:, 1].max() or 1)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_locator(MaxNLocator(4))
    axes.yaxis.set_major_formatter("{x:.4g}")
    return _as_uri(figure)


def score_against_speed(baselines: list[list[Point]], ours: Point) -> str:
    """Draw a grey line for each baseline at its sizes, and our model in blue."""
    figure = Figure(figsize=(5, 2.6))
    axes = figure.add_axes((0.09, 0.18, 0.88, 0.79))
    for points, colour in (*((line, _GREY) for line in baselines), ([ours], _BLUE)):
        speeds, scores, intervals, *_ = zip(*points, strict=True)
        low, high = np.transpose(intervals)
        axes.vlines(speeds, low, high, colour)
        axes.plot(speeds, scores, "o-", color=colour, lw=1, ms=5)
        for point in points:
            side = -1 if point.speed == min(speeds) else 1  # only the slowest has room for more
            axes.annotate(
                point.label if side < 0 else point.short_label,
                (point.speed, point.score),
                (6 * side, 4 * side),
                textcoords="offset points",
                horizontalalignment="left" if side > 0 else "right",
                color=colour,
                size=8,
            )
    axes.set_xscale("log")
    axes.margins(x=0.4, y=0.1)
    axes.set_xlabel("images per second", size=8, color=_GREY)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter("{x:,.4g}")
    axes.xaxis.set_minor_locator(NullLocator())
    return _as_uri(figure)


def predicted_against_true(points: list[list[float]]) -> str:
    """Draw `points` [N, 2] of a true and a predicted value, over the diagonal."""
    true, predicted = np.transpose(points)
    if not (true % 1).any() and np.ptp(true) < 30:  # or grades would hide each other
        true = true + np.random.default_rng(0).uniform(-0.15, 0.15, len(true))
    figure = Figure(figsize=(3.4, 3.2), layout="constrained")
    axes, ends = figure.add_subplot(), [np.min(points), np.max(points)]
    axes.plot(ends, ends, color=_GREY, lw=1)
    axes.scatter(true, predicted, 9, color=_BLUE, alpha=0.45, linewidths=0)
    axes.set_xlabel("true", size=8, color=_GREY)
    axes.set_ylabel("predicted", size=8, color=_GREY)
    return _as_uri(figure)


def _as_uri(figure: Figure) -> str:
    (axes,) = figure.axes
    axes.tick_params(labelsize=8, length=0, colors=_GREY)
    axes.grid(axis="y", color="#e5e7eb")
    axes.spines[:].set_visible(False)
    stream = io.BytesIO()
    figure.savefig(stream, format="svg", metadata={"Date": None, "Creator": None})
    return as_uri(stream.getvalue(), "svg+xml")
