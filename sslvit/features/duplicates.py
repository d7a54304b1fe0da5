"""A search for images that show the same picture, even if it was saved again or resized.

Thumbnails propose pairs, and the images themselves confirm them. A pair must also be much closer
than the image's other look-alikes, so that parts under a fixed camera are not taken for copies.
"""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from sslvit.data.images.decoder import Decoder
from sslvit.data.images.formats.base import Resolution
from sslvit.data.loading.order import Ints
from sslvit.data.sources.source import Source
from sslvit.errors import InputError
from sslvit.features import embedding
from sslvit.features.extraction import Extracted, Extractor
from sslvit.features.neighbours import QUERY_CHUNK, nearest
from sslvit.runtime import distributed

SIDE, _FINE_SIDE = 16, 128  # pixels: of a thumbnail, and at most of a pair that is confirmed
_UNSHIFTED = Resolution(0, 4 * _FINE_SIDE)
_ALIKE = 0.98  # the correlation of two thumbnails that are worth confirming
_CLOSE, _OTHER_COLOUR = 8, 48  # grey levels between such thumbnails: on average, and at most
_SAME = 4  # grey levels between two copies, at any place where both are smooth
_LOOK_ALIKES = 8  # A duplicate is at most half as far away as the last of so many neighbours.


def find(source: Source, extractor: Extractor, among: Source | None = None) -> Ints:
    """Return pairs [P, 2]: a sample of `source`, and one of `among` that shows its picture.

    Without `among`, the pairs are within `source`, and link all the copies of each picture.
    Every rank must call it.
    """
    try:
        images = _Images([source, among] if among else [source], replace(extractor, quiet=True))
    except InputError:
        if among is None:
            raise
        return np.empty((0, 2), np.int64)  # one has bands that the other lacks, or is unreadable
    search = functools.partial(_find_pairs, images, extractor.world.device)
    return images.samples[distributed.on_main(extractor.world, search, reads_data=True)]


def thumbnails(source: Source, extractor: Extractor) -> Extracted:
    """Return the thumbnails that `find` compares, and with them which images can be read."""
    return embedding.thumbnails(source, plain_decoder(source), SIDE, extractor)


def plain_decoder(source: Source) -> Decoder:
    """Return a decoder that depends on no model, so that every command finds the same pairs."""
    survey, resolution = source.survey(source.value_range), Resolution(0, _FINE_SIDE)
    if not survey.ranges:
        return Decoder(resolution=resolution)
    return Decoder(survey.bands, resolution=resolution, band_ranges=survey.ranges)


class _Images:
    """The readable images of one or two sources, as one list."""

    def __init__(self, sources: Sequence[Source], extractor: Extractor) -> None:
        decoder = plain_decoder(sources[-1])  # one scale for both
        thumbs = [embedding.thumbnails(each, decoder, SIDE, extractor) for each in sources]
        # A JPEG that is decoded at a reduced scale is shifted by up to one of those pixels.
        self.sources, self.decoder = sources, replace(decoder, resolution=_UNSHIFTED)
        self.thumbnails = torch.cat([each.values for each in thumbs])  # [N, channels·SIDE²]
        self.samples = np.concatenate([each.samples for each in thumbs])
        self.side = np.repeat(np.arange(len(thumbs)), [len(each.samples) for each in thumbs])
        self.pixels = functools.lru_cache(4 * _LOOK_ALIKES)(self._pixels)

    def _pixels(self, image: int) -> Tensor:  # [C, H, W], from 0 to 255
        data = self.sources[self.side[image]].read(int(self.samples[image]))
        pixels = self.decoder(data)
        return pil_to_tensor(pixels) if isinstance(pixels, Image.Image) else pixels


def _find_pairs(images: _Images, device: torch.device) -> Ints:
    original = _exact_copies(images)
    queries = np.flatnonzero(images.side == 0)
    bank = np.flatnonzero(images.side == images.side[-1])
    # For each picture, the first image of the bank that shows it.
    in_bank = dict(zip(original[bank[::-1]].tolist(), bank[::-1].tolist(), strict=True))
    near: dict[int, list[int]] = {}
    for query, other, look_alike in _candidates(images.thumbnails, original, queries, device):
        if other in in_bank and _are_copies(images, query, other, look_alike):
            near.setdefault(query, []).append(other)
    pairs = {
        (max(query, other), min(query, other)) if len(images.sources) == 1 else (query, other)
        for query, own in zip(queries.tolist(), original[queries].tolist(), strict=True)
        for other in map(in_bank.get, [own, *near.get(own, ())])
        if other is not None and other != query
    }
    return np.array(sorted(pairs), np.int64).reshape(-1, 2)


