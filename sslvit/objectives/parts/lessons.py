"""A student's view of an image, with what its teacher saw or is to see. Made in the workers."""

import math
import random
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import Size
from sslvit.data.images.decoder import Decoder, Pixels, size_of
from sslvit.data.loading.batches import Batch
from sslvit.data.transforms.crops import WHOLE, RandomCrop


@dataclass(frozen=True)
class Visible:
    """The patches that a student sees: scattered ones, or a rectangle if it needs a grid."""

    grid: Size
    shape: Size  # of the rectangle; or one row, of as many as are scattered
    scattered: bool = False

    @classmethod
    def of(cls, student: Backbone, mask_ratio: float) -> "Visible":
        if student.drops_patches:
            count = max(1, round(student.num_patches * (1 - mask_ratio)))
            return cls(student.grid, (1, count), scattered=True)
        side = math.sqrt(1 - mask_ratio) if student.pretrains else 1
        rows, columns = (max(1, round(side * count)) for count in student.grid)
        return cls(student.grid, (rows, columns))

    @property
    def share(self) -> float:
        return math.prod(self.shape) / math.prod(self.grid)

    @property
    def is_all(self) -> bool:
        return self.share == 1

    def draw(self) -> Tensor:
        """[K] row-major patch numbers."""
        numbers, (rows, columns) = torch.arange(math.prod(self.grid)), self.shape
        if self.scattered:
            return numbers if self.is_all else torch.randperm(len(numbers))[:columns]
        top, left = (
            random.randint(0, self.grid[0] - rows),
            random.randint(0, self.grid[1] - columns),
        )
        return numbers.view(self.grid)[top : top + rows, left : left + columns].flatten()


@dataclass(frozen=True)
class Lesson:
    """A live teacher gets the student's crop. A cached one saw the whole image, upright.

    Either way, `places` [K, 2] says where the patches in `keep` lie in what the teacher saw.
    """

    crop: RandomCrop
    visible: Visible
    teacher_input: tuple[int, int, int]  # channels, height, width
    cached_width: int | None

    def __call__(self, image: Pixels, companion: Pixels | None = None) -> Batch:
        """The `companion` is the cached row, or the image in the teacher's own bands and scale."""
        window, keep = self.crop.draw(*size_of(image)), self.visible.draw()
        sample = {"images": self.crop.cut(image, window), "keep": keep}
        if self.cached_width:
            row = companion if isinstance(companion, Tensor) else torch.zeros(self.cached_width)
            return sample | {"rows": row, "places": window.centres(self.visible.grid, keep)}

        channels, height, width = self.teacher_input
        larger = replace(self.crop, size=(height, width))
        seen = larger.cut(image if companion is None else companion, window)
        if len(seen) != channels:  # a blank image, which has no companion
            seen = torch.zeros(self.teacher_input)
        return sample | {"teacher_images": seen, "places": WHOLE.centres(self.visible.grid, keep)}


@dataclass(frozen=True)
class Decoded:
    """A sample's companion: its file again, as another model reads it."""

    decoder: Decoder

    def __call__(self, sample: int, data: bytes) -> Pixels:
        return self.decoder(data)
