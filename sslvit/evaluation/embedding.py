"""A dataset's features, patches or thumbnails, computed once and then read from the cache."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import torch
from timm.data.transforms import MaybePILToTensor
from torch import Tensor
from torchvision.transforms import Compose, Resize

from sslvit.backbones.base import Backbone
from sslvit.data.images.decoder import Decoder
from sslvit.data.loading.order import Ints
from sslvit.data.sources import cache
from sslvit.data.sources.folder import Folder
from sslvit.data.sources.source import Source
from sslvit.data.sources.subset import Subset
from sslvit.errors import RunError, require
from sslvit.evaluation.features import Extracted, Extractor, Pass
from sslvit.evaluation.row_file import RowFile
from sslvit.runtime import distributed
from sslvit.runtime.console import say

_VERSION = 1  # of the cached rows. Raise it when the same model and file would give other ones.
_ROWS_AT_ONCE = 4096
_LIBRARIES = ("torch", "torchvision", "timm", "pillow")


class OnDisk(NamedTuple):
    values: RowFile
    samples: Ints  # those that could be read
    unreadable: list[str]


def features(
    backbone: Backbone, source: Source, extractor: Extractor, with_mean: bool = False
) -> Extracted:
    """The pooled features. Beside a class token, the mean patch is there for the asking."""

    def both(images: Tensor) -> Tensor:
        found = backbone(images)
        return torch.cat([found.pooled, found.patches.float().mean(dim=1)], dim=1)

    has_mean = backbone.spec.pool == "cls" and (with_mean or extractor.cached)
    kind = ["features", identity_of(backbone, extractor)]  # while its weights are still on the host
    work = extractor.through(backbone, source, both if has_mean else backbone.pooled)
    return _in_memory(work, source, extractor, kind, work.width if with_mean else backbone.dim)


def patches(backbone: Backbone, source: Source, extractor: Extractor, whole: bool) -> OnDisk:
    """Each row has the pooled features, then the patches [h, w, D]."""

    def both(images: Tensor) -> Tensor:
        found = backbone(images)
        return torch.cat([found.pooled, found.patches.flatten(1)], dim=1)

    kind = ["patches", whole, identity_of(backbone, extractor)]
    work = extractor.through(backbone, source, both, whole)
    require(work.width > backbone.dim, "This model shows no patch features, and this needs them.")
    return on_disk(work, source, extractor, kind)


def thumbnails(source: Source, decoder: Decoder, side: int, extractor: Extractor) -> Extracted:
    """Each whole image shrunk to a square of that side, from 0 to 255."""
    view = Compose([Resize((side, side)), MaybePILToTensor()])
    work = Pass(decoder, view, 256, lambda images: images.flatten(1), decoder.channels * side**2)
    return _in_memory(work, source, extractor, ["thumbnails"], work.width)


def on_disk(work: Pass, source: Source, extractor: Extractor, kind: object = None) -> OnDisk:
    """For rows that may not fit in memory. Only those of a `kind` are cached."""
    rows = _cached(work, source, extractor, kind) if kind else None
    rows = rows or RowFile.temporary(len(source), work.width)
    try:
        _fill(work, source, extractor, rows, lambda samples, values: rows[samples].write(values))
    except OSError as error:
        raise RunError(
            f"Could not keep {RowFile.size(len(source), work.width) / 1e9:.2g} GB of patch "
            f"features on disk: {error.strerror}. Free some space in {cache.home()} and the "
            "temporary folder (TMPDIR), or use a smaller image size."
        ) from None
    found = extractor.readable(rows.read(1), source)
    return OnDisk(rows[found.samples], found.samples, found.unreadable)


def _in_memory(
    work: Pass, source: Source, extractor: Extractor, kind: object, columns: int
) -> Extracted:
    rows, found = _cached(work, source, extractor, kind), torch.empty(len(source), columns)

    def keep(samples: Ints, values: Tensor) -> None:
        found[samples] = values[:, :columns]
        if rows:
            with suppress(OSError):  # a full disk costs only the next command's time
                rows[samples].write(values)

    known = _fill(work, source, extractor, rows, keep)
    if rows:
        for part in np.array_split(known, len(known) // _ROWS_AT_ONCE + 1):
            found[part] = rows[part].read(columns)
    return extractor.readable(found, source)


def _fill(
    work: Pass,
    source: Source,
    extractor: Extractor,
    rows: RowFile | None,
    keep: Callable[[Ints, Tensor], None],
) -> Ints:
    """Returns the samples that were there. All machines compute what any one's cache lacks."""
    lacking = torch.from_numpy(~rows.known() if rows else np.ones(len(source), bool)).int()
    if extractor.cached and extractor.world.num_processes > 1:
        distributed.meet()
        lacking = distributed.over_ranks(lacking.to(extractor.world.device), "max").cpu()
    missing = np.flatnonzero(lacking)
    if len(missing):
        extractor.run(work, Subset(source, missing), lambda part, x: keep(missing[part], x))
    elif not extractor.quiet:
        say(f"Reusing what the cache holds for {len(source):,} images of {source.name}.")
    return np.flatnonzero(lacking == 0)


def _cached(work: Pass, source: Source, extractor: Extractor, kind: object) -> RowFile | None:
    """One file serves a dataset and all of its parts, if the cache has room for that."""
    if not extractor.cached:
        return None
    places = np.arange(len(source))
    most = cache.largest_file() // RowFile.size(1, work.width)
    while isinstance(source, Subset) and len(source.whole) <= most:
        places, source = source.samples[places], source.whole
    libraries = [version(name) for name in _LIBRARIES]
    # A folder's fingerprint is only of names and sizes, which train and val may have in common.
    data = source.fingerprint(), str(source.root.resolve()) if isinstance(source, Folder) else None
    key = repr([_VERSION, libraries, kind, work.decoder, work.width, data])
    name, size = hashlib.sha256(key.encode()).hexdigest(), RowFile.size(len(source), work.width)
    file = cache.own_file(name, size)
    return RowFile(file, work.width, places, source.stamps(places.tolist())) if file else None


def identity_of(backbone: Backbone, extractor: Extractor) -> str:
    """All that its outputs depend on."""
    if not extractor.cached:
        return ""
    digest = hashlib.sha256()
    for tensor in backbone.state_dict().values():
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy())
    device = extractor.world.device.type
    return repr([digest.hexdigest(), backbone.spec, extractor.precision, device])