def _exact_copies(images: _Images) -> Ints:
    """Return, for each image, the first one with the very same pixels."""
    hashes = [hash(row.tobytes()) for row in images.thumbnails.numpy()]
    _, kind, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    original, first = np.arange(len(kind)), dict[tuple[int, bytes], int]()
    for image in np.flatnonzero(counts[kind] > 1).tolist():
        digest = hashlib.sha256(images.pixels(image).numpy().tobytes()).digest()
        original[image] = first.setdefault((kind[image], digest), image)
    return original


def _candidates(
    thumbnails: Tensor, original: Ints, queries: Ints, device: torch.device
) -> Iterator[tuple[int, int, int | None]]:
    """Yield a query, an image whose thumbnail matches, and the query's last look-alike, if any."""
    distinct = torch.from_numpy(np.unique(original))
    brightness = thumbnails.mean(dim=1)
    levels, order = brightness[distinct].sort()
    distinct = distinct[order]
    wanted = distinct[torch.isin(distinct, torch.from_numpy(original[queries]))]
    for rows in wanted.split(QUERY_CHUNK):
        # Only images of about the same brightness can be close, so few pairs are compared.
        ends = brightness[rows[[0, -1]]] + torch.tensor([-_CLOSE, _CLOSE])
        columns = distinct[slice(*torch.searchsorted(levels, ends))]
        k, apart = min(_LOOK_ALIKES, len(columns) - 1), (rows, columns)
        ours, theirs = _centred(thumbnails[rows]), _centred(thumbnails[columns])
        similarity, index = nearest(ours, theirs, k, device, quiet=True, groups=apart)
        neighbours, alike = columns[index], similarity > _ALIKE
        if crowded := k == _LOOK_ALIKES:  # this spares most of a crowd from being decoded
            alike &= 1 - similarity <= (1 - similarity[:, -1:]) / 2 + 1e-6
        for row, column in alike.nonzero().tolist():
            query, other = int(rows[row]), int(neighbours[row, column])
            difference = (thumbnails[query] - thumbnails[other]).abs()
            if difference.mean() < _CLOSE and difference.max() < _OTHER_COLOUR:
                yield query, other, int(neighbours[row, -1]) if crowded else None


def _are_copies(images: _Images, query: int, other: int, look_alike: int | None) -> bool:
    """Return whether two images differ nowhere by more than saving or resizing would explain."""
    sides = np.minimum(images.pixels(query).shape[1:], images.pixels(other).shape[1:])
    size = np.ceil(sides * min(1, _FINE_SIDE / sides.max())).astype(int).tolist()

    def grey(image: int) -> Tensor:  # [1, 1, h, w], without the finest noise
        mean = images.pixels(image).float().mean(dim=0)[None, None]
        return _blurred(F.interpolate(mean, size, mode="bicubic", antialias=True), 3)

    a, b = grey(query), grey(other)
    # Compression and resampling err most at edges, so an edge that both have allows more.
    allowed = _SAME + torch.minimum(_local_contrast(a), _local_contrast(b)) / 2
    if ((a - b).abs() > allowed).any():
        return False
    return look_alike is None or _detail(a - b) < _detail(a - grey(look_alike)) / 2


def _blurred(image: Tensor, side: int) -> Tensor:
    return F.avg_pool2d(image, side, 1, side // 2, count_include_pad=False)


def _local_contrast(image: Tensor) -> Tensor:
    return (_blurred(image.square(), 5) - _blurred(image, 5).square()).clamp_min(0).sqrt()


def _detail(difference: Tensor) -> float:
    """Return the size of a difference, apart from any change of the lighting."""
    return float((difference - _blurred(difference, 5)).norm())


def _centred(thumbnails: Tensor) -> Tensor:
    """Subtract each channel's mean, or any two faint pictures of one colour would correlate."""
    channels = thumbnails.unflatten(1, (-1, SIDE**2))
    return (channels - channels.mean(dim=2, keepdim=True)).flatten(1)
