"""The model and the features that `audit`, `select` and `search` share. N images."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import Size
from sslvit.data.sources.source import Source
from sslvit.errors import require
from sslvit.features import embedding, graph
from sslvit.features.extraction import Extracted, Extractor, ample_resolution
from sslvit.interchange.load import load_backbone
from sslvit.jobs.pretrained import Pretrained
from sslvit.jobs.profiling import REDUCED_FROM, median_side
from sslvit.runtime.console import quiet, say

MOST_WITH_MIDDLE = 100_000  # images. The middle blocks make a row eight times as wide.
_LEAST_SIDE, _ENLARGED = 112, 1.5  # Small images gain little from being enlarged past both.
_COMPONENTS = 200
_ROWS_AT_ONCE = 8192


@dataclass(frozen=True)
class Embedder:
    """A model that is fitted to one dataset, and sees every image whole."""

    backbone: Backbone
    extractor: Extractor
    with_middle: bool

    @classmethod
    def open(
        cls,
        model: str | Path,
        source: Source,
        size: Size | None,
        bands: tuple[int, ...] | None,
        extractor: Extractor,
    ) -> Self:
        require(len(source) > 1, f"{source.name} has one image, and this needs two or more.")
        with quiet():  # of resized positions
            loaded = load_backbone(model)
        pretrained, side = Pretrained(model, loaded, source, bands, False), median_side(source)
        own = pretrained.own.image_size
        if not size:
            share = min(max(_LEAST_SIDE, _ENLARGED * side) / math.sqrt(math.prod(own)), 1)
            aspect = None if loaded.spec.stretch else pretrained.aspect_for(source)
            size = pretrained.scaled(share, aspect) or own
        backbone = pretrained.own if size == own else pretrained.at(size)
        say(f"{model} sees the images at {size[0]} x {size[1]} px.")
        if side > REDUCED_FROM * max(size):
            extractor = replace(extractor, resolution=ample_resolution(backbone))
        extractor = extractor.with_safe_precision([backbone], source)
        return cls(backbone, extractor, len(source) <= MOST_WITH_MIDDLE)

    def __call__(self, source: Source) -> Extracted:
        """Return cached rows [N, F] of the readable images, which end in the pooled features."""
        embed = embedding.with_middle if self.with_middle else embedding.features
        return embed(self.backbone, source, self.extractor)


def project(rows: Tensor, dim: int) -> Tensor:
    """Return unit vectors [N, 96] of rows [N, F], in which neighbours mostly share their class."""
    projection = graph.fit_projection(draw(rows, graph.MOST_IMAGES), last=dim)
    return torch.cat([projection(part) for part in rows.split(_ROWS_AT_ONCE)])


def principal_components(rows: Tensor, whitening: float = 0) -> Tensor:
    """Return those [N, 200] of standardised rows [N, F], divided by their spread to that power."""
    some = draw(rows, graph.MOST_IMAGES)
    mean, deviation = some.mean(dim=0), some.std(dim=0) + 1e-12
    x = ((some - mean) / deviation).numpy()
    _, values, axes = randomized_svd(x, min(_COMPONENTS, *x.shape), n_iter=3, random_state=0)
    matrix = torch.from_numpy(axes.T / (values + 1e-6 * values[0] + 1e-12) ** whitening)
    return torch.cat([(part - mean) / deviation @ matrix for part in rows.split(_ROWS_AT_ONCE)])


def draw(rows: Tensor, most: int) -> Tensor:
    """Return up to `most` of the rows, by a draw that is always the same."""
    if len(rows) <= most:
        return rows
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:most]]
