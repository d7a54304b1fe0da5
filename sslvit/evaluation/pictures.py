"""Pictures of a model's mistakes, and the report of a score that shows them."""

import io
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor

from sslvit import report, tasks
from sslvit.backbones.base import Backbone
from sslvit.data.sources.large_scenes import open_large
from sslvit.data.sources.source import Source
from sslvit.data.targets import IGNORED, Mask
from sslvit.evaluation.labels import Labelled
from sslvit.evaluation.viewer import Viewer
from sslvit.features.extraction import decoder_for
from sslvit.report.scores import ScoreSection
from sslvit.runtime import outputs
from sslvit.tasks.score import Score
from sslvit.tasks.segmentation import BACKGROUNDS, has_background, pixels_by_class

MASKS_SHOWN = 6
_SIDE = 192  # pixels, of a mistake's picture at most
_CELL = 320  # pixels, of an image with its mask
_MOST_IN_LEGEND = 40
_OPACITY = 0.65


def write_report(path: Path, title: str, section: ScoreSection) -> None:
    score = section.score
    beats_chance = tasks.by_metric(score.metric.name).beats_chance(score)
    how = f", by a head fitted to {score.train_samples:,}" if score.train_samples else ""
    with outputs.new_file(path, outputs.REPORT) as partial:
        values = {"name": title, "section": section, "beats_chance": beats_chance, "how": how}
        report.render("score.html", partial, **values)


def of_mistakes(score: Score, source: Source, backbone: Backbone) -> dict[str, str]:
    """Return the images of a score's `mistakes`, in the model's bands, as URIs by key."""
    wanted, viewer = {each["key"] for each in score.mistakes or ()}, Viewer(source, backbone)
    samples = {key: sample for sample, key in enumerate(source.unique_keys()) if key in wanted}
    return {key: uri for key, sample in samples.items() if (uri := viewer.uri(sample, _SIDE))}


def colours(classes: Sequence[str]) -> np.ndarray:
    """Return the RGB colours [C, 3] of classes: their own if named so, and black for class 0."""
    if are_colours(classes):
        return np.array([ImageColor.getrgb(name) for name in classes], np.uint8)
    names = ["black"] * (classes[0] in BACKGROUNDS) + [
        f"hsv({i * 137.5 % 360:.0f},{(85, 55, 95)[i % 3]}%,{(100, 75)[i // 3 % 2]}%)"
        for i in range(len(classes))
    ]
    return np.array([ImageColor.getrgb(name) for name in names[: len(classes)]], np.uint8)


def are_colours(classes: Sequence[str]) -> bool:
    return all(re.fullmatch("#[0-9a-f]{6}", name) for name in classes)


def of_masks(val: Labelled, predicted: dict[int, Mask], backbone: Backbone, title: str) -> bytes:
    """Return a PNG of some samples, with their true and `predicted` masks painted over them."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    classes, truths = val.task.outputs, list(val.masks(list(predicted)))
    palette = np.full((IGNORED + 1, 4), 255, np.uint8)
    palette[: len(classes), :3], palette[:, 3] = colours(classes), round(255 * _OPACITY)
    if has_background(classes, float(np.mean([np.mean(truth == 0) for truth in truths]))):
        palette[0] = 0

    height = 2.4 * np.clip(truths[0].shape[0] / truths[0].shape[1], 0.3, 2)
    figure = Figure((max(2.4 * len(truths), 7), 3 * height + 1.2), layout="constrained")
    axes, present = figure.subplots(3, len(truths), squeeze=False), set[int]()
    viewer = Viewer(val.source, backbone)
    for column, (sample, ours), truth in zip(axes.T, predicted.items(), truths, strict=True):
        present |= {*np.flatnonzero(pixels_by_class([truth, ours], IGNORED + 1).any(axis=0))}
        image = _overview(viewer, sample)
        for cell, mask in zip(column, (None, truth, ours), strict=True):
            cell.imshow(
                image if mask is None else image.convert("L").convert("RGB"), extent=(0, 1, 1, 0)
            )
            if mask is not None:
                cell.imshow(_painted(mask, palette), extent=(0, 1, 1, 0), interpolation="nearest")
            cell.set(xticks=[], yticks=[], aspect=image.height / image.width)
        name = val.source.key(sample)[-30:].encode(errors="replace").decode()
        column[0].set_title(name, size=8, parse_math=False)
    for cell, name in zip(axes[:, 0], ("Image", "Mask", "Prediction"), strict=True):
        cell.set_ylabel(name)
    names = dict(enumerate(classes)) | {IGNORED: "ignored"}
    keys = [
        Patch(facecolor=palette[i] / 255, edgecolor="grey", label=names[i].replace("$", r"\$"))
        for i in sorted(present)[:_MOST_IN_LEGEND]
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=2 * max(len(truths), 3))
    figure.suptitle(title)
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=150)
    return stream.getvalue()


def _overview(viewer: Viewer, sample: int) -> Image.Image:
    """Return an image at about the size of its cell. A large scene is read a row at a time."""
    with open_large(viewer.source, sample) as scene:
        if not scene:
            return viewer.image(sample, 2 * _CELL)
        decoder = decoder_for(viewer.backbone, viewer.source)
        step, whole = math.ceil(max(scene.height, scene.width) / _CELL), slice(0, scene.width)
        rows = (scene.box(slice(y, y + 1), whole) for y in range(0, scene.height, step))
        thinned = (row.at(slice(1), slice(0, None, step)) for row in rows)
        lines = [viewer.as_rgb(decoder.convert(row)) for row in thinned]
        return Image.fromarray(np.concatenate(list(map(np.asarray, lines))))


def _painted(mask: Mask, palette: np.ndarray) -> np.ndarray:  # [h, w, 4]
    """Return a mask in its colours, shrunk to its cell so that no thin line gets lost."""
    step = math.ceil(max(mask.shape) / _CELL)
    starts = [np.arange(0, side, step) for side in mask.shape]
    shown = mask[::step, ::step]
    if not palette[0, 3]:  # then any class wins over the background, and the ignored over neither
        classes = np.where(mask == IGNORED, 0, mask)
        pooled = np.maximum.reduceat(np.maximum.reduceat(classes, starts[0]), starts[1], axis=1)
        shown = np.where(pooled, pooled, shown)
    return palette[shown]
