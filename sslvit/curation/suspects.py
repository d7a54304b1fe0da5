"""Scores N images for being blank, foreign or wrongly labelled. There are C classes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from sslvit.curation.features import draw
from sslvit.data.loading.order import Ints
from sslvit.data.sources.source import Source
from sslvit.evaluation import splits
from sslvit.features import duplicates, graph, neighbours
from sslvit.features.duplicates.alignment import blurred
from sslvit.features.extraction import Extractor
from sslvit.runtime import distributed

# Grey levels: that a blank image spans; and that a black or white one spans, and is from that end.
_FLAT, _NOISY = 1, 8
FENCE = 1.5  # Tukey's, in interquartile ranges above the upper quartile
_LEAST_IMAGES = 20  # for quartiles to mean something
_BANK, _RANK = 2000, 0.025  # A foreign cluster of under this share cannot vouch for itself.
_VOTERS, _VOTE_SHARE = 10, 0.3
_C = 5.0  # scikit-learn's
_DOUBTED, _LIKELY = 0.17, 0.4  # for the probabilities of a suspect label, and of the likelier one
_AT_ONCE = 4096  # images


def blanks(source: Source, extractor: Extractor) -> Ints:
    """Return the samples that show one flat colour, or nothing but noise on black or white."""
    thumbnails = duplicates.thumbnails(source, replace(extractor, quiet=True))
    levels = thumbnails.values.unflatten(1, (-1, duplicates.SIDE**2))
    decoder = duplicates.plain_decoder(source)

    def is_blank(image: Tensor) -> Tensor:  # [..., C, pixels] to [...]
        low, high = image.amin(dim=-1), image.amax(dim=-1)
        is_at_an_end = (high.amax(dim=-1) <= _NOISY) | (low.amin(dim=-1) >= 255 - _NOISY)
        span = (high - low).amax(dim=-1)
        return (span < _FLAT / 2) | (is_at_an_end & (span <= _NOISY))

    def confirm(sample: int) -> bool:  # a thumbnail would hide a few stars or cells
        image = decoder(source.read(sample))
        if isinstance(image, Image.Image):
            return bool(is_blank(blurred(pil_to_tensor(image).float(), 3).flatten(1)))
        # Past 8 bits, a few grey levels can hold a whole picture. Unlike noise, it survives a blur.
        above = image - image.amin(dim=(1, 2), keepdim=True)
        is_noise = blurred(above, 3).var(dim=(1, 2)) <= above.var(dim=(1, 2)) / 2
        return bool(is_noise.all() and is_blank(blurred(image, 3).flatten(1)))

    candidates = thumbnails.samples[is_blank(levels).numpy()]
    found = distributed.on_main(
        extractor.world, lambda: list(filter(confirm, candidates.tolist())), reads_data=True
    )
    return np.array(found, np.int64)


def outlier_scores(rows: Tensor, dim: int) -> Tensor:
    """Return how far [N] images lie from their neighbours, on the scale of `FENCE`.

    The last `dim` of the features [N, F] tell another subject, and all of them another camera.
    """
    if len(rows) < _LEAST_IMAGES:
        return torch.zeros(len(rows))
    bank = draw(rows, _BANK)
    k, deviation = max(round(_RANK * len(bank)), 2) + 1, bank.std(dim=0) + 1e-12
    mean, total = bank.mean(dim=0), torch.zeros(len(rows))
    for view in (lambda x: F.normalize(x[:, -dim:]), lambda x: (x - mean) / deviation):
        seen, parts = view(bank), map(view, rows.split(_AT_ONCE))
        distances = (torch.cdist(x, seen).topk(k, largest=False).values[:, -1] for x in parts)
        total += _above_quartile(torch.cat(list(distances)))
    return _above_quartile(total)


def _above_quartile(values: Tensor) -> Tensor:
    lower, upper = np.quantile(values.numpy(), [0.25, 0.75])
    return (values - upper) / max(upper - lower, 1e-3 * abs(upper), 1e-6)


class Doubts(NamedTuple):
    scores: Tensor  # [N] up to 1: how much less likely a label is than those of its class
    likelier: Tensor  # [N], the best of the other classes
    is_suspect: Tensor  # [N]


def doubt_labels(views: Sequence[Tensor], labels: Ints, groups: Ints) -> Doubts:
    """Judge each label [N] by heads that never saw its group, and by the neighbours' vote.

    Each of the `views`, unit vectors [N, D], gets a head, and the first also gives the neighbours.
    A class that is seldom recognised is not blamed for it: its labels are judged by its own median.
    """
    classes, own = int(labels.max()) + 1, torch.from_numpy(labels)
    voters = own[neighbours.among(views[0], _VOTERS)[1]]
    given, best = torch.zeros(len(own)), torch.zeros(len(own))
    likelier, fold_of = torch.zeros_like(own), torch.from_numpy(splits.folds(labels, groups))
    for fold in fold_of.unique():
        learned = draw((fold_of != fold).nonzero()[:, 0], graph.MOST_IMAGES)
        if len(seen := own[learned].unique()) < 2:
            continue
        heads = [
            LogisticRegression(C=_C, max_iter=1000).fit(x[learned].numpy(), own[learned].numpy())
            for x in views
        ]
        for part in (fold_of == fold).nonzero()[:, 0].split(_AT_ONCE):
            chances = torch.zeros(len(part), classes)
            for head, x in zip(heads, views, strict=True):
                answers = torch.from_numpy(head.predict_proba(x[part].numpy())).float()
                chances[:, seen] += (1 - _VOTE_SHARE) / len(views) * answers
            chances.scatter_add_(
                1, voters[part], torch.full(voters[part].shape, _VOTE_SHARE / voters.shape[1])
            )
            given[part] = chances.gather(1, own[part, None])[:, 0]
            best[part], likelier[part] = chances.scatter(1, own[part, None], -1).max(dim=1)
    usual = torch.stack([given[own == label].median() for label in range(classes)])[own]
    is_suspect = (given < _DOUBTED * usual**2) & (best > _LIKELY)
    return Doubts(1 - given / usual.clamp_min(1e-6), likelier, is_suspect)
