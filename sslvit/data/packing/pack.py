"""Turns images, large scenes or Parquet files into shuffled WebDataset shards and their index."""

import itertools
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from joblib import delayed

from sslvit.data import contrast
from sslvit.data.images.files import extension, is_image_file, known_extensions, read_file
from sslvit.data.images.raster import ValueRange
from sslvit.data.images.survey import MOST_IMAGES, Survey, survey
from sslvit.data.packing import parquet
from sslvit.data.packing.label_file import apply_labels
from sslvit.data.packing.listing import Entry, Listing, open_listing
from sslvit.data.packing.shard_writer import ShardWriter
from sslvit.data.packing.tiles import Tiler
from sslvit.data.sources import index, parallel
from sslvit.data.sources.review import review, warn_if_several_splits
from sslvit.errors import require
from sslvit.runtime import hardware, storage
from sslvit.runtime.console import Progress, warn

SHARD_BYTES = 256 << 20
SHARD_SAMPLES = 5000
MAX_TILE = 4096  # pixels
NOTES = "notes.jsonl"


@dataclass(frozen=True)
class Packed:
    classes: list[str]
    samples: int
    shards: int
    mean: Sequence[float]
    std: Sequence[float]
    survey: Survey


def pack(
    src: Path,
    out: Path,
    labels: Path | None = None,
    label_column: str | None = None,
    max_side: int | None = None,
    value_range: ValueRange | None = None,
    bands: tuple[int, ...] | None = None,
    tile: int | None = None,
    shard_samples: int = SHARD_SAMPLES,
) -> Packed:
    require(src.exists(), f"{src} does not exist. Give the folder that holds your images.")
    require(max_side is None or max_side > 0, "--max-side must be at least 1.")
    require(tile is None or 0 < tile <= MAX_TILE, f"--tile must be from 1 to {MAX_TILE:,}.")
    require(
        value_range is None or -math.inf < value_range[0] < value_range[1] < math.inf,
        "--value-range takes the value of black, then the higher one of white.",
    )
    with storage.new_folder(out) as folder, (folder / NOTES).open("w", encoding="utf-8") as notes:
        # A name of its own, so that workers left over from a killed pack cannot write into it.
        scratch = folder / f"writing-{os.getpid()}"
        scratch.mkdir()
        with open_listing(src if src.is_dir() else src.parent, scratch) as listing:
            _list(listing, src, scratch, labels, label_column)
            _label(listing, labels, label_column, notes)
            if tile:
                _cut_into_tiles(listing, Tiler(tile, scratch), notes)
            elif max_side is None:
                _warn_if_no_room(listing.total_bytes, folder, out)
            found = survey(_some_files(listing), value_range)
            found.check_bands(bands, str(src))

            writer = ShardWriter(listing.root.resolve(), listing.classes(), found.bands, max_side)
            parts = math.ceil(max(listing.count / shard_samples, listing.total_bytes / SHARD_BYTES))
            # Tiles only have to be copied, which is not worth a worker's memory.
            parts, workers = min(parts, listing.count), 1 if tile else hardware.cores()
            shards, moments = _write(listing, writer, parts, workers, scratch, notes)
            copies = ({"files": group} for group in listing.duplicates())
            _note(notes, "duplicates", copies, "Files with the same bytes, all kept")
        shutil.rmtree(scratch)

        mean, std = (found.mean, found.std) if found.ranges else contrast.mean_and_std(moments)
        contrast.warn_if_washed_out(str(src), mean, std)
        facts = {"mean": mean, "std": std, "value_range": value_range, "max_side": max_side}
        found = replace(found, frames=1)  # each is a sample now
        entries = [index.entry_of(shard, Path(shard.tar).name) for shard in shards]
        index.write_index(
            folder, entries, writer.classes, **facts, bands=bands, survey=asdict(found)
        )
    samples = sum(shard.samples for shard in shards)
    return Packed(writer.classes, samples, len(shards), mean, std, found)


def _list(
    listing: Listing, src: Path, scratch: Path, labels: Path | None, column: str | None
) -> None:
    """The images of a folder, of Parquet files, or one large image."""
    if src.is_dir():
        listing.add_folder()
    elif is_image_file(str(src)):
        listing.add([Entry(src.name)])
    else:
        listing.others.append(src.name)
    tables = sorted(name for name in listing.others if extension(name) == "parquet")
    tables = [] if listing.count else tables  # beside images, they hold something else
    require(labels or tables or not column, "--label-column needs --labels FILE.csv.")
    warn_if_several_splits(str(src), tables)
    for number, name in enumerate(tables):
        folder = scratch / f"parquet-{number}"
        listing.add(parquet.unpack(listing.root / name, name, folder, None if labels else column))

    others = sorted(set(listing.others) - set(tables))
    subfolders = [] if labels or tables else listing.classes()
    review(str(src), listing.names("SELECT name FROM files"), others, subfolders)
    kinds = ", ".join(sorted(known_extensions()))
    require(listing.count, f"No images in {src}. sslvit reads {kinds}, and packs parquet.")


