"""Writes a listing of files as shuffled shards and their index."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sslvit.data import contrast, targets
from sslvit.data.images.raster import ValueRange
from sslvit.data.images.survey import MAX_SURVEY_IMAGES, Survey, survey
from sslvit.data.labels.notes import Notes
from sslvit.data.packing.listing import Entry, Listing, open_listing
from sslvit.data.packing.shard_writer import ShardWriter, read_entry
from sslvit.data.sources import index, parallel
from sslvit.data.sources.source import Source
from sslvit.data.targets import UNLABELLED
from sslvit.errors import require
from sslvit.runtime import hardware, storage
from sslvit.runtime.console import Progress

SHARD_BYTES = 256 << 20
SHARD_SAMPLES = 5000


@dataclass(frozen=True)
class Packed:
    """A summary of a packed dataset. `mean` and `std` are by band, with black 0 and white 1."""

    classes: list[str]
    samples: int
    shards: int
    mean: Sequence[float]
    std: Sequence[float]
    survey: Survey
    numbers: Sequence[str] = ()  # the names of any measurements

    @property
    def tags(self) -> list[str]:
        """The names of the tags, or an empty list if the labels are not tags."""
        return targets.tags_in(self.classes)


def survey_of(listing: Listing, value_range: ValueRange | None) -> Survey:
    def sampled_files() -> Iterator[bytes]:
        for entry in list(listing.entries(MAX_SURVEY_IMAGES)):
            with suppress(OSError):  # it is reported when it is packed
                yield read_entry(listing.root, entry)

    return survey(sampled_files(), value_range)


def write(
    listing: Listing,
    writer: ShardWriter,
    summary: Survey,
    notes: Notes,
    workers: int,
    shard_samples: int = SHARD_SAMPLES,
    **metadata: Any,
) -> Packed:
    """Write the shards and their index, which also stores `metadata`."""
    parts = math.ceil(max(listing.count / shard_samples, listing.total_bytes / SHARD_BYTES))
    shards, moments = _write_shards(listing, writer, min(parts, listing.count), workers, notes)
    copies = ({"files": group} for group in listing.duplicates())
    notes.add("duplicates", copies, "Files with the same bytes, all kept")

    mean, std = (summary.mean, summary.std) if summary.ranges else contrast.mean_and_std(moments)
    entries = [index.entry_of(shard, Path(shard.tar).name) for shard in shards]
    metadata = {"mean": mean, "std": std, **metadata, "survey": asdict(summary)}
    index.write_index(listing.scratch.parent, entries, writer.classes, **metadata)
    samples = sum(shard.samples for shard in shards)
    return Packed(writer.classes, samples, len(shards), mean, std, summary)


def _write_shards(
    listing: Listing, writer: ShardWriter, parts: int, workers: int, notes: Notes
) -> tuple[list[index.Shard], np.ndarray]:
    folder = listing.scratch.parent
    shards: list[index.Shard] = []
    count, photos, moments = listing.count, 0, np.zeros((3, 2))
    unreadable, other_bands = dict[str, str](), dict[str, str]()
    (folder / index.TABLES).mkdir()
    jobs = (
        partial(writer, listing.scratch / f"{i}.tar", count * i // parts, files)
        for i, files in enumerate(listing.shuffled(parts))
    )
    with (
        parallel.in_processes(jobs, min(workers, parts)) as results,
        Progress("Packing", count) as progress,
    ):
        for part, (shard, stats) in enumerate(results, 1):
            if shard.samples:
                Path(shard.table).replace(index.table_of(str(folder), len(shards)))
                tar = Path(shard.tar).replace(folder / f"shard-{len(shards):06d}.tar")
                shards.append(replace(shard, tar=str(tar)))
            photos, moments = photos + stats.photos, moments + stats.moments
            other_bands |= stats.other_bands
            listing.note_hashes(stats.hashes)
            unreadable |= stats.unreadable
            progress.advance(count * part // parts - progress.done)
    notes.reasons("unreadable", unreadable, "Unreadable and left out")
    notes.reasons("other bands", other_bands, f"Packed, but without the usual {writer.bands} bands")
    require(shards, f"None of the {count:,} images in {listing.root} can be read.")
    return shards, moments / max(photos, 1)


def copy_samples(
    source: Source, samples: Iterable[int], out: Path, scale_of: Survey | None = None
) -> Packed:
    """Pack those samples into `out`. Unreadable ones are left out, with a note.

    Args:
        scale_of: The survey of a training set, whose scale a validation set shares. Without it,
            the scale is measured on these samples alone.
    """
    chosen = sorted(map(int, samples))  # so that each shard is fetched once
    require(chosen, f"No image of {source.name} is left for {out.name}.")
    with storage.new_folder(out) as folder, open_listing(Path(source.name), folder) as listing:
        listing.add(_staged(source, chosen, listing.scratch))
        summary = survey_of(listing, source.value_range)
        if scale_of and scale_of.ranges and summary.ranges and scale_of.bands == summary.bands:
            summary = replace(summary, ranges=scale_of.ranges, mean=scale_of.mean, std=scale_of.std)
        writer = ShardWriter(
            listing.root,
            source.classes,
            summary.bands,
            several_files=True,
            verbatim=True,
            has_numbers=source.has_numbers,
        )
        notes = Notes(folder)
        return write(listing, writer, summary, notes, hardware.cores(), **source.reading_options())


def _staged(source: Source, samples: list[int], scratch: Path) -> Iterator[Entry]:
    keys, groups = source.unique_keys(), source.groups()
    measured = source.targets() if source.has_numbers else None
    with Progress("Copying", len(samples)) as progress:
        pairs = zip(source.iterate(samples), source.labels(samples), strict=True)
        for number, (data, label) in enumerate(pairs):
            sample, staged, mask = samples[number], scratch / f"image-{number}", None
            staged.write_bytes(data)
            if source.has_masks and label != UNLABELLED:
                mask = f"{scratch}/mask-{number}.png"
                Image.fromarray(next(source.masks([sample]))).save(mask)
            name = None if label == UNLABELLED else source.classes[label]
            if measured and measured.known[sample]:
                name = targets.encode_numbers(measured.names, measured.values[sample].tolist())
            group = groups[sample] if groups else None
            yield Entry(keys[sample], name, str(staged), None, group or None, mask)
            progress.advance(1)
