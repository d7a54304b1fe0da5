"""Shows any dataset's images to people: in 8 bits, with a model's bands and scale."""

import io
from dataclasses import dataclass

import torch
from PIL import Image

from sslvit.backbones.base import Backbone
from sslvit.data.images import colours
from sslvit.data.images.decoder import Pixels
from sslvit.data.images.formats.base import Resolution
from sslvit.data.images.reading import UnreadableImage
from sslvit.data.sources.source import Source
from sslvit.features.extraction import decoder_for
from sslvit.report import as_uri

_LOSSLESS_UP_TO = 96  # pixels on a side


@dataclass(frozen=True)
class Viewer:
    source: Source
    backbone: Backbone

    def image(self, sample: int, side: int | None = None) -> Image.Image:
        """Return an image in RGB, at its own size or no larger than `side`."""
        resolution = Resolution(0, 2 * side) if side else None
        decoder = decoder_for(self.backbone, self.source, resolution)
        image = self.as_rgb(decoder(self.source.read(sample)))
        if side:
            image.thumbnail((side, side))
        return image

    def uri(self, sample: int, side: int) -> str | None:
        """Return a small picture for a page, or None if the image cannot be read."""
        try:
            return webp_uri(self.image(sample, side))
        except UnreadableImage:
            return None

    def as_rgb(self, image: Pixels) -> Image.Image:
        """Of many channels, take red, green and blue if those are known, or else the first."""
        if isinstance(image, Image.Image):
            return image.convert("RGB")
        spec, channels = self.backbone.spec, [0, 1, 2] if len(image) >= 3 else [0, 0, 0]
        names = dict(enumerate(spec.band_colours or (), 1))
        read = [names.get(band) for band in spec.bands or range(1, len(image) + 1)]
        if len(image) > 3 and set(colours.NAMES) <= set(read):
            channels = [read.index(name) for name in colours.NAMES]
        levels = image[channels].float().round().clamp(0, 255)
        return Image.fromarray(levels.to(torch.uint8).movedim(0, -1).numpy())


def webp_uri(image: Image.Image) -> str:
    stream = io.BytesIO()
    image.save(stream, "webp", lossless=max(image.size) <= _LOSSLESS_UP_TO, quality=85)
    return as_uri(stream.getvalue(), "webp")
