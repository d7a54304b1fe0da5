"""The commands that make datasets."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sslvit.cli.options import (
    Bands,
    bands_of,
)
from sslvit.errors import some_of


def pack(
    src: Annotated[
        Path, Argument(metavar="SRC", help="Images, whose subfolders are classes; or Parquet.")
    ],
    out: Annotated[Path, Argument(metavar="OUT", help="A new folder for the shards.")],
    labels: Annotated[
        Path | None,
        Option(metavar="FILE", help="A table of file names and labels, in place of subfolders."),
    ] = None,
    file_column: Annotated[
        str | None, Option(metavar="NAME", help="Title or number of the column of file names.")
    ] = None,
    label_column: Annotated[
        str | None, Option(metavar="NAME", help="That of the labels; a,b,c for one-hot; or none.")
    ] = None,
    group_column: Annotated[
        str | None, Option(metavar="NAME", help="That of the patient, slide or scene; or none.")
    ] = None,
    multi_label: Annotated[
        bool | None,
        Option(help="Whether an image may have several tags.", show_default="as the table shows"),
    ] = None,
    masks: Annotated[
        Path | None, Option(metavar="DIR", help="A mask for each image, matched by file stem.")
    ] = None,
    ignore_label: Annotated[
        str | None, Option(metavar="N", help="The value or #rrggbb of no class in the masks.")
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

    packed = packing.pack(
        src,
        out,
        labels=labels,
        file_column=file_column,
        label_column=label_column,
        group_column=group_column,
        multi_label=multi_label,
        masks=masks,
        ignore_label=ignore_label,
        max_side=max_side,
        value_range=value_range,
        bands=bands_of(bands),
        tile=tile,
    )
    print(f"Packed {packed.samples:,} images into {out} (shards: {packed.shards:,}).")
    if packed.tags:
        print(f"Tags: {some_of(packed.tags, 20)}")
    else:
        print(f"Classes: {some_of(packed.classes, 20 if masks else 10) or 'none'}")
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
    from sslvit.data.sources import indexing, opening
    from sslvit.runtime import storage

    storage.check_unused(out.expanduser())
    source = opening.open_data(tars, "TARS")
    indexing.write_shareable(source, out.expanduser())
    print(f"Indexed {len(source):,} images in {out}. Give that folder as DATA.")
