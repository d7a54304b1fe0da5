"""Some held-out images beside their masks and a probe's answers."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageColor

from sslvit.data.images.decoder import Decoder
from sslvit.data.sources.source import IGNORED
from sslvit.evaluation.examples import Answering, PatchExamples
from sslvit.runtime import outputs
from sslvit.tasks.masks import mask_of

_IMAGES = 6
_MOST_IN_LEGEND = 40


def colours(classes: Sequence[str]) -> np.ndarray:
    """[C, 3]. A class that is named after its colour keeps it."""
    hues = (
        f"hsv({i * 137.5 % 360:.0f},{(70, 45, 90)[i % 3]}%,{(90, 70)[i // 3 % 2]}%)"
        for i in range(len(classes))
    )
    named = all(re.fullmatch("#[0-9a-f]{6}", name) for name in classes)
    return np.array([ImageColor.getrgb(name) for name in (classes if named else hues)], np.uint8)


def write(path: Path, val: PatchExamples, of_rows: Answering, decoder: Decoder, title: str) -> None:
    """The images are taken by chance, whatever their score."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    labelled, classes = val.labelled, val.labelled.task.classes
    shown = labelled.some(_IMAGES)
    palette = np.full((IGNORED + 1, 3), 255, np.uint8)
    palette[: len(classes)] = colours(classes)
    masks, maps = list(labelled.masks(shown.tolist())), val.maps(of_rows, shown)[:, 0]

    height = 2.4 * np.clip(masks[0].shape[0] / masks[0].shape[1], 0.3, 2)
    figure = Figure((max(2.4 * len(shown), 7), 3 * height + 1.2), layout="constrained")
    axes, present = figure.subplots(3, len(shown), squeeze=False), set[int]()
    for column, sample, mask, scores in zip(axes.T, shown.tolist(), masks, maps, strict=True):
        answer = mask_of(scores, mask.shape)
        present |= {*np.unique(mask).tolist(), *np.unique(answer).tolist()}
        image = _as_rgb(decoder(labelled.source.read([sample])[0][0]))
        for cell, pixels in zip(column, (image, palette[mask], palette[answer]), strict=True):
            cell.imshow(pixels)
            cell.set(xticks=[], yticks=[])
        column[0].set_title(_text(labelled.source.key(sample)[-30:]), size=8, parse_math=False)
    for cell, name in zip(axes[:, 0], ("Image", "Mask", "Probe"), strict=True):
        cell.set_ylabel(name)
    names = dict(enumerate(classes)) | {IGNORED: "ignored"}
    keys = [
        Patch(facecolor=palette[i] / 255, edgecolor="grey", label=names[i]) for i in sorted(present)
    ]
    figure.legend(
        handles=keys[:_MOST_IN_LEGEND], loc="outside lower center", ncols=2 * max(len(shown), 3)
    )
    figure.suptitle(title)
    with outputs.new_file(path, outputs.PICTURES) as partial:
        figure.savefig(partial, format="png")


def _as_rgb(image: Image.Image | torch.Tensor) -> np.ndarray:
    if isinstance(image, Image.Image):
        return np.asarray(image.convert("RGB"))
    bands = image[:3] if len(image) >= 3 else image[[0, 0, 0]]
    return bands.clamp(0, 255).byte().movedim(0, -1).numpy()


def _text(name: str) -> str:
    return name.encode(errors="replace").decode()
