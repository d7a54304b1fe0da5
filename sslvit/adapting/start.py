"""The starting weights or the teacher, at any size, fitted to the user's images."""

import io
from contextlib import redirect_stdout, suppress
from pathlib import Path

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import with_spec
from sslvit.backbones.spec import Size
from sslvit.data.sources.source import Source
from sslvit.errors import InputError
from sslvit.interchange import fitting
from sslvit.interchange.load import load_backbone, load_weights
from sslvit.interchange.onnx_in import Exported

_LEAST_PATCHES = 2  # along a side


class Start:
    def __init__(
        self,
        model: str | Path,
        images: Source,
        bands: tuple[int, ...] | None,
        whole: bool,
        teaches: bool,
    ) -> None:
        """With `whole`, as for masks, no image is cropped."""
        self.model = model
        with redirect_stdout(io.StringIO()):  # of resized positions, at each of several sizes
            self.own = load_backbone(model) if teaches else load_weights(model)
        bands = fitting.bands_of_teacher(self.own.spec, images, bands) if teaches else bands
        self.stretched = fitting.is_elongated(images, self.own.image_size)
        spec = self.own.spec.seen_whole() if whole or self.stretched else self.own.spec
        self.own = with_spec(self.own, fitting.for_scoring(spec, images, bands))

    def at(self, size: Size) -> Backbone:
        """Loaded anew, since resizing position embeddings twice would blur them."""
        with redirect_stdout(io.StringIO()):
            backbone = load_backbone(self.model, image_size=size)
        return self.seen_alike(with_spec(backbone, backbone.spec.with_scale_of(self.own.spec)))

    def seen_alike(self, backbone: Backbone) -> Backbone:
        """Cropping as much of an image as the start does."""
        crop = {"crop_mode": self.own.spec.crop_mode, "crop_pct": self.own.spec.crop_pct}
        return with_spec(backbone, backbone.spec.changed(**crop))

    def scaled(self, factor: float, square: bool = False) -> Size | None:
        """Its own size times about that, in whole patches. None if it cannot take that."""
        own, stride = self.own, self.own.stride
        if factor == 1:
            return own.image_size
        if isinstance(own, Exported):
            return None
        sides = [min(own.image_size)] * 2 if square else own.image_size
        height, width = (max(_LEAST_PATCHES, round(factor * n / stride)) * stride for n in sides)
        with suppress(InputError):
            own.check(own.spec_at((height, width)))
            return height, width
        return None
