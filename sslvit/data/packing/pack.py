"""Turns images, large scenes or Parquet files into shuffled WebDataset shards and their index."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sslvit.data import contrast
from sslvit.data.images.files import extension, is_image_file, known_extensions
from sslvit.data.packing import parquet, writing
from sslvit.data.packing.label_file import apply_labels
from sslvit.data.packing.listing import Entry, Listing, open_listing
from sslvit.data.packing.notes import Notes
from sslvit.data.packing.shard_writer import ShardWriter
from sslvit.data.packing.tiles import Tiler
from sslvit.data.sources.review import review, warn_if_several_splits
from sslvit.errors import require
from sslvit.runtime import hardware, storage
from sslvit.runtime.console import Progress, warn

MAX_TILE = 4096  # pixels


def pack(
    src: str | Path,
    out: str | Path,
    *,
    labels: str | Path | None = None,
    file_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    multi_label: bool = False,
    masks: str | Path | None = None,
    ignore_label: int | str | None = None,
    max_side: int | None = None,
    value_range: Sequence[float] | None = None,
    bands: Sequence[int] | None = None,
    tile: int | None = None,
    shard_samples: int = writing.SHARD_SAMPLES,
) -> writing.Packed:
    """Packs the images in `src` into the new folder `out`, as `sslvit pack` does."""
    src, out = Path(src).expanduser(), Path(out).expanduser()
    labels, masks = (Path(path).expanduser() if path else None for path in (labels, masks))
    value_range = None if value_range is None else tuple(value_range)
    require(src.exists(), f"{src} does not exist. Give the folder that holds your images.")
    require(max_side is None or max_side > 0, "--max-side must be at least 1.")
    require(tile is None or 0 < tile <= MAX_TILE, f"--tile must be from 1 to {MAX_TILE:,}.")
    require(
        value_range is None or -math.inf < value_range[0] < value_range[1] < math.inf,
        "--value-range takes the value of black, then the higher one of white.",
    )
    root = src if src.is_dir() else src.parent
    with storage.new_folder(out) as folder, open_listing(root, folder) as listing:
        notes = Notes(folder)
        _list(listing, src, labels, label_column)
        _label(listing, labels, label_column, notes)
        several_files = listing.count > 1
        if tile:
            _cut_into_tiles(listing, Tiler(tile, listing.scratch, several_files), notes)
        elif max_side is None:
            _warn_if_no_room(listing.total_bytes, folder, out)
        found = replace(writing.survey_of(listing, value_range), frames=1)  # each is a sample now
        found.check_bands(bands, str(src))

        classes = listing.classes()
        packed = writing.write(
            listing,
            ShardWriter(root.resolve(), classes, found.bands, max_side, several_files),
            found,
            notes,
            # Tiles only have to be copied, which is not worth a worker's memory.
            workers=1 if tile else hardware.cores(),
            shard_samples=shard_samples,
            value_range=value_range,
            max_side=max_side,
            bands=bands,
            has_masks=bool(masks),
        )
        contrast.warn_if_washed_out(str(src), packed.mean, packed.std)
    return packed


def _list(listing: Listing, src: Path, labels: Path | None, column: str | None) -> None:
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
        folder = listing.scratch / f"parquet-{number}"
        listing.add(parquet.unpack(listing.root / name, name, folder, None if labels else column))

    others = sorted(set(listing.others) - set(tables))
    subfolders = [] if labels or tables else listing.classes()
    review(str(src), listing.names("SELECT name FROM files"), others, subfolders)
    kinds = ", ".join(sorted(known_extensions()))
    require(listing.count, f"No images in {src}. sslvit reads {kinds}, and packs parquet.")


def _label(listing: Listing, labels: Path | None, column: str | None, notes: Notes) -> None:
    if labels:
        rows = apply_labels(listing, labels, column)
        notes.files("row without a file", rows, f"Rows of {labels} that name no image")
    if listing.classes():
        where = f"no label in {labels}" if labels else "no class subfolder"
        title = f"Images with {where}, packed without a label"
        notes.files("unlabelled", listing.unlabelled(), title)


def _cut_into_tiles(listing: Listing, tiler: Tiler, notes: Notes) -> None:
    scenes = listing.take_all()
    with Progress("Tiling", len(scenes)) as progress:
        for scene in scenes:
            listing.add(tiler.tiles(scene, listing.path_of(scene)))
            progress.advance(1)
    notes.reasons("unreadable", tiler.unreadable, "Unreadable, and left out from the fault on")
    empty = {name: f"{count:,} tiles" for name, count in tiler.empty.items()}
    notes.reasons("empty tiles", empty, "Empty tiles, left out")
    require(listing.count, f"No tile of {listing.root} holds anything.")


def _warn_if_no_room(needed: float, folder: Path, out: Path) -> None:
    """No refusal, because some disks compress, and some misreport their room."""
    free = shutil.disk_usage(folder).free
    if needed > free:
        warn(
            f"The images take {needed / 1e9:,.1f} GB, and the disk of {out} has {free / 1e9:,.1f} "
            "GB free. Free some space, choose another place or give --max-side."
        )
