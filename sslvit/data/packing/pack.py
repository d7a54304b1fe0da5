"""Turns images, large scenes or Parquet files into shuffled WebDataset shards and their index."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sslvit.data import contrast
from sslvit.data.images.files import extension, is_image_file, known_extensions
from sslvit.data.labels.notes import Notes
from sslvit.data.labels.options import LabelOptions
from sslvit.data.labels.tables import labelling
from sslvit.data.labels.tables.finder import Finder
from sslvit.data.labels.tables.labelling import TableLabels
from sslvit.data.packing import parquet, writing
from sslvit.data.packing.listing import Entry, Listing, open_listing
from sslvit.data.packing.masks import add_masks
from sslvit.data.packing.shard_writer import ShardWriter
from sslvit.data.packing.tiles import Tiler
from sslvit.data.sources import masks_beside
from sslvit.data.sources.folder import (
    are_splits,
    metadata_in,
    splits_message,
    warn_about_layout,
    warn_if_several_splits,
)
from sslvit.data.targets import Targets, sort_classes
from sslvit.errors import InputError, require, some_of
from sslvit.runtime import hardware, storage
from sslvit.runtime.console import Progress, warn

MAX_TILE = 4096  # pixels
_ARCHIVES = "zip", "7z", "rar", "tar", "gz", "tgz", "xz", "bz2"


def pack(
    src: str | Path,
    out: str | Path,
    *,
    labels: str | Path | list[str | Path] | None = None,
    task: str | None = None,
    file_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    multi_label: bool | None = None,
    masks: str | Path | list[str | Path] | None = None,
    ignore_label: int | str | None = None,
    mask_orientation: str | None = None,
    max_side: int | None = None,
    value_range: Sequence[float] | None = None,
    bands: Sequence[int] | None = None,
    tile: int | None = None,
    shard_samples: int = writing.SHARD_SAMPLES,
) -> writing.Packed:
    """Pack images into shuffled WebDataset shards, as `sslvit pack` does, and return a summary.

    Args:
        src: A folder of images (its subfolders are the classes) or of Parquet files; or one file.
        out: A new folder for the shards. It appears only when the dataset is complete.
        labels: A table of file names and labels, in place of the subfolders; or several.
        task: "class", "tags", "regression" or "segmentation", where the labels do not tell.
        file_column: The table's column of file names, by title or number from 1. None infers it.
        label_column: The column of labels; "a,b,c" or "a:c" for several; or "none".
        group_column: The column of the patient, slide or scene, which splits keep whole; or "none".
        multi_label: True for several tags an image, False for one class. None infers it.
        masks: A folder of segmentation masks, matched to the images by file stem; or a COCO file.
        ignore_label: The value or "#rrggbb" colour in the masks that is neither trained nor scored.
        mask_orientation: "upright", or "stored" if masks were drawn before a photo's EXIF rotation.
        max_side: Shrink images whose longer side exceeds this many pixels.
        value_range: Black and white in files past 8 bits, such as (0, 4095). None measures them.
        bands: The bands that models use by default, in order, from 1. All bands are stored.
        tile: Cut each image into tiles of this side, at most 4,096 pixels, and drop empty ones.
        shard_samples: The most files or tiles in one shard. Shards also stop at about 256 MB.
    """
    src, out = Path(src).expanduser(), Path(out).expanduser()
    given: Any = {
        "labels": labels, "masks": masks, "task": task, "file_column": file_column,
        "label_column": label_column, "group_column": group_column, "multi_label": multi_label,
        "ignore_label": ignore_label, "mask_orientation": mask_orientation,
    }  # fmt: skip
    flags = LabelOptions(**given).checked(may_hold_masks=True)
    value_range = None if value_range is None else tuple(value_range)
    require(src.exists(), f"{src} does not exist. Give the folder that holds your images.")
    require(max_side is None or max_side > 0, "--max-side must be at least 1.")
    require(shard_samples > 0, "shard_samples must be at least 1.")
    require(tile is None or 0 < tile <= MAX_TILE, f"--tile must be from 1 to {MAX_TILE:,}.")
    require(
        value_range is None
        or (len(value_range) == 2 and -math.inf < value_range[0] < value_range[1] < math.inf),
        "--value-range takes the value of black, then the higher one of white.",
    )
    require(
        src.is_dir() or extension(src.name) not in _ARCHIVES,
        f"{src} is an archive. Unpack it, and give the folder.",
    )
    root = src if src.is_dir() else src.parent
    with storage.new_folder(out) as folder, open_listing(root, folder) as listing:
        notes = Notes(folder)
        table = _list_images(listing, src, flags, notes)
        has_masks = bool(masks or listing.masks())
        if table and table.groups:
            listing.fill("group_name", table.groups)
            notes.files("ungrouped", listing.without("group_name"), "Images without a group")
        if has_masks:
            classes, measured = add_masks(listing, flags, notes), list[str]()
        else:
            classes, measured = _label_images(listing, table, flags, notes)
        several_files = listing.count > 1
        if tile:
            _cut_into_tiles(listing, Tiler(tile, listing.scratch, several_files), notes)
        elif max_side is None:
            _warn_if_no_room(listing.total_bytes, folder, out)
        survey = replace(writing.survey_of(listing, value_range), frames=1)  # frames become samples
        survey.check_bands(bands, str(src))

        packed = writing.write(
            listing,
            ShardWriter(
                root.resolve(),
                classes,
                survey.bands,
                max_side,
                several_files,
                has_numbers=bool(measured),
            ),
            survey,
            notes,
            # Tiles only have to be copied, which is not worth a worker's memory.
            workers=1 if tile else hardware.cores(),
            shard_samples=shard_samples,
            value_range=value_range,
            max_side=max_side,
            bands=bands,
            has_masks=has_masks,
            has_numbers=bool(measured),
        )
        contrast.warn_if_washed_out(str(src), packed.mean, packed.std)
    return replace(packed, numbers=measured)


def _list_images(
    listing: Listing, src: Path, flags: LabelOptions, notes: Notes
) -> TableLabels | None:
    """List the images in `src` or in its Parquet files, and return what any table says of them."""
    if src.is_dir():
        beside = listing.add_folder(skipped=flags.mask_paths)
        if not any(path.samefile(src) for path in flags.mask_paths):
            masks_beside.say_left_out(str(src), beside)
    elif is_image_file(str(src)):
        listing.add([Entry(src.name)])
    else:
        listing.others.append(src.name)
    parquets = sorted(name for name in listing.others if extension(name) == "parquet")
    parquets = [] if listing.count else parquets  # beside images, they hold something else
    warn_if_several_splits(str(src), parquets)
    others = sorted(name for name in listing.others if extension(name) != "parquet")
    archives = [name for name in others if extension(name) in _ARCHIVES]
    require(
        listing.count or parquets or not archives,
        f"{src} holds only {some_of(archives)}. Unpack first.",
    )
    warn_about_layout(str(src), listing.names("SELECT name FROM files"), others, [])
    table = parquet.add_rows(listing, parquets, flags) if parquets else None
    kinds = ", ".join(sorted(known_extensions()))
    require(listing.count, f"No images in {src}. sslvit reads {kinds}, and packs parquet.")
    metadata = metadata_in(src, (path.name for path in src.iterdir())) if src.is_dir() else None
    if flags.tables:
        finder, subfolders = Finder(listing.in_order(), listing.root), len(listing.classes()) > 1
        tables = [labelling.read(path, finder, flags, subfolders) for path in flags.tables]
        for each in tables:
            notes.files(
                "row without a file", each.others, f"Rows of {each.name} that name no image"
            )
        return labelling.join(tables, finder)
    if metadata and not (parquets or flags.masks):
        return labelling.read_metadata(metadata, Finder(listing.in_order(), listing.root), flags)
    if not parquets:
        flags.refuse_column_flags()
    return table


def _label_images(
    listing: Listing, table: TableLabels | None, flags: LabelOptions, notes: Notes
) -> tuple[list[str], list[str]]:
    """Enter the labels, and return the names of the classes and of any measurements."""
    flags.refuse_mask_flags()
    require(flags.task != "segmentation", "--task segmentation needs --masks DIR.")
    if table and table.kind:
        listing.fill("class", table.labels)
    elif are_splits(subfolders := listing.classes()):
        raise InputError(splits_message(str(listing.root), subfolders))
    else:
        require(
            not flags.multi_label and flags.task != "regression",
            "--multi-label and --task need --labels FILE here. Other commands take --task for "
            "subfolders too.",
        )
    if classes := listing.classes():
        where = f"no label in {table.name}" if table and table.kind else "no class subfolder"
        title = f"Images with {where}, packed without a label"
        notes.files("unlabelled", listing.without("class"), title)
    if table and table.kind == "numbers":
        return [], Targets.from_numbers(table.name, classes[:1]).names
    return sort_classes(classes) if table and table.kind else classes, []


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
    """Warn rather than refuse, because some disks compress and some misreport their room."""
    free = shutil.disk_usage(folder).free
    if needed > free:
        warn(
            f"The images take {needed / 1e9:,.1f} GB, and the disk of {out} has {free / 1e9:,.1f} "
            "GB free. Free some space, choose another place or give --max-side."
        )
