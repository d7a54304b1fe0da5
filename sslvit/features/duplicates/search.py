"""Finds the pairs of images that show one picture, within a dataset or between two."""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from sslvit.data.images.decoder import Decoder
from sslvit.data.images.formats.base import Resolution
from sslvit.data.loading.order import Ints
from sslvit.data.sources.source import Source
from sslvit.errors import InputError
from sslvit.features import embedding, neighbours
from sslvit.features.duplicates import alignment, pair_cache
from sslvit.features.duplicates.descriptors import describe
from sslvit.features.duplicates.pixels import FINE_SIDE, Overlay, Placed, stands_out
from sslvit.features.extraction import Extracted, Extractor
from sslvit.runtime import distributed
from sslvit.runtime.console import Progress

SIDE = 16  # pixels, of a thumbnail
_UNSHIFTED = Resolution(0, 4 * FINE_SIDE)
_NEAREST, _LOOK_ALIKE = 10, 8  # neighbours, and the rank among them of the one to beat
_PROPOSED = 40  # neighbours that are aligned, since a crop may rank below the nearest
_MOST_ALIGNED = 1_000_000  # pairs. Past that, each image gets fewer, down to the nearest.
_CLOSER = 0.35  # the most squared difference of a copy's thumbnail, as a share of that one's
_FAINT = 0.3  # such a difference, which compression alone causes. Then the nearest gets a look.
_TINT, _OTHER_COLOUR = 2.5, 64  # grey levels between such thumbnails: on average, and at most
_AT_ONCE = 128  # queries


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

    def search() -> Ints:
        anew = functools.partial(_find_pairs, images, extractor.quiet)
        return pair_cache.cached(images.identity(), anew) if extractor.cached else anew()

    return images.samples[distributed.on_main(extractor.world, search, reads_data=True)]


def thumbnails(source: Source, extractor: Extractor) -> Extracted:
    """Return the thumbnails that `find` compares, and with them which images can be read."""
    return embedding.thumbnails(source, plain_decoder(source), SIDE, extractor)


def plain_decoder(source: Source) -> Decoder:
    """Return a decoder that depends on no model, so that every command finds the same pairs."""
    survey, resolution = source.survey(source.value_range), Resolution(0, FINE_SIDE)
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
        rows = torch.cat([each.values for each in thumbs]) if thumbs[1:] else thumbs[0].values
        self.thumbnails = rows.unflatten(1, (-1, SIDE, SIDE))  # [N, C, SIDE, SIDE]
        self.samples = np.concatenate([each.samples for each in thumbs])
        self.source_of = np.repeat(np.arange(len(thumbs)), [len(each.samples) for each in thumbs])
        self.grey = functools.lru_cache(32)(lambda image: self.pixels(image).float().mean(dim=0))

    def identity(self) -> bytes:
        """Return all that the pairs depend on."""
        settings = repr([self.decoder, list(map(len, self.sources))]).encode()
        ids = [source.sample_ids().tobytes() for source in self.sources]
        return b"".join([settings, self.samples.tobytes(), *ids])

    def pixels(self, image: int) -> Tensor:  # [C, H, W], from 0 to 255
        data = self.sources[self.source_of[image]].read(int(self.samples[image]))
        pixels = self.decoder(data)
        return pil_to_tensor(pixels) if isinstance(pixels, Image.Image) else pixels


class _Neighbour(NamedTuple):
    image: int
    placement: Tensor  # [2, 2], over the query


def _find_pairs(images: _Images, quiet: bool) -> Ints:
    original, within = _exact_copies(images), len(images.sources) == 1
    queries = np.flatnonzero(images.source_of == 0)
    bank = np.flatnonzero(images.source_of == images.source_of[-1])
    # For each picture, the first image of the bank that shows it.
    in_bank = dict(zip(original[bank[::-1]].tolist(), bank[::-1].tolist(), strict=True))
    near: dict[int, list[int]] = {}
    for query, other, look_alike in _candidates(images.thumbnails, original, queries, quiet):
        is_open = other.image in in_bank and not (within and query in near.get(other.image, ()))
        if is_open and _are_copies(images, query, other, look_alike):
            near.setdefault(query, []).append(other.image)
    pairs = {
        (max(query, other), min(query, other)) if within else (query, other)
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
    thumbnails: Tensor, original: Ints, queries: Ints, quiet: bool
) -> Iterator[tuple[int, _Neighbour, _Neighbour | None]]:
    """Yield a query, an image whose thumbnail matches, and the look-alike that it must beat."""
    distinct = torch.from_numpy(np.unique(original))
    if len(distinct) < 2:
        return
    wanted = torch.isin(distinct, torch.from_numpy(original[queries])).nonzero()[:, 0]
    k = min(max(_MOST_ALIGNED // len(distinct), _NEAREST), _PROPOSED)
    proposed = distinct[neighbours.among(describe(thumbnails)[distinct], k, wanted)[1]]
    chunks = zip(distinct[wanted].split(_AT_ONCE), proposed.split(_AT_ONCE), strict=True)
    with Progress("Looking for copies", len(wanted), quiet=quiet) as progress:
        for rows, others in chunks:
            ours, theirs = thumbnails[rows], thumbnails[others]
            placements, errors = alignment.search(ours.mean(dim=1), theirs.mean(dim=2))
            alike, rivals = alignment.is_light(placements), None
            if others.shape[1] >= _LOOK_ALIKE:  # this spares most of a crowd from being decoded
                bar, rivals = errors[:, :_NEAREST].kthvalue(_LOOK_ALIKE)
                is_close = errors <= _CLOSER * bar[:, None]
                is_close[:, 0] |= errors[:, 0] < _FAINT
                alike &= is_close
            for row, column in alike.nonzero().tolist():
                found = _Neighbour(int(others[row, column]), placements[row, column])
                if _match_in_colour(ours[row], theirs[row, column], found.placement):
                    at = None if rivals is None else (row, int(rivals[row]))
                    rival = at and _Neighbour(int(others[at]), placements[at])
                    yield int(rows[row]), found, rival
            progress.advance(len(rows))


def _match_in_colour(ours: Tensor, theirs: Tensor, placement: Tensor) -> bool:
    seen = alignment.placed(theirs[None], placement[None, None], (SIDE, SIDE), "bicubic")[0, :, 0]
    difference = (ours - seen)[:, 2:-2, 2:-2].flatten(1)  # a crop may lack the rim
    # Programs resample in different ways, which shifts the brightness where there is contrast.
    allowed = _TINT + ours.flatten(1).std(dim=1) / 10
    is_tinted = (difference.mean(dim=1).abs() > allowed).any()
    return not is_tinted and bool(difference.abs().max() < _OTHER_COLOUR)


def _are_copies(
    images: _Images, query: int, other: _Neighbour, look_alike: _Neighbour | None
) -> bool:
    def overlay(neighbour: _Neighbour) -> Overlay:
        placed = Placed(images.grey(neighbour.image), neighbour.placement)
        return Overlay.of(images.grey(query), placed)

    pair, cropped = overlay(other), alignment.is_cropped(other.placement)
    return pair.agrees(cropped) and stands_out(pair, look_alike and overlay(look_alike), cropped)
