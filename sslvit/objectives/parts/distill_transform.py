"""Distillation's transform: a student's view of an image, with its teacher's input or features."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from sslvit.data.images.decoder import Decoder, Pixels, size_of
from sslvit.data.images.reading import UnreadableImage
from sslvit.data.loading.batches import Batch
from sslvit.data.transforms.crops import WHOLE, RandomCrop
from sslvit.features.embedding import OnDisk
from sslvit.objectives.parts.masks import Visible


@dataclass(frozen=True)
class DistillTransform:
    """The student's crop, with the same crop for a live teacher or the row of a cached one.

    A cached teacher saw the whole image, upright. Either way, `places` [K, 2] says where the
    patches in `keep` lie in what the teacher saw.
    """

    crop: RandomCrop
    visible: Visible
    teacher_input: tuple[int, int, int]  # channels, height, width
    cached_width: int | None

    def __call__(self, image: Pixels, extra_input: Pixels | None = None) -> Batch:
        """Cut the views. `extra_input` is the cached row, or the image as the teacher reads it."""
        window, keep = self.crop.draw(*size_of(image)), self.visible.draw()
        sample = {"images": self.crop.cut(image, window), "keep": keep}
        if self.cached_width:
            row = extra_input if isinstance(extra_input, Tensor) else torch.zeros(self.cached_width)
            return sample | {"rows": row, "places": window.centres(self.visible.grid, keep)}

        channels, height, width = self.teacher_input
        larger = replace(self.crop, size=(height, width))
        seen = larger.cut(image if extra_input is None else extra_input, window)
        if len(seen) != channels:  # a blank image, which has no extra input
            seen = torch.zeros(self.teacher_input)
        return sample | {"teacher_images": seen, "places": WHOLE.centres(self.visible.grid, keep)}


@dataclass(frozen=True)
class Decoded:
    """An `ExtraInput` that decodes a sample's file again, as the teacher reads it."""

    decoder: Decoder

    def __call__(self, sample: int, data: bytes) -> Pixels:
        return self.decoder(data)


@dataclass(frozen=True)
class CachedRows:
    """An `ExtraInput` that gives the teacher's cached features of a sample."""

    rows: OnDisk

    def __call__(self, sample: int, data: bytes) -> Tensor:
        row = int(np.searchsorted(self.rows.samples, sample))
        if sample not in self.rows.samples[row : row + 1]:
            raise UnreadableImage("the teacher could not read it")
        return self.rows.values[row : row + 1].read()[0]
