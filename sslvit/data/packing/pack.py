"""Turns a folder of images into shuffled WebDataset shards and their index."""

import itertools
import json
import math
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from joblib import delayed

from sslvit.data import contrast
from sslvit.data.images.decoder import Decoder, ValueRange
from sslvit.data.images.files import extension, known_extensions
from sslvit.data.packing.label_file import apply_labels
from sslvit.data.packing.listing import Listing, open_listing
from sslvit.data.packing.shard_writer import ShardWriter
from sslvit.data.sources import index, parallel
from sslvit.errors import require, some_of
from sslvit.runtime import hardware, storage
from sslvit.runtime.console import Progress, warn

SHARD_BYTES = 256 << 20
SHARD_SAMPLES = 5000
NOTES = "notes.jsonl"
_SPLITS = {"train", "training", "val", "valid", "validation", "test"}
_NEEDS_CONVERTING = {"heic", "heif", "jxl", "jp2", "dcm", "dng", "cr2", "cr3", "nef", "arw"}


@dataclass(frozen=True)
class Packed:
    classes: list[str]
    samples: int
    shards: int
    mean: list[float]
    std: list[float]


def pack(
    src: Path,
    out: Path,
    labels: Path | None = None,
    label_column: str | None = None,
    max_side: int | None = None,
    value_range: ValueRange | None = None,
    shard_samples: int = SHARD_SAMPLES,
) -> Packed:
    require(src.is_dir(), f"{src} is not a folder. Give the folder that holds your images.")
    require(max_side is None or max_side > 0, "--max-side must be at least 1.")
    require(labels or not label_column, "--label-column needs --labels FILE.csv.")
    require(
        value_range is None or -math.inf < value_range[0] < value_range[1] < math.inf,
        "--value-range takes the value of black, then the higher one of white.",
    )
    with storage.new_folder(out) as folder, (folder / NOTES).open("w", encoding="utf-8") as notes:
        # A name of its own, so that workers left over from a killed pack cannot write into it.
        scratch = folder / f"writing-{os.getpid()}"
        scratch.mkdir()
        with open_listing(src, scratch) as listing:
            if max_side is None:
                _warn_if_no_room(listing.bytes, folder, out)
            _review(listing, labels, label_column, notes)
            decoder = Decoder(value_range=value_range)
            writer = ShardWriter(src.resolve(), listing.classes(), decoder, max_side)
            parts = math.ceil(max(listing.count / shard_samples, listing.bytes / SHARD_BYTES))
            shards, moments = _write(listing, writer, min(parts, listing.count), scratch, notes)
            copies = ({"files": group} for group in listing.duplicates())
            _note(notes, "duplicates", copies, "Files with the same bytes, all kept")
        shutil.rmtree(scratch)

        samples = sum(shard.samples for shard in shards)
        mean, std = contrast.mean_and_std(moments / samples)
        contrast.warn_if_flat(str(src), std)
        facts = {"mean": mean, "std": std, "value_range": value_range, "max_side": max_side}
        entries = [index.entry_of(shard, Path(shard.tar).name) for shard in shards]
        index.write_index(folder, entries, writer.classes, **facts)
    return Packed(writer.classes, samples, len(shards), mean, std)


def _warn_if_no_room(needed: float, folder: Path, out: Path) -> None:
    """No refusal, because some disks compress, and some misreport their room."""
    free = shutil.disk_usage(folder).free
    if needed > free:
        warn(
            f"The images take {needed / 1e9:,.1f} GB, and the disk of {out} has {free / 1e9:,.1f} "
            "GB free. Free some space, choose another place or give --max-side."
        )


def _review(listing: Listing, labels: Path | None, column: str | None, notes: IO[str]) -> None:
    """Points out what probably is not as the user meant, before the long work."""
    if foreign := [name for name in listing.others if extension(name) in _NEEDS_CONVERTING]:
        warn(f"Left out {', '.join(foreign[:5])} and any like them: convert those to JPEG or PNG.")
    require(
        listing.count,
        f"No images in {listing.root}. sslvit reads {', '.join(sorted(known_extensions()))}.",
    )
    if labels:
        rows = ({"file": cell} for cell in apply_labels(listing, labels, column))
        _note(notes, "row without a file", rows, f"Rows of {labels} that name no image")
    classes = listing.classes()
    if classes and not labels and {name.lower() for name in classes} <= _SPLITS:
        warn(
            f"The subfolders {some_of(classes)} become classes. "
            "If they are splits, pack each one on its own."
        )
    if classes:
        where = f"no label in {labels}" if labels else "no class subfolder"
        loose = ({"file": name} for name in listing.unlabelled())
        _note(notes, "unlabelled", loose, f"Images with {where}, packed without a label")


def _write(
    listing: Listing, writer: ShardWriter, parts: int, scratch: Path, notes: IO[str]
) -> tuple[list[index.Shard], np.ndarray]:
    folder = scratch.parent
    shards: list[index.Shard] = []
    moments = np.zeros((3, 2))
    unreadable = []
    (folder / index.TABLES).mkdir()
    jobs = (
        delayed(writer)(scratch / f"{i}.tar", listing.count * i // parts, files)
        for i, files in enumerate(listing.shuffled(parts))
    )
    with (
        parallel.in_processes(jobs, min(hardware.cores(), parts)) as results,
        Progress("Packing", listing.count) as progress,
    ):
        for shard, written in results:
            if shard.samples:
                Path(shard.table).replace(index.table_of(str(folder), len(shards)))
                tar = Path(shard.tar).replace(folder / f"shard-{len(shards):06d}.tar")
                shards.append(replace(shard, tar=str(tar)))
            moments += written.moments
            listing.note_hashes(written.hashes)
            unreadable += [{"file": name, "why": why} for name, why in written.unreadable.items()]
            progress.advance(shard.samples + len(written.unreadable))
    _note(notes, "unreadable", unreadable, "Unreadable and left out")
    require(shards, f"None of the {listing.count:,} images in {listing.root} can be read.")
    return shards, moments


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