def _cut_into_tiles(listing: Listing, tiler: Tiler, notes: IO[str]) -> None:
    scenes = listing.take_all()
    with Progress("Tiling", len(scenes)) as progress:
        for scene in scenes:
            listing.add(tiler.tiles(scene, listing.path_of(scene)))
            progress.advance(1)
    unreadable = ({"file": name, "why": why} for name, why in tiler.unreadable.items())
    _note(notes, "unreadable", unreadable, "Unreadable, and left out from the fault on")
    empty = ({"file": name, "why": f"{count:,} tiles"} for name, count in tiler.empty.items())
    _note(notes, "empty tiles", empty, "Empty tiles, left out")
    require(listing.count, f"No tile of {listing.root} holds anything.")


def _some_files(listing: Listing) -> Iterator[bytes]:
    for entry in list(listing.entries(MOST_IMAGES)):
        with suppress(OSError):  # it is named when its turn comes
            yield read_file(listing.path_of(entry))


def _warn_if_no_room(needed: float, folder: Path, out: Path) -> None:
    """No refusal, because some disks compress, and some misreport their room."""
    free = shutil.disk_usage(folder).free
    if needed > free:
        warn(
            f"The images take {needed / 1e9:,.1f} GB, and the disk of {out} has {free / 1e9:,.1f} "
            "GB free. Free some space, choose another place or give --max-side."
        )


def _label(listing: Listing, labels: Path | None, column: str | None, notes: IO[str]) -> None:
    if labels:
        rows = ({"file": cell} for cell in apply_labels(listing, labels, column))
        _note(notes, "row without a file", rows, f"Rows of {labels} that name no image")
    if listing.classes():
        where = f"no label in {labels}" if labels else "no class subfolder"
        loose = ({"file": name} for name in listing.unlabelled())
        _note(notes, "unlabelled", loose, f"Images with {where}, packed without a label")


def _write(
    listing: Listing, writer: ShardWriter, parts: int, workers: int, scratch: Path, notes: IO[str]
) -> tuple[list[index.Shard], np.ndarray]:
    folder = scratch.parent
    shards: list[index.Shard] = []
    count, photos, moments = listing.count, 0, np.zeros((3, 2))
    unreadable, other_bands = [], []
    (folder / index.TABLES).mkdir()
    jobs = (
        delayed(writer)(scratch / f"{i}.tar", count * i // parts, files)
        for i, files in enumerate(listing.shuffled(parts))
    )
    with (
        parallel.in_processes(jobs, min(workers, parts)) as results,
        Progress("Packing", listing.count) as progress,
    ):
        for part, (shard, written) in enumerate(results, 1):
            if shard.samples:
                Path(shard.table).replace(index.table_of(str(folder), len(shards)))
                tar = Path(shard.tar).replace(folder / f"shard-{len(shards):06d}.tar")
                shards.append(replace(shard, tar=str(tar)))
            photos, moments = photos + written.photos, moments + written.moments
            other_bands += [
                {"file": n, "why": f"{k} bands"} for n, k in written.other_bands.items()
            ]
            listing.note_hashes(written.hashes)
            unreadable += [{"file": name, "why": why} for name, why in written.unreadable.items()]
            progress.advance(count * part // parts - progress.done)
    _note(notes, "unreadable", unreadable, "Unreadable and left out")
    _note(notes, "other bands", other_bands, f"Packed, but without the usual {writer.bands} bands")
    require(shards, f"None of the {listing.count:,} images in {listing.root} can be read.")
    return shards, moments / max(photos, 1)


def _note(notes: IO[str], kind: str, cases: Iterable[dict[str, Any]], title: str) -> None:
    """Lists every case in the notes, and the first few in a warning."""
    shown = []
    count = 0
    for count, case in enumerate(cases, 1):
        notes.write(json.dumps({"kind": kind} | case) + "\n")
        if count <= 5:
            name = case.get("file") or " = ".join(itertools.islice(case["files"], 3))
            shown.append(f"{name} ({case['why']})" if "why" in case else name)
    if count:
        rest = f" and {count - 5:,} more, listed in the packed folder's {NOTES}"
        warn(f"{title}: {', '.join(shown)}{rest if count > 5 else ''}.")
