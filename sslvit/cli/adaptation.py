"""The command that most users start with."""

from pathlib import Path
from typing import Annotated

from typer import Option

from sslvit.cli.options import Bands, Data, bands_of
from sslvit.runtime.console import say


def adapt(
    data: Data,
    labelled: Annotated[
        str | None, Option(metavar="DATA", help="A few labelled images. Never trained on.")
    ] = None,
    val: Annotated[
        str | None, Option(metavar="DATA", help="Others, for the proof.  [default: cross-validate]")
    ] = None,
    start: Annotated[
        str, Option("--from", metavar="MODEL", help="The weights to start from.")
    ] = "facebook/dinov2-small",
    minutes: Annotated[float, Option(metavar="N", help="For all of it, scoring included.")] = 20,
    image_size: Annotated[
        str | None, Option(metavar="N|HxW", help="To train at.  [default: by images and budget]")
    ] = None,
    out: Annotated[Path, Option(metavar="DIR", help="Where to work.")] = Path("runs/adapt"),
    bands: Bands = None,
    seed: Annotated[int, Option(help="Of the training, and of which labels are held out.")] = 0,
) -> None:
    """Adapt public weights to your images, and prove the gain. The same command resumes it."""
    from sslvit import api
    from sslvit.adapting import summary
    from sslvit.adapting.folder import Folder

    result = api.adapt(
        data, labelled, val, start=start, minutes=minutes, image_size=image_size, out=out,
        bands=bands_of(bands), seed=seed,
    )  # fmt: skip
    folder = Folder(out)
    say(summary.text(result))
    say(f"The model (*) is {folder.model}, and the report is {folder.report}.")
