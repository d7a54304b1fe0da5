"""A dataset's features, patches or thumbnails, cached by the content of each image."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from timm.data.transforms import MaybePILToTensor
from torch import Tensor
from torchvision.transforms import Compose, Resize

from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import BackboneSpec
from sslvit.data.images.decoder import Decoder
from sslvit.data.loading.order import Ints
from sslvit.data.sources import cache
from sslvit.data.sources.hashes import content_id
from sslvit.data.sources.record_cache import KEY, Keys, RecordCache, first_occurrences, room_for
from sslvit.data.sources.records import Records
from sslvit.data.sources.source import Source, Subset
from sslvit.errors import RunError, require
from sslvit.features.extraction import Extracted, Extractor, Pass
from sslvit.features.row_file import VALUE_BYTES, RowFile, as_bytes, as_floats, temporary_file
from sslvit.runtime import distributed
from sslvit.runtime.console import say

_VERSION = 3  # of the cached rows. Raise it when the same model and file would give other ones.
_LIBRARIES = ("torch", "torchvision", "timm", "pillow", "imagecodecs", "tifffile")

Keep = Callable[[Ints, Tensor], None]  # takes some samples and their rows [n, width]


class OnDisk(NamedTuple):
    values: RowFile
    samples: Ints  # those that could be read
    unreadable: list[str]  # the keys of the others


def features(
    backbone: Backbone, source: Source, extractor: Extractor, with_mean: bool = False
) -> Extracted:
    """Return the pooled features. `with_mean` appends the mean patch to a class token."""
    spec, dim = backbone.spec, backbone.dim
    by_mean = extractor.cached and _pools_by_mean_patch(backbone)

    def token_and_mean(images: Tensor) -> Tensor:
        output = backbone(images)
        token = output.prefix[:, :1].flatten(1) if by_mean else output.pooled
        return torch.cat([token, output.patches.float().mean(dim=1)], dim=1)

    # One cached row serves both poolings.
    both = by_mean or (spec.pool == "cls" and (with_mean or extractor.cached))
    model = identity_of(backbone, extractor, replace(spec, pool="cls") if by_mean else spec)
    work = extractor.build_pass(backbone, source, token_and_mean if both else backbone.pooled)
    columns = slice(-dim, None) if by_mean else slice(None if with_mean else dim)
    return _in_memory(work, source, extractor, ["features", model], columns, extractor.quiet)


def with_middle(backbone: Backbone, source: Source, extractor: Extractor) -> Extracted:
    """Return the mean patches of any middle blocks and of the last, then the pooled features."""

    def rows(images: Tensor) -> Tensor:
        found, output = backbone.with_middle(images)
        if backbone.spec.pool != "cls":
            return found
        middle, token = found.tensor_split([-backbone.dim], dim=1)
        return torch.cat([middle, output.patches.float().mean(dim=1), token], dim=1)

    kind = ["with middle", identity_of(backbone, extractor)]
    work = extractor.build_pass(backbone, source, rows)
    return _in_memory(work, source, extractor, kind, slice(None), extractor.quiet)


def patches(backbone: Backbone, source: Source, extractor: Extractor, whole: bool) -> OnDisk:
    """Return rows of the pooled features, then the patches [h, w, D]. `whole` crops nothing."""

    def both(images: Tensor) -> Tensor:
        output = backbone(images)
        return torch.cat([output.pooled, output.patches.flatten(1)], dim=1)

    kind = ["patches", whole, identity_of(backbone, extractor)]
    work = extractor.build_pass(backbone, source, both, whole)
    require(work.width > backbone.dim, "This model shows no patch features, and this needs them.")
    return on_disk(work, source, extractor, kind)


def thumbnails(source: Source, decoder: Decoder, side: int, extractor: Extractor) -> Extracted:
    """Return each whole image shrunk to a square of that side, from 0 to 255."""
    view = Compose([Resize((side, side)), MaybePILToTensor()])
    work = Pass(decoder, view, 256, lambda images: images.flatten(1), decoder.channels * side**2)
    return _in_memory(work, source, extractor, ["thumbnails", side], slice(None), quiet=True)


def on_disk(work: Pass, source: Source, extractor: Extractor, kind: object = None) -> OnDisk:
    """Return rows on disk, cached only if `kind` names what `work.view` and `work.run` do."""
    rows = _look_up(work, source, extractor, kind, lambda samples, values: None, extractor.quiet)
    first_column = torch.zeros(len(source), 1)  # NaN marks an unreadable image
    spare = functools.cache(temporary_file)  # for what the cache does not take

    def keep(samples: Ints, values: Tensor) -> None:
        first_column[samples] = values[:, :1]
        if rows.store(samples, values):
            return
        try:
            rows.records.place(samples, spare(), samples)
            rows.records[samples].write(as_bytes(values))
        except OSError as error:
            raise RunError(
                f"Could not keep {room_needed(len(source), work.width) / 1e9:.2g} GB of features "
                f"in the cache {cache.home()} or the temporary folder: {error.strerror}. Free "
                "some space, move SSLVIT_CACHE or TMPDIR, or use a smaller image size."
            ) from None

    rows.compute(work, source, extractor, keep)
    readable = extractor.readable(first_column[rows.originals], source)
    values = RowFile(rows.records[rows.originals[readable.samples]])
    return OnDisk(values, readable.samples, readable.unreadable)


def identity_of(backbone: Backbone, extractor: Extractor, spec: BackboneSpec | None = None) -> str:
    """Describe all that the outputs depend on, with any other `spec` in place of the model's."""
    if not extractor.cached:
        return ""
    digest, spec = hashlib.sha256(), spec or backbone.spec
    for tensor in backbone.state_dict().values():  # quickest while the weights are on the host
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy())
    device, spec = extractor.world.device.type, spec.seen_whole() if extractor.whole else spec
    return repr([digest.hexdigest(), spec, extractor.precision, extractor.zero_nonfinite, device])


