"""The commands that look at a dataset through its features."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from sslvit.cli.options import LABEL_FLAGS, PRETRAINED, Data, quick_imports, with_flags
from sslvit.runtime.console import is_main, say

_FLAGS = "bands", "precision", "workers"
Model = Annotated[str, Option("--model", metavar="MODEL", help="Whose features to look through.")]
Size = Annotated[str | None, Option(metavar="N|HxW", help="The model's.  [default: by the images]")]
Out = Annotated[Path, Option(metavar="DIR", help="Gets the table and the report.")]


@with_flags(*LABEL_FLAGS, *_FLAGS)
def audit(
    data: Data,
    val: Annotated[str | None, Option(metavar="DATA", help="Images to check for leaks.")] = None,
    model: Model = PRETRAINED,
    image_size: Size = None,
    out: Out = Path("runs/audit"),
    **flags: Any,
) -> None:
    """Find unreadable, blank, copied, leaked and odd images, and labels that are likely wrong."""
    with quick_imports():
        from sslvit.api import curating

    curating.audit(data, val, model=model, image_size=image_size, out=out, **flags)


@with_flags(*LABEL_FLAGS, *_FLAGS)
def select(
    data: Data,
    count: Annotated[int, Option(metavar="N", help="How many images to choose.")],
    labelled: Annotated[
        str | None, Option(metavar="DATA", help="Images that have a label already.")
    ] = None,
    model: Model = PRETRAINED,
    image_size: Size = None,
    seed: Annotated[int, Option(metavar="N", help="Decides which are drawn at random.")] = 0,
    out: Out = Path("runs/select"),
    **flags: Any,
) -> None:
    """Choose the images most worth labelling. With the sheets so far as --labels, the next ones."""
    with quick_imports():
        from sslvit.api import curating

    curating.select(
        data, count, labelled, model=model, image_size=image_size, seed=seed, out=out, **flags
    )


@with_flags(*_FLAGS)
def search(
    data: Data,
    query: Annotated[str, Argument(metavar="QUERY", help="An image, or any other DATA.")],
    count: Annotated[int | None, Option(metavar="N", help="For each query.  [default: 10]")] = None,
    model: Model = PRETRAINED,
    image_size: Size = None,
    out: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Gets the table.  [default: print it]")
    ] = None,
    **flags: Any,
) -> None:
    """Find the images that are nearest to a query."""
    with quick_imports():
        from sslvit.api import curating
        from sslvit.evaluation.output_files import print_table

    with contextlib.redirect_stdout(sys.stdout if out else sys.stderr):  # so that a pipe gets CSV
        rows = curating.search(
            data, query, count=count, model=model, image_size=image_size, out=out, **flags
        )
    if out:
        say(f"Wrote {len(rows):,} rows to {out}.")
    elif is_main():
        print_table(curating.SEARCH_COLUMNS, (row.values() for row in rows), sys.stdout)
