"""Turns images, large scenes or Parquet files into shuffled WebDataset shards and their index."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sslvit.data import contrast
from sslvit.data.images.files import extension, is_image_file, known_extensions
from sslvit.data.packing import masking, parquet, writing
from sslvit.data.packing.listing import Entry, Listing, open_listing
from sslvit.data.packing.notes import Notes
from sslvit.data.packing.shard_writer import ShardWriter
from sslvit.data.packing.tables import labelling
from sslvit.data.packing.tables.columns import Asked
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
    multi_label: bool | None = None,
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
    require(labels is None or labels.is_file(), f"{labels} is no file. Give --labels a table.")
    require(labels or file_column is None, "--file-column needs --labels FILE.")
    require(masks or ignore_label is None, "--ignore-label needs --masks DIR.")
    if masks:
        require(masks.is_dir(), f"{masks} is no folder. Give --masks the folder of the masks.")
        require(
            masks.resolve() != src.resolve(),
            f"{src} is given for both images and masks. Move the masks to a folder of their own.",
        )
        require(
            label_column in (None, "none") and not multi_label,
            "With --masks, the masks are the labels. Leave out --label-column and --multi-label.",
        )
    asked = Asked(file_column, "none" if masks else label_column, group_column, multi_label)
    root = src if src.is_dir() else src.parent
    with storage.new_folder(out) as folder, open_listing(root, folder) as listing:
        notes = Notes(folder)
        parquets = _list(listing, src, masks, has_table=bool(labels))
        require(
            labels or parquets or not (label_column or group_column or multi_label),
            "--label-column, --group-column and --multi-label need --labels FILE.",
        )
        if parquets:
            parquet.add_rows(listing, parquets, None if labels else asked, notes)
        kinds = ", ".join(sorted(known_extensions()))
        require(listing.count, f"No images in {src}. sslvit reads {kinds}, and packs parquet.")
        if masks:
            listing.fill("class", {})  # subfolders are no classes then
        labelled_by = src if parquets else None
        if labels and labelling.from_file(listing, labels, asked, notes):
            labelled_by = labels
        if masks:
            classes = masking.add_masks(listing, masks, ignore_label, notes)
        else:
            classes = _classes(listing, labelled_by, notes)
        several_files = listing.count > 1
        if tile:
            _cut_into_tiles(listing, Tiler(tile, listing.scratch, several_files), notes)
        elif max_side is None:
            _warn_if_no_room(listing.total_bytes, folder, out)
        found = replace(writing.survey_of(listing, value_range), frames=1)  # each is a sample now
        found.check_bands(bands, str(src))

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


def _list(listing: Listing, src: Path, masks: Path | None, has_table: bool) -> list[str]:
    """The images of a folder, or one large image. Returns the Parquet files that stand for them."""
    if src.is_dir():
        listing.add_folder(skipped=masks)
    elif is_image_file(str(src)):
        listing.add([Entry(src.name)])
    else:
        listing.others.append(src.name)
    tables = sorted(name for name in listing.others if extension(name) == "parquet")
    tables = [] if listing.count else tables  # beside images, they hold something else
    warn_if_several_splits(str(src), tables)
    others = sorted(name for name in listing.others if extension(name) != "parquet")
    subfolders = [] if has_table or masks else listing.classes()
    review(str(src), listing.names("SELECT name FROM files"), others, subfolders)
    return tables


def _classes(listing: Listing, source: Path | None, notes: Notes) -> list[str]:
    """`source` is the table that gave them, if one did."""
    classes = listing.classes()
    if classes:
        where = f"no label in {source}" if source else "no class subfolder"
        title = f"Images with {where}, packed without a label"
        notes.files("unlabelled", listing.without("class"), title)
    by_number = source and all(name.isdecimal() for name in classes)
    return sorted(classes, key=int) if by_number else classes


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
