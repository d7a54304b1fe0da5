"""The images on which an int8 export is calibrated and checked."""

import hashlib
import math
import os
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
from sslvit.data.sources import cache, remote
from sslvit.data.sources.opening import Data, open_data
from sslvit.data.sources.source import Source
from sslvit.errors import InputError, RunError, require
from sslvit.features import fitting
from sslvit.interchange import parity
from sslvit.runtime import storage
from sslvit.runtime.console import say
from sslvit.runtime.run_folder import CHECKPOINT_STATE, read_state

FOR_PREDICTIONS = 1000
FOR_PATCHES_OR_FEATURES = 64  # each of these images gives hundreds of numbers to compare
FOR_CALIBRATION = 128
_MOST_BYTES = 1 << 30
_MOST_BLENDED = 0.3  # the share of a second image in a variant
_CALIBRATION_BATCH = 4


@dataclass(frozen=True)
class CheckImages:
    """Normalised images, each [1, C, H, W]: the first `unchanged` as read, then random variants."""

    backbone: Backbone
    checked: list[Tensor]  # each [C, H, W] from 0 to 255
    calibrating: list[Tensor]
    unchanged: int
    origin: str  # in words for the card, so with no path
    made_up: bool = False

    def __len__(self) -> int:
        return _check_count(self.backbone)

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


def choose(backbone: Backbone, path: Path, data: Data | None) -> CheckImages:
    """Take `data`, or else the images that the model's head was fitted to, or else make some up."""
    if data is not None:
        return _from_source(backbone, open_data(data, "--data"), is_train=False)
    for place, is_train in _known_places(backbone, path):
        with suppress(InputError):  # they have gone, or become something else
            source = open_data(place)
            images = _from_source(backbone, source, is_train)
            say(f"Checking on {source.name}. To check on other images, give --data.")
            return images
    if backbone.spec.classes:
        say(
            "This model's images are not known, so it is checked on made-up pictures, with a "
            "stricter bound. With --data, the file is often half the size."
        )
    made = (parity.pictures(backbone, 1, seed)[0] for seed in range(_total_count(backbone)))
    checked, calibrating = _split(backbone, [backbone.denormalize(each) for each in made])
    return CheckImages(backbone, checked, calibrating, len(checked), "made-up pictures", True)


def remember_data(model: Backbone, train: Data | None, val: Data | None = None) -> None:
    """Note where a model's data lies, if it has a head and the cache can be written."""
    if note := _note_path(model):
        with suppress(OSError, InputError, RunError):
            storage.make_folder(note.parent)
            storage.write_json(note, {"train": _local_paths(train), "val": _local_paths(val)})


def _from_source(backbone: Backbone, source: Source, is_train: bool) -> CheckImages:
    spec = fitting.for_scoring(backbone.spec, source)
    decoder = Decoder(**spec.decoding())
    view = evaluation_view(spec.seen_whole() if spec.classes and spec.predicts_masks else spec)
    images: list[Tensor] = []
    for content in source.iterate(source.spread(_total_count(backbone))):
        with suppress(UnreadableImage):
            images.append(view(decoder(content)))
        if images and len(images) * images[0].nbytes > _MOST_BYTES:
            break
    require(images, f"None of the images in {source.name} can be read.")
    checked, calibrating = _split(backbone, images)
    # A head is surer of the very images that it learned than of any others.
    unchanged, origin = (0, "training images") if is_train else (len(checked), "real images")
    return CheckImages(backbone, checked, calibrating, unchanged, origin)


def _check_count(backbone: Backbone) -> int:
    one_per_image = backbone.spec.classes and not backbone.spec.predicts_masks
    return FOR_PREDICTIONS if one_per_image else FOR_PATCHES_OR_FEATURES


def _total_count(backbone: Backbone) -> int:
    fit_in_memory = _MOST_BYTES // math.prod(backbone.spec.input_size)
    return min(_check_count(backbone) + FOR_CALIBRATION, fit_in_memory)


def _split(backbone: Backbone, images: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Return images to check and others to calibrate, since rounding suits the latter best."""
    spare = max(len(images) - _check_count(backbone), min(len(images) // 4, FOR_CALIBRATION))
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


def _known_places(model: Backbone, path: Path) -> list[tuple[Data, bool]]:
    """Return where the model's data lay, best first, and whether each is its training set."""
    note, known = _note_path(model), {}
    if note and (path / CHECKPOINT_STATE).is_file():
        settings = read_state(path)["settings"]
        known = {key: _local_paths(settings.get(f"data.{key}")) for key in ("train", "val")}
    elif note:
        with suppress(InputError):
            known = storage.read_json(note)
    return [(place, key == "train") for key in ("val", "train") if (place := known.get(key))]


def _note_path(model: Backbone) -> Path | None:
    """Name the note by the signs of the head's weights, which exporting and calibrating keep."""
    layers = model.head_layers() if model.spec.classes else []
    if not layers:
        return None
    signs = (layers[0].weight > 0).cpu().numpy().tobytes()
    return cache.home() / "fitted" / f"{hashlib.sha256(signs).hexdigest()[:32]}.json"


def _local_paths(data: Data | None) -> str | list[str] | None:
    """Return `data` as absolute paths, or None for a URL, which may hold a token."""
    if not data:
        return None
    names = [os.fspath(each) for each in ([data] if isinstance(data, str | os.PathLike) else data)]
    if any(map(remote.is_url, names)):
        return None
    paths = [str(Path(name).expanduser().absolute()) for name in names]
    return paths[0] if len(paths) == 1 else paths
