"""The commands that most users start with."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from sslvit.cli.options import Bands, Data, KeepLeaks, Metric, bands_of
from sslvit.runtime.console import say

Labelled = Annotated[
    str | None, Option(metavar="DATA", help="A few labelled images. Never trained on.")
]
Val = Annotated[
    str | None, Option(metavar="DATA", help="Others, for the proof.  [default: cross-validate]")
]
Minutes = Annotated[float, Option(metavar="N", help="For all of it, scoring included.")]
TrainedSize = Annotated[
    str | None, Option(metavar="N|HxW", help="To train at.  [default: by images and budget]")
]
Out = Annotated[Path, Option(metavar="DIR", help="Where to work.")]
Seed = Annotated[int, Option(help="Of the training, and of which labels are held out.")]
_STUDENT = "vit or swin, built to suit the images; one of timm's architectures; or a MODEL."


def adapt(
    data: Data,
    labelled: Labelled = None,
    val: Val = None,
    start: Annotated[
        str, Option("--from", metavar="MODEL", help="The weights to start from.")
    ] = "facebook/dinov2-small",
    minutes: Minutes = 20,
    image_size: TrainedSize = None,
    out: Out = Path("runs/adapt"),
    bands: Bands = None,
    metric: Metric = None,
    keep_leaks: KeepLeaks = False,
    seed: Seed = 0,
) -> None:
    """Adapt public weights to your images, and prove the gain. The same command resumes it."""
    from sslvit import api

    result = api.adapt(
        data, labelled, val, start=start, minutes=minutes, image_size=image_size, out=out,
        bands=bands_of(bands), metric=metric, keep_leaks=keep_leaks, seed=seed,
    )  # fmt: skip
    _show(result, out)


def distill(
    data: Data,
    labelled: Labelled = None,
    val: Val = None,
    start: Annotated[
        str, Option("--from", metavar="MODEL", help="The teacher.")
    ] = "facebook/dinov2-small",
    student: Annotated[str, Option(metavar="NAME", help=_STUDENT)] = "vit",
    minutes: Minutes = 20,
    image_size: TrainedSize = None,
    out: Out = Path("runs/distill"),
    bands: Bands = None,
    metric: Metric = None,
    keep_leaks: KeepLeaks = False,
    seed: Seed = 0,
) -> None:
    """Teach a small model on your images, and score it beside its teacher. It resumes too."""
    from sslvit import api

    result = api.distill(
        data, labelled, val, start=start, student=student, minutes=minutes, image_size=image_size,
        out=out, bands=bands_of(bands), metric=metric, keep_leaks=keep_leaks, seed=seed,
    )  # fmt: skip
    _show(result, out)


def _show(result: dict[str, Any], out: Path) -> None:
    from sslvit.jobs import summary
    from sslvit.jobs.folder import JobFolder

    folder = JobFolder(out)
    say(summary.text(result))
    say(f"The model (*) is {folder.model}, and the report is {folder.report}.")
