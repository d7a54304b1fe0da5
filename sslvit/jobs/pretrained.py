"""The model that `--from` names, at any size, fitted to the user's images."""

import math
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import scale

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import with_spec
from sslvit.backbones.spec import Size
from sslvit.data.sources.source import Source
from sslvit.errors import InputError
from sslvit.evaluation.labels import Labelled
from sslvit.features import duplicates, embedding, fitting
from sslvit.features.extraction import Extractor
from sslvit.interchange.load import load_backbone
from sslvit.interchange.onnx_in import OnnxBackbone
from sslvit.runtime.console import quiet

Bands = tuple[int, ...]  # from 1

_LEAST_PATCHES = 2  # along a side
_RESHAPED_FROM, _MOST_ASPECT = 1.2, 8
_BAND_IMAGES, _BAND_SIDE = 256, 32  # by which bands are ranked


class Pretrained:
    """The `model` named by `--from`. `own` is it at its own size, fitted to the job's images."""

    def __init__(
        self, model: str | Path, loaded: Backbone, images: Source, bands: Bands | None, legacy: bool
    ) -> None:
        self.model, self._images = model, images
        given = loaded.spec
        self.stretched = fitting.is_elongated(images, given.image_size)
        colours = (fitting.first_bands if legacy else fitting.colour_bands)(given, images, bands)
        self.own = with_spec(loaded, fitting.for_scoring(given.seen_whole(), images, colours))
        every = range(1, images.survey(self.own.spec.value_range).bands + 1)
        self._bands = bands or given.bands or images.bands or tuple(every)

    @property
    def bands_in_training(self) -> int:
        return len(self._bands)

    @property
    def has_new_bands(self) -> bool:
        """Whether training widens the patch embedding."""
        return self.bands_in_training not in (1, 3, self.own.spec.channels)

    def at(self, size: Size, bands: Bands | None = None) -> Backbone:
        """Reload the model at `size`, since resizing position embeddings twice blurs them."""
        with quiet():
            backbone = load_backbone(self.model, image_size=size)
            spec = fitting.for_scoring(backbone.spec, self._images, bands or self.own.spec.bands)
        return with_spec(backbone, spec.seen_whole())

    def scaled(self, factor: float, aspect: float | None = None) -> Size | None:
        """Return its size times about `factor`, in whole patches, or None if it cannot take it.

        An `aspect`, of width over height, changes the shape and keeps the area.
        """
        own, stride = self.own, self.own.stride
        if factor == 1 and aspect is None:
            return own.image_size
        if isinstance(own, OnnxBackbone):
            return None
        area = math.prod(own.image_size)
        sides = (math.sqrt(area / aspect), math.sqrt(area * aspect)) if aspect else own.image_size
        height, width = (max(_LEAST_PATCHES, round(factor * n / stride)) * stride for n in sides)
        with suppress(InputError):
            own.check(own.spec_at((height, width)))
            return height, width
        return None

    def aspect_for(self, images: Source) -> float | None:
        """Return the images' width over their height, or None if its own shape is near enough."""
        survey = images.survey(images.value_range)
        if survey.mismatch(*self.own.image_size) < _RESHAPED_FROM:
            return None
        return min(max(survey.aspect, 1 / _MOST_ASPECT), _MOST_ASPECT)

    def band_choices(self, train: Labelled, extractor: Extractor) -> list[Bands | None]:
        """Return the bands to score it on: its own, and any that tell more about the labels.

        A model that reads all bands would otherwise beat it by that alone.
        """
        own, candidates = self.own.spec, sorted(set(self._bands))
        if len(candidates) <= max(own.channels, 3):
            return [None]
        best = _most_informative(train, candidates, own.channels, extractor)
        return [own.bands] if set(best) == set(own.bands or ()) else [own.bands, best]


def _most_informative(train: Labelled, bands: list[int], count: int, extractor: Extractor) -> Bands:
    """Pick bands one by one, by how well their brightness and texture predict the labels."""
    subset = train.subset(train.random_samples(_BAND_IMAGES))
    decoder = duplicates.plain_decoder(subset.source)
    thumbnails = embedding.thumbnails(subset.source, decoder, _BAND_SIDE, extractor)
    x = thumbnails.values.unflatten(1, (-1, _BAND_SIDE, _BAND_SIDE))  # [N, bands, h, w]
    edges = [x.diff(dim=axis).abs().mean(dim=(2, 3)) for axis in (2, 3)]
    features = torch.stack([x.mean(dim=(2, 3)), x.std(dim=(2, 3)), *edges], dim=2).double().numpy()
    strata = subset.strata[thumbnails.samples]
    targets = (strata[:, None] == np.unique(strata)).astype(float)
    chosen: list[int] = []

    def merit(band: int) -> float:
        columns = features[:, np.array([*chosen, band]) - 1].reshape(len(x), -1)
        return RidgeCV().fit(scale(columns), targets).best_score_  # by leaving one out

    while len(chosen) < count:
        chosen.append(max((band for band in bands if band not in chosen), key=merit))
    return tuple(chosen)
