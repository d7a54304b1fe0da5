"""Some samples of any DATA, as a packed dataset of their own."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from PIL import Image

from sslvit.data.images.survey import Survey
from sslvit.data.packing import writing
from sslvit.data.packing.listing import Entry, open_listing
from sslvit.data.packing.notes import Notes
from sslvit.data.packing.shard_writer import ShardWriter
from sslvit.data.sources.source import UNLABELLED, Source
from sslvit.errors import require
from sslvit.runtime import hardware, storage
from sslvit.runtime.console import Progress


def copy_samples(
    source: Source, samples: Iterable[int], out: Path, scale_of: Survey | None = None
) -> writing.Packed:
    """Pack those samples into `out`. Unreadable ones are left out, with a note.

    Args:
        scale_of: The survey of a training set, whose scale a validation set shares. Without it,
            the scale is measured on these samples alone.
    """
    chosen = sorted(map(int, samples))  # so that each shard is fetched once
    require(chosen, f"No image of {source.name} is left for {out.name}.")
    with storage.new_folder(out) as folder, open_listing(Path(source.name), folder) as listing:
        listing.add(_staged(source, chosen, listing.scratch))
        found = writing.survey_of(listing, source.value_range)
        if scale_of and scale_of.ranges and found.ranges and scale_of.bands == found.bands:
            found = replace(found, ranges=scale_of.ranges, mean=scale_of.mean, std=scale_of.std)
        writer = ShardWriter(listing.root, source.classes, found.bands, verbatim=True)
        notes = Notes(folder)
        return writing.write(listing, writer, found, notes, hardware.cores(), **source.facts())


def _staged(source: Source, samples: list[int], scratch: Path) -> Iterator[Entry]:
    keys, groups = source.unique_keys(), source.groups()
    with Progress("Copying", len(samples)) as progress:
        for number, (data, label) in enumerate(source.iterate(samples)):
            sample, staged, mask = samples[number], scratch / f"image-{number}", None
            staged.write_bytes(data)
            if source.has_masks and label != UNLABELLED:
                mask = f"{scratch}/mask-{number}.png"
                Image.fromarray(next(source.masks([sample]))).save(mask)
            name = None if label == UNLABELLED else source.classes[label]
            group = groups[sample] if groups else None
            yield Entry(keys[sample], name, str(staged), None, group or None, mask)
            progress.advance(1)
