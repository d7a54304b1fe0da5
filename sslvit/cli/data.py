"""The commands that make datasets."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from sslvit.cli.options import LABEL_FLAGS, Data, quick_imports, with_flags
from sslvit.errors import some_of


@with_flags(*LABEL_FLAGS, "bands")
def pack(
    src: Annotated[
        Path, Argument(metavar="SRC", help="Images, whose subfolders are classes; or Parquet.")
    ],
    out: Annotated[Path, Argument(metavar="OUT", help="A new folder for the shards.")],
    max_side: Annotated[int | None, Option(metavar="N", help="Shrink larger images to N.")] = None,
    value_range: Annotated[
        tuple[float, float] | None,
        Option(metavar="BLACK WHITE", help="The range in files past 8 bits, such as 0 4095."),
    ] = None,
    tile: Annotated[
        int | None, Option(metavar="N", help="Cut large scenes into tiles of this side.")
    ] = None,
    **flags: Any,
) -> None:
    """Turn a folder of images into shuffled WebDataset shards."""
    with quick_imports():
        from sslvit.data.packing import pack as packing

    packed = packing.pack(src, out, max_side=max_side, value_range=value_range, tile=tile, **flags)
    print(f"Packed {packed.samples:,} images into {out} (shards: {packed.shards:,}).")
    if packed.numbers:
        print(f"Targets for regression: {some_of(packed.numbers, 20)}")
    elif packed.tags:
        print(f"Tags: {some_of(packed.tags, 20)}")
    else:
        print(f"Classes: {some_of(packed.classes, 20) or 'none'}")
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
    with quick_imports():
        from sslvit.data.sources import indexing, opening
        from sslvit.runtime import storage

    storage.check_unused(out.expanduser())
    source = opening.open_data(tars, "TARS")
    indexing.write_shareable(source, out.expanduser())
    print(f"Indexed {len(source):,} images in {out}. Give that folder as DATA.")


@with_flags(*LABEL_FLAGS)
def split(
    data: Data,
    out: Annotated[Path, Argument(metavar="OUT", help="A new folder.")],
    val: Annotated[float, Option(metavar="SHARE", help="How much to hold out.")] = 0.2,
    seed: Annotated[int, Option(help="Decides which images are held out.")] = 0,
    **flags: Any,
) -> None:
    """Write OUT/train and OUT/val. A patient, slide or picture stays on one side."""
    with quick_imports():
        from sslvit.api import splitting

    splitting.split(data, out, val=val, seed=seed, **flags)
