"""Images that show the same picture, by their thumbnails [N, channels·SIDE²] from 0 to 255."""

import math
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from sslvit.data.images.decoder import Decoder
from sslvit.data.images.formats.base import Resolution
from sslvit.data.loading.order import Ints
from sslvit.data.sources.source import Source
from sslvit.data.sources.subset import Subset
from sslvit.errors import InputError
from sslvit.evaluation import embedding
from sslvit.evaluation.features import Extractor
from sslvit.evaluation.neighbours import BANK_CHUNK, QUERY_CHUNK, nearest
from sslvit.runtime import distributed
from sslvit.runtime.console import say, warn

SIDE = 16  # pixels
_SAME_PICTURE = 0.995  # correlation of two images' pixels
_CLOSE = 4  # their mean difference
_MOST_COPIES = 10  # past that, and half of a class, they are look-alikes
_FIRST_SEARCHED = 512  # images, before the first look at the clock


def duplicates(bank: Tensor, queries: Tensor, device: torch.device) -> list[int]:
    """The queries whose picture is in the bank, even if saved again or at another size."""
    similarity, index = nearest(_centred(queries), _centred(bank), 1, device, quiet=True)
    close = (queries - bank[index[:, 0]]).abs().mean(dim=1) < _CLOSE
    alike = ((similarity[:, 0] > _SAME_PICTURE) & close).tolist()
    known = {hash(row.tobytes()) for row in bank.numpy()}  # a blank picture has no correlation
    return [i for i, row in enumerate(queries.numpy()) if alike[i] or hash(row.tobytes()) in known]


def among(
    queries: Source, bank: Source, extractor: Extractor, seconds: float = math.inf
) -> tuple[np.ndarray, int]:
    """Whether each query is in the bank, and how much of that was searched in about that time."""
    began, extractor = time.monotonic(), replace(extractor, quiet=True, cached=False)
    decoder = _plain_decoder(queries)  # one scale for both
    wanted, found = embedding.thumbnails(queries, decoder, SIDE, extractor), []
    searched, step = 0, _FIRST_SEARCHED
    while searched < len(bank):
        part = Subset(bank, np.arange(searched, min(searched + step, len(bank))))
        with suppress(InputError):  # none of them can be read
            pixels = embedding.thumbnails(part, decoder, SIDE, extractor).values
            found += duplicates(pixels, wanted.values, extractor.world.device)
        searched += len(part)
        step = min(max(step, searched // 2), BANK_CHUNK)
        if distributed.slowest(time.monotonic() - began) > seconds:
            break
    return np.isin(np.arange(len(queries)), wanted.samples[found]), searched


def with_copies(source: Source, groups: Ints, strata: Ints, extractor: Extractor) -> Ints:
    """`groups`, joined wherever two images are duplicates. Each keeps its lowest number."""
    found = embedding.thumbnails(source, _plain_decoder(source), SIDE, extractor)
    pixels, samples = found.values, found.samples
    same = np.unique([hash(row.tobytes()) for row in pixels.numpy()], return_inverse=True)[1]
    alike = _alike(pixels, same, extractor.world.device)

    pairs, counts = np.unique(np.stack([alike, strata[samples]]), axis=1, return_counts=True)
    crowds = pairs[0, counts > np.maximum(_MOST_COPIES, np.bincount(strata)[pairs[1]] / 2)]
    if (crowded := np.isin(alike, crowds)).any():  # as one part does under a fixed camera
        warn(
            f"{crowded.sum():,} images in {source.name} look alike, most of a class, so only exact "
            "copies of them stay together. If they show the same things, pack with --group-column."
        )
        alike = np.where(crowded, len(alike) + same, alike)

    _, first, cluster = np.unique(alike, return_index=True, return_inverse=True)
    if len(first) < len(alike):
        say(f"{len(alike) - len(first):,} duplicates in {source.name} stay with their originals.")
    return _joined(groups, samples, samples[first[cluster]])


def _plain_decoder(source: Source) -> Decoder:
    """No model's, so that every command finds the same."""
    survey, resolution = source.survey(source.value_range), Resolution(0, 8 * SIDE)
    if not survey.ranges:
        return Decoder(resolution=resolution)
    return Decoder(survey.bands, resolution=resolution, band_ranges=survey.ranges)


def _alike(pixels: Tensor, clusters: Ints, device: torch.device) -> Ints:
    """Only images of about the same brightness can be close, so few pairs are compared."""
    firsts = torch.from_numpy(np.unique(clusters, return_index=True)[1])
    brightness, order = pixels.mean(dim=1)[firsts].sort()
    order = firsts[order]
    for start in range(0, len(order), QUERY_CHUNK):
        rows = order[start : start + QUERY_CHUNK]
        stop = int(torch.searchsorted(brightness, brightness[start + len(rows) - 1] + _CLOSE))
        for columns in order[start:stop].split(BANK_CHUNK):
            a, b = (F.normalize(_centred(pixels[each].to(device))) for each in (rows, columns))
            i, j = (a @ b.T > _SAME_PICTURE).nonzero().cpu().T
            for these, those in zip(
                rows[i].split(BANK_CHUNK), columns[j].split(BANK_CHUNK), strict=True
            ):
                apart = torch.from_numpy(clusters[these.numpy()] != clusters[those.numpy()])
                these, those = these[apart], those[apart]
                close = (pixels[these] - pixels[those]).abs().mean(dim=1) < _CLOSE
                if close.any():
                    clusters = _joined(clusters, these[close].numpy(), those[close].numpy())
    return clusters


def _joined(groups: Ints, these: Ints, those: Ints) -> Ints:
    size = groups.max() + 1
    links = coo_array((np.ones(len(these)), (groups[these], groups[those])), (size, size))
    component = connected_components(links, directed=False)[1]
    return np.unique(component, return_index=True)[1][component][groups]


def _centred(pixels: Tensor) -> Tensor:
    """Each channel loses its mean, or any two faint pictures of one colour would correlate."""
    channels = pixels.unflatten(1, (-1, SIDE**2))
    return (channels - channels.mean(dim=2, keepdim=True)).flatten(1)
