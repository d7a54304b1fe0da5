"""Random crops of images together with their masks, drawn so that rare classes are seen."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from cachetools import LRUCache
from scipy import ndimage
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

from sslvit.data.images.decoder import Decoder, Pixels
from sslvit.data.images.reading import UnreadableImage
from sslvit.data.targets import IGNORED, Mask, MaskReader
from sslvit.data.transforms.crops import as_tensor
from sslvit.runtime import hardware

_POINTS = 1000  # of each class in an image, around which crops are cut
_SURROUND = 5  # pixels, of the square in which a pasted pixel is compared with its background
_MARGIN = 0.1  # of a crop's side, that such a point keeps from its edges


class Pair(NamedTuple):
    image: Tensor  # [C, H, W] from 0 to 255
    mask: Tensor  # [H, W]
    points: dict[int, np.ndarray]  # by class, some of its pixels [n, 2]

    @classmethod
    def of(cls, image: Pixels, mask: Mask | None = None) -> "Pair":
        """Pair an image with its mask, or without one take it to show the first class."""
        pixels = as_tensor(image).movedim(-1, 0)
        mask = np.zeros(pixels.shape[1:], np.uint8) if mask is None else mask
        if mask.shape != pixels.shape[1:]:
            raise UnreadableImage("it no longer has the size of its mask")
        points, rng = {}, np.random.default_rng(0)
        for label in np.flatnonzero(np.bincount(mask.ravel())[:IGNORED]).tolist():
            chosen = rng.choice(np.flatnonzero(mask == label), _POINTS)
            points[label] = np.stack(np.divmod(chosen, mask.shape[1]), axis=1).astype(np.int32)
        return cls(pixels, torch.from_numpy(mask.copy()), points)


@dataclass(frozen=True)
class Pairs:
    """A dataset's images with their masks. A crop is small, so each process keeps them decoded."""

    read_file: Callable[[int], bytes]
    read_masks: MaskReader
    decoder: Decoder
    holders: list[list[int]]  # for each class, samples that have it
    chances: list[float]  # of each class, to be looked for

    def __call__(self, sample: int, data: bytes | None = None) -> Pair:
        if sample not in self._kept:
            image = self.decoder(self.read_file(sample) if data is None else data)
            self._kept[sample] = Pair.of(image, next(self.read_masks([sample])))
        return self._kept[sample]

    def draw_by_class(self) -> tuple[Pair, list[float]] | None:
        """Draw a class, and return an image with a point of it, unless that is unreadable."""
        (label,) = random.choices(range(len(self.chances)), self.chances)
        try:
            pair = self(random.choice(self.holders[label]))
        except UnreadableImage:  # which is reported when its own turn comes
            return None
        return pair, random.choice(pair.points[label]).tolist()

    @cached_property
    def _kept(self) -> LRUCache[int, Pair]:
        room = cache_bytes()
        return LRUCache(room, lambda pair: min(pair.image.nbytes + pair.mask.nbytes, room))


def cache_bytes() -> int:
    """Return the memory in which one process may keep decoded pairs."""
    return hardware.memory(torch.device("cpu")) // hardware.cores()


@dataclass(frozen=True)
class PairedCrop:
    """A transform to `images` [C, H, W] and their `masks` [H, W], near the scale of `zoom`."""

    size: tuple[int, int]
    zoom: float
    scale_jitter: float  # the largest factor by which a crop is enlarged or shrunk beyond that
    light_jitter: float  # of brightness and contrast
    flip: bool
    turns: bool
    fill: tuple[float, ...]  # for each channel, where an image is smaller than the crop
    by_class: float = 0.0  # the share of the crops that are cut around a class's pixel
    pastes: int = 0  # how often a crop has an even chance to get another's regions
    pairs: Pairs | None = None  # from which both are drawn

    def __call__(self, given: Pair | Pixels) -> dict[str, Tensor]:
        pair = given if isinstance(given, Pair) else Pair.of(given)
        point = [random.uniform(0, side) for side in pair.mask.shape]
        if self.pairs and random.random() < self.by_class and (found := self.pairs.draw_by_class()):
            pair, point = found
        image, mask = self._cut(pair, point)
        for _ in range(self.pastes):
            if self.pairs and random.random() < 0.5 and (found := self.pairs.draw_by_class()):
                image, mask = _pasted(*self._cut(*found), image, mask)
        return {"images": image.contiguous(), "masks": mask.contiguous()}

    def _cut(self, pair: Pair, point: list[float]) -> tuple[Tensor, Tensor]:
        # Half of the crops keep their scale, since resampling blurs what is one pixel thin.
        zoom = self.zoom * self.scale_jitter ** random.choice([0, random.uniform(-1, 1)])
        turns = random.randrange(4) if self.turns else 0
        size = self.size[::-1] if turns % 2 else self.size
        rows, columns = map(_span, point, pair.mask.shape, (side / zoom for side in size))
        image, mask = pair.image[:, rows, columns].float(), pair.mask[rows, columns]
        zoomed = [min(math.ceil(n * zoom), side) for n, side in zip(mask.shape, size, strict=True)]
        geometry = [
            v2.Resize(zoomed),
            v2.RandomCrop(
                size, pad_if_needed=True, fill={"others": self.fill, tv_tensors.Mask: IGNORED}
            ),
            v2.RandomHorizontalFlip(0.5 * self.flip),
        ]
        image, mask = v2.Compose(geometry)(
            tv_tensors.Image(self._relit(image)), tv_tensors.Mask(mask)
        )
        return image.as_subclass(Tensor).rot90(turns, (1, 2)), mask.as_subclass(Tensor).rot90(turns)

    def _relit(self, image: Tensor) -> Tensor:
        """Change brightness and contrast, which torchvision does only for one or three bands."""
        brightness, contrast = (1 + self.light_jitter * random.uniform(-1, 1) for _ in range(2))
        return brightness * image.mean().lerp(image, contrast)


def _pasted(source: Tensor, its_mask: Tensor, image: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Copy regions onto a background (Ghiasi et al., 2021), as light against it as they were."""
    regions = (its_mask > 0) & (its_mask != IGNORED) & (mask == 0)
    near = torch.from_numpy(ndimage.maximum_filter(regions.numpy(), _SURROUND))
    around = near & (its_mask == 0) & (mask == 0)
    if not around.any():
        return image, mask
    shift = (image - source)[:, around].mean(dim=1)[:, None, None]
    return image.where(~regions, source + shift), mask.where(~regions, its_mask)


def _span(point: float, length: int, wanted: float) -> slice:
    """Return a random span of about the `wanted` length, around a `point` and within `length`."""
    side = min(math.ceil(wanted), length)
    start = round(point - side * random.uniform(_MARGIN, 1 - _MARGIN))
    start = min(max(start, 0), length - side)
    return slice(start, start + side)
