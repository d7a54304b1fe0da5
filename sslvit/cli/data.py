"""The commands that make datasets."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sslvit.cli.options import (
    Bands,
    bands_of,
)
from sslvit.errors import InputError, some_of


def pack(
    src: Annotated[
        Path, Argument(metavar="SRC", help="Images, whose subfolders are classes; or Parquet.")
    ],
    out: Annotated[Path, Argument(metavar="OUT", help="A new folder for the shards.")],
    labels: Annotated[
        Path | None,
        Option(metavar="FILE.csv", help="File names and labels, in place of subfolders."),
    ] = None,
    label_column: Annotated[
        str | None, Option(metavar="NAME", help="Its title or number, if there are several.")
    ] = None,
    max_side: Annotated[
        int | None, Option(metavar="N", help="Shrink larger images to this.")
    ] = None,
    value_range: Annotated[
        tuple[float, float] | None,
        Option(metavar="BLACK WHITE", help="In files past 8 bits, such as 0 4095."),
    ] = None,
    bands: Bands = None,
    tile: Annotated[
        int | None, Option(metavar="N", help="Cut large scenes into tiles of this side.")
    ] = None,
) -> None:
    """Turn a folder of images into shuffled WebDataset shards."""
    from sslvit.data.packing import pack as packing

    labels = labels.expanduser() if labels else None
    packed = packing.pack(
        src.expanduser(),
        out.expanduser(),
        labels,
        label_column,
        max_side,
        value_range,
        bands_of(bands),
        tile,
    )
    print(f"Packed {packed.samples:,} images into {out} (shards: {packed.shards:,}).")
    print(f"Classes: {some_of(packed.classes, 10) or 'none'}")
    if packed.survey.ranges is None:
        print(
            f"Mean {packed.mean} and standard deviation {packed.std}, "
            "for backbone.mean and backbone.std"
        )
    for band, (black, white) in enumerate(packed.survey.ranges or (), 1):
        mean, std = packed.mean[band - 1], packed.std[band - 1]
        print(
            f"Band {band}: black {black:g}, white {white:g}; on that scale, mean {mean:.3f} and "
            f"standard deviation {std:.3f}"
        )


def index(
    tars: Annotated[str, Argument(metavar="TARS", help="WebDataset tars, here or remote.")],
    out: Annotated[Path, Argument(metavar="OUT", help="A new folder, which then serves as DATA.")],
) -> None:
    """Index other people's tars once, for everyone who reads them."""
    from sslvit.data.sources import indexing, opening, shards
    from sslvit.runtime import storage

    storage.check_unused(out.expanduser())
    source = opening.open_data(tars, "TARS")
    source = getattr(source, "whole", source)
    if not isinstance(source, shards.Shards):
        raise InputError(f"{tars} holds images, not tars. Use sslvit pack.")
    indexing.write_shareable(source, out.expanduser())
    print(f"Indexed {len(source):,} images in {out}. Give that folder as DATA.")
