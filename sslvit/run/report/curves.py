"""The logs as small charts."""

import base64
import io
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from sslvit.run.monitoring.health import Line

_MOST_POINTS = 400
# In the order shown. An objective's other terms follow the loss.
_ABOUT = {
    "val_balanced": ("Validation balanced accuracy, %", "The mean over the classes of data.val."),
    "val_top1": ("Validation top-1, %", "On data.val."),
    "val_map": ("Validation mAP, %", "On data.val."),
    "knn": ("k-NN, %", "Each image of a labelled sample, by the vote of the others."),
    "loss": ("Loss", "The mean since the point before."),
    "effective_rank": ("Effective rank", "How many directions the features vary in."),
    "spread": ("Spread", "0 is collapse: one feature for all images. 1 at most."),
    "teacher_entropy": ("Teacher entropy / ln K", "1 is a flat answer, 0 a certain one."),
    "teacher_information": ("Teacher information, nats", "Between images. 0 is collapse."),
    "prototypes_used": ("Prototypes in use", "Their effective number in a batch."),
    "grad_norm": ("Gradient norm", "Before clipping."),
    "lr": ("Learning rate", "Before any factor or delay for a layer or head."),
    "images_per_second": ("Images per second", "Over all processes."),
    "data_wait": ("Waiting for data", "As a fraction of the time."),
}
_BOOKKEEPING = {"step", "progress", "seconds", "images", "sample", "classes", "chance"}
_BOOKKEEPING |= {"hits", "evidence", "metric", "as_given"}
_BOOKKEEPING |= {"val_top5", "val_auroc", "val_above_chance"}


@dataclass(frozen=True)
class Curve:
    title: str
    about: str
    last: str
    uri: str


def curves(lines: list[Line], loss_should_fall: bool) -> list[Curve]:
    others = sorted({key for line in lines for key in line} - _ABOUT.keys() - _BOOKKEEPING)
    keys, found = list(_ABOUT), []
    for key in [*keys[:4], *others, *keys[4:]]:
        points = [(line["step"], line[key]) for line in lines if line.get(key) is not None]
        if points:
            title, about = _ABOUT.get(key, (key, ""))
            if key == "loss" and not loss_should_fall:
                about = "With an EMA teacher it may stay level or rise in a sound run."
            last = f"{points[-1][1]:,.0f}" if points[-1][1] >= 100 else f"{points[-1][1]:.3g}"
            found.append(Curve(title, about, last, _draw(np.array(points), key)))
    return found


def _draw(points: np.ndarray, key: str) -> str:
    if len(points) > _MOST_POINTS:
        points = np.array([part.mean(axis=0) for part in np.array_split(points, _MOST_POINTS)])
    figure = Figure(figsize=(3.4, 1.8))
    axes = figure.add_axes((0.17, 0.14, 0.79, 0.81))
    axes.plot(*points.T, "o-" if len(points) < 25 else "-", color="#2563eb", lw=1.5, ms=3)
    axes.set_xlim(left=0)
    if key in ("images_per_second", "data_wait", "lr", "teacher_information"):
        axes.set_ylim(0, 1.08 * points[:, 1].max() or 1)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_locator(MaxNLocator(4))
    axes.yaxis.set_major_formatter("{x:.4g}")
    return as_uri(figure)


def as_uri(figure: Figure) -> str:
    """In the style that all charts share."""
    (axes,) = figure.axes
    axes.tick_params(labelsize=8, length=0, colors="#5b6472")
    axes.grid(axis="y", color="#e5e7eb")
    axes.spines[:].set_visible(False)
    stream = io.BytesIO()
    figure.savefig(stream, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(stream.getvalue()).decode()
