"""A few of a run's images, kept in its folder so that a report needs no access to the data."""

import io
import math
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torchvision.transforms.functional import InterpolationMode, center_crop, resize

from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import Size
from sslvit.data.images.decoder import Decoder, Pixels, size_of
from sslvit.data.images.formats import tiff
from sslvit.data.images.formats.base import Resolution
from sslvit.data.images.raster import Raster
from sslvit.data.images.reading import UnreadableImage
from sslvit.data.sources.source import Source
from sslvit.errors import InputError
from sslvit.features.extraction import decoder_for
from sslvit.run.monitoring import online_eval
from sslvit.run.setup import Run
from sslvit.runtime import storage

_LEAST_IMAGES, _MOST_IMAGES = 100, 1000
_MOST_PIXELS = 10_000_000  # at the model's size: 200 images at 224 px
_MOST_ASPECT = 8  # WebP cannot hold a very long strip
_MARGIN = 1.5  # over the model's size, for crops to be cut from


class Item(NamedTuple):
    image: Pixels
    key: str
    label: str


def save(run: Run, sample: online_eval.EvalSample) -> None:
    """Store the images of online evaluation, or more if those are too few to have neighbours."""
    if run.resumed and run.folder.gallery.exists():
        return
    source, backbone = sample.source, run.objective.encoder()
    if len(source) < _LEAST_IMAGES and run.config.train.monitor_images is None:
        train, labelled = run.data.train.preview(), run.data.labelled
        chosen = online_eval.draw(train, labelled, _LEAST_IMAGES, run.config.seed)
        source = online_eval.sample_of(train, labelled, chosen).source
    _write(run.folder.gallery, source, decoder_for(backbone, source), backbone.image_size)


def _write(path: Path, source: Source, decoder: Decoder, size: Size) -> None:
    pixels = math.prod(size) * (decoder.channels if decoder.gives_tensors else 1)
    count = min(len(source), _MOST_IMAGES, max(8, _MOST_PIXELS // pixels))
    side = math.ceil(_MARGIN * max(size))
    decoder = replace(decoder, resolution=Resolution(0, side))
    files, keys, labels = [], [], []
    for sample in np.linspace(0, len(source) - 1, count).round().astype(int).tolist():
        try:
            files.append(_thumbnail(decoder(source.read(sample)), side))
        except UnreadableImage:
            continue
        keys.append(source.key(sample))
        (label,) = source.labels([sample])
        labels.append(source.classes[label] if label >= 0 else "")
    with storage.new_file(path) as partial, partial.open("wb") as stream:
        joined, ends = np.frombuffer(b"".join(files), np.uint8), np.cumsum([len(f) for f in files])
        np.savez(stream, data=joined, ends=ends, keys=np.array(keys), labels=np.array(labels))


def _thumbnail(image: Any, side: int) -> bytes:
    width, height = size_of(image)
    limit = _MOST_ASPECT * min(width, height)
    image = center_crop(image, [min(height, limit), min(width, limit)])
    image = resize(image, [side], InterpolationMode.BICUBIC) if min(width, height) > side else image
    if isinstance(image, Image.Image):
        return encode(image)
    return tiff.encode(Raster(image.movedim(0, -1).half().numpy(), window=(0, 255)))


def load(path: Path, backbone: Backbone) -> list[Item]:
    """Return the stored images, shuffled, with the bands and the scale of the backbone."""
    decoder = Decoder(backbone.spec.channels, band_ranges=backbone.spec.band_ranges)
    try:
        with np.load(path) as stored:
            files = np.split(stored["data"], stored["ends"].astype(int))[:-1]
            rows = zip(files, stored["keys"].tolist(), stored["labels"].tolist(), strict=True)
            items = [Item(decoder(data.tobytes()), key, label) for data, key, label in rows]
    except (OSError, ValueError, KeyError, zipfile.BadZipFile, UnreadableImage) as error:
        raise InputError(f"Cannot read {path} ({error}).") from None
    return [items[i] for i in np.random.default_rng(0).permutation(len(items))]


def encode(image: Image.Image) -> bytes:
    """Encode an image as WebP, losslessly if it is so small that every pixel shows."""
    stream = io.BytesIO()
    image.save(stream, "webp", lossless=max(image.size) <= 96, quality=90, method=1)
    return stream.getvalue()
