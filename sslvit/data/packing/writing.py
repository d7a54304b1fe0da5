"""From a listing of files to shuffled shards and their index."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from joblib import delayed

from sslvit.data import contrast
from sslvit.data.images.files import read_file
from sslvit.data.images.raster import ValueRange
from sslvit.data.images.survey import MOST_IMAGES, Survey, survey
from sslvit.data.packing.listing import Listing
from sslvit.data.packing.notes import Notes
from sslvit.data.packing.shard_writer import ShardWriter
from sslvit.data.sources import index, parallel, tag_sets
from sslvit.errors import require
from sslvit.runtime.console import Progress

SHARD_BYTES = 256 << 20
SHARD_SAMPLES = 5000


@dataclass(frozen=True)
class Packed:
    classes: list[str]
    samples: int
    shards: int
    mean: Sequence[float]
    std: Sequence[float]
    survey: Survey

    @property
    def tags(self) -> list[str]:
        """Empty unless the labels are tags."""
        return sorted(tag_sets.tags_in(self.classes))


def survey_of(listing: Listing, value_range: ValueRange | None) -> Survey:
    def some_files() -> Iterator[bytes]:
        for entry in list(listing.entries(MOST_IMAGES)):
            with suppress(OSError):  # it is named when its turn comes
                yield read_file(listing.path_of(entry))

    return survey(some_files(), value_range)


def write(
    listing: Listing,
    writer: ShardWriter,
    found: Survey,
    notes: Notes,
    workers: int,
    shard_samples: int = SHARD_SAMPLES,
    **facts: Any,
) -> Packed:
    """`facts` go into the index."""
    parts = math.ceil(max(listing.count / shard_samples, listing.total_bytes / SHARD_BYTES))
    shards, moments = _write_shards(listing, writer, min(parts, listing.count), workers, notes)
    copies = ({"files": group} for group in listing.duplicates())
    notes.add("duplicates", copies, "Files with the same bytes, all kept")

    mean, std = (found.mean, found.std) if found.ranges else contrast.mean_and_std(moments)
    entries = [index.entry_of(shard, Path(shard.tar).name) for shard in shards]
    facts = {"mean": mean, "std": std, **facts, "survey": asdict(found)}
    index.write_index(listing.scratch.parent, entries, writer.classes, **facts)
    samples = sum(shard.samples for shard in shards)
    return Packed(writer.classes, samples, len(shards), mean, std, found)


def _write_shards(
    listing: Listing, writer: ShardWriter, parts: int, workers: int, notes: Notes
) -> tuple[list[index.Shard], np.ndarray]:
    folder = listing.scratch.parent
    shards: list[index.Shard] = []
    count, photos, moments = listing.count, 0, np.zeros((3, 2))
    unreadable, other_bands = dict[str, str](), dict[str, str]()
    (folder / index.TABLES).mkdir()
    jobs = (
        delayed(writer)(listing.scratch / f"{i}.tar", count * i // parts, files)
        for i, files in enumerate(listing.shuffled(parts))
    )
    with (
        parallel.in_processes(jobs, min(workers, parts)) as results,
        Progress("Packing", count) as progress,
    ):
        for part, (shard, written) in enumerate(results, 1):
            if shard.samples:
                Path(shard.table).replace(index.table_of(str(folder), len(shards)))
                tar = Path(shard.tar).replace(folder / f"shard-{len(shards):06d}.tar")
                shards.append(replace(shard, tar=str(tar)))
            photos, moments = photos + written.photos, moments + written.moments
            other_bands |= {name: f"{bands} bands" for name, bands in written.other_bands.items()}
            listing.note_hashes(written.hashes)
            unreadable |= written.unreadable
            progress.advance(count * part // parts - progress.done)
    notes.reasons("unreadable", unreadable, "Unreadable and left out")
    notes.reasons("other bands", other_bands, f"Packed, but without the usual {writer.bands} bands")
    require(shards, f"None of the {count:,} images in {listing.root} can be read.")
    return shards, moments / max(photos, 1)