def room_needed(images: int, width: int) -> int:
    """Return the bytes that rows of that width take in the cache."""
    return room_for(images, VALUE_BYTES * width)


def _pools_by_mean_patch(backbone: Backbone) -> bool:
    """Return whether it pools by the mean of its patches, where it could take a class token."""
    chosen = backbone.spec.pool == "mean" and "cls" in backbone.pools
    return chosen and not getattr(backbone.net, "pool_include_prefix", False)


def _in_memory(
    work: Pass, source: Source, extractor: Extractor, kind: object, columns: slice, quiet: bool
) -> Extracted:
    """Return those `columns` of every row. `quiet` silences the report of what was cached."""
    outputs = torch.empty(len(source), len(range(work.width)[columns]))

    def keep(samples: Ints, values: Tensor) -> None:
        outputs[samples] = values[:, columns]

    def keep_and_store(samples: Ints, values: Tensor) -> None:
        keep(samples, values)
        rows.store(samples, values)  # a failure costs only the next command's time

    rows = _look_up(work, source, extractor, kind, keep, quiet)
    with closing(rows.records):
        rows.compute(work, source, extractor, keep_and_store)
    for copies in rows.records.chunks(np.flatnonzero(rows.originals != np.arange(len(source)))):
        outputs[copies] = outputs[rows.originals[copies]]
    return extractor.readable(outputs, source)


@dataclass(frozen=True)
class _Rows:
    """A dataset's rows in the cache, and those that are still to be computed."""

    records: Records
    originals: Ints  # for each sample, the first one with the same bytes, whose row it takes
    missing: Ints  # originals that must be embedded
    ids: Keys | None = None  # of all samples, if the cache is used

    def compute(self, work: Pass, source: Source, extractor: Extractor, keep: Keep) -> None:
        """Embed the missing samples, and give their rows to `keep`."""
        missing, ids = self.missing, self.ids
        if len(missing):
            part = Subset(source, missing) if ids is None else _Verified(source, missing, ids)
            extractor.run(work, part, lambda done, values: keep(missing[done], values))

    def store(self, samples: Ints, values: Tensor) -> bool:
        """Put the rows in the cache, and return whether it took them."""
        # An unreadable image is not cached, since the next command may be able to read it.
        readable = ~values[:, 0].isnan()
        return self.records.try_write(samples[readable.numpy()], as_bytes(values[readable]))


def _look_up(
    work: Pass, source: Source, extractor: Extractor, kind: object, keep: Keep, quiet: bool
) -> _Rows:
    """Give the cached rows to `keep`, and reserve room for the rest. Every rank must call it."""
    size, everything = VALUE_BYTES * work.width, np.arange(len(source))
    wanted = kind is not None and extractor.cached
    if not wanted or distributed.any_rank(room_for(len(source), size) > cache.largest_file()):
        return _Rows(Records.unplaced(size, everything.astype(np.uint32)), everything, everything)

    ids = _sample_ids(source, extractor)
    libraries = [version(name) for name in _LIBRARIES]
    cached = RecordCache(repr([_VERSION, libraries, kind, work.decoder]), size, ".features")
    records, known = cached.find(ids, lambda samples, values: keep(samples, as_floats(values)))
    originals = first_occurrences(ids)
    # All machines compute what any one's cache lacks.
    lacking = _sum_over_ranks((~known[originals]).astype(np.int64), extractor) > 0
    cached.reserve(ids, records)
    if not (quiet or lacking.all()):
        say(
            f"Reusing the cached features of {(~lacking).sum():,} images in {source.name}, "
            f"and embedding {f'{lacking.sum():,} more' if lacking.any() else 'none'}."
        )
    return _Rows(records, originals, np.flatnonzero(lacking & (originals == everything)), ids)


def _sample_ids(source: Source, extractor: Extractor) -> Keys:
    """Return every sample's id. The ranks share the reading."""
    world, ids = extractor.world, np.zeros(len(source), KEY)
    mine = np.array_split(np.arange(len(source)), world.num_processes)[world.process_index]
    ids[mine] = source.sample_ids(mine)
    return _sum_over_ranks(ids.view(np.int64), extractor).view(KEY)


def _sum_over_ranks(numbers: NDArray[np.int64], extractor: Extractor) -> NDArray[np.int64]:
    if extractor.world.num_processes == 1:
        return numbers
    distributed.wait_for_data()
    ours = torch.from_numpy(numbers).to(extractor.world.device)
    return distributed.all_reduce(ours, "sum").cpu().numpy()


class _Verified(Subset):
    """Samples that count as unreadable once their bytes are not those of their ids.

    A file that changes during the pass would otherwise be cached as the image that it was.
    """

    def __init__(self, whole: Source, samples: Ints, ids: Keys) -> None:
        super().__init__(whole, samples)
        self._ids = ids[samples]

    def iterate(self, samples: Sequence[int]) -> Iterator[bytes]:
        for sample, data in zip(samples, super().iterate(samples), strict=True):
            same = content_id(data) == self._ids[sample : sample + 1].tobytes()
            yield data if same else b""
