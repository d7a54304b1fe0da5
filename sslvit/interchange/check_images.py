"""The images on which an int8 export is calibrated and checked."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.backbones.preprocessing import evaluation_view
from sslvit.data.images.decoder import Decoder
from sslvit.data.images.reading import UnreadableImage
from sslvit.data.sources.opening import Data, open_data
from sslvit.data.sources.source import Source
from sslvit.errors import InputError, require
from sslvit.interchange import fitted_on, fitting, proof
from sslvit.runtime.console import say

FOR_ANSWERS = 1000
FOR_PATCHES_OR_FEATURES = 64  # each of these images gives hundreds of numbers to compare
FOR_CALIBRATION = 128
_MOST_BYTES = 1 << 30
_MOST_BLENDED = 0.3  # the share of a second image in a variant
_CALIBRATION_BATCH = 4


@dataclass(frozen=True)
class CheckImages:
    """Each is normalised, [1, C, H, W]. Past the `unchanged` first, they are variants of those."""

    backbone: Backbone
    checked: list[Tensor]  # each [C, H, W] from 0 to 255
    calibrating: list[Tensor]
    unchanged: int
    origin: str  # in words for the card, so with no path
    made_up: bool = False

    def __len__(self) -> int:
        return _count(self.backbone)

    def __getitem__(self, i: int) -> Tensor:
        pixels = self.checked[i] if i < self.unchanged else _variant(self.checked, i)
        return self.backbone.normalize(pixels[None])

    def batches(self, numbers: Sequence[int], size: int) -> Iterator[Tensor]:
        for start in range(0, len(numbers), size):
            yield torch.cat([self[i] for i in numbers[start : start + size]])

    def calibration(self) -> Iterator[Tensor]:
        own = self.calibrating
        pixels = [own[i] if i < len(own) else _variant(own, i) for i in range(FOR_CALIBRATION)]
        for start in range(0, len(pixels), _CALIBRATION_BATCH):
            batch = [each.float() for each in pixels[start : start + _CALIBRATION_BATCH]]
            yield self.backbone.normalize(torch.stack(batch))

    @property
    def title(self) -> str:
        if self.made_up or self.unchanged == len(self):
            return f"{len(self):,} {self.origin}"
        return f"{len(self):,} views of {len(self.checked):,} {self.origin}"


def choose(backbone: Backbone, found: Path, data: Data | None) -> CheckImages:
    """Take `data`, or else the images that the model's head was fitted to, or else make some up."""
    if data is not None:
        return _of_source(backbone, open_data(data, "--data"), is_learned=False)
    for place, is_learned in fitted_on.places(backbone, found):
        with suppress(InputError):  # they have gone, or become something else
            source = open_data(place)
            images = _of_source(backbone, source, is_learned)
            say(f"Checking on {source.name}. To check on other images, give --data.")
            return images
    if backbone.spec.classes:
        say(
            "This model's images are not known, so it is checked on made-up pictures, with a "
            "stricter bound. With --data, the file is often half the size."
        )
    count = min(_count(backbone) + FOR_CALIBRATION, _MOST_BYTES // _values(backbone))
    made = (proof.pictures(backbone, 1, seed)[0] for seed in range(count))
    checked, calibrating = _parted(backbone, [backbone.denormalize(each) for each in made])
    return CheckImages(backbone, checked, calibrating, len(checked), "made-up pictures", True)


def _of_source(backbone: Backbone, source: Source, is_learned: bool) -> CheckImages:
    spec = fitting.for_scoring(backbone.spec, source)
    decoder = Decoder(**spec.decoding())
    view = evaluation_view(spec.seen_whole() if spec.classes and spec.task == "masks" else spec)
    most = min(_count(backbone) + FOR_CALIBRATION, _MOST_BYTES // _values(backbone))
    images: list[Tensor] = []
    for content, _ in source.iterate(source.spread(most)):
        with suppress(UnreadableImage):
            images.append(view(decoder(content)))
        if images and len(images) * images[0].nbytes > _MOST_BYTES:
            break
    require(images, f"None of the images in {source.name} can be read.")
    checked, calibrating = _parted(backbone, images)
    # A head is surer of the very images that it learned than of any others.
    unchanged, origin = (0, "training images") if is_learned else (len(checked), "real images")
    return CheckImages(backbone, checked, calibrating, unchanged, origin)


def _count(backbone: Backbone) -> int:
    answers = backbone.spec.classes and backbone.spec.task != "masks"
    return FOR_ANSWERS if answers else FOR_PATCHES_OR_FEATURES


def _values(backbone: Backbone) -> int:
    return math.prod(backbone.spec.input_size)


def _parted(backbone: Backbone, images: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Return images to check and others to calibrate, since rounding suits the latter best."""
    spare = max(len(images) - _count(backbone), min(len(images) // 4, FOR_CALIBRATION))
    return images[spare:], images[:spare] or images


def _variant(images: list[Tensor], number: int) -> Tensor:  # [C, H, W]
    """Return an image that is cropped a little, perhaps mirrored, and blended with another."""
    generator = torch.Generator().manual_seed(number)
    side, top, left, mirror, other, share = torch.rand(6, generator=generator).tolist()
    x = images[number % len(images)].float()
    x = x.lerp(images[int(other * len(images))].float(), _MOST_BLENDED * share)
    height, width = x.shape[1:]
    rows, columns = (math.ceil(each * (1 - 0.1 * side)) for each in (height, width))
    x = x[:, int(top * (height - rows)) :, int(left * (width - columns)) :][:, :rows, :columns]
    x = F.interpolate(x[None], (height, width), mode="bilinear")[0]
    return x.flip(2) if mirror < 0.5 else x
