"""The command that splits a dataset."""

from typing import Annotated

from typer import Option

from sslvit.cli.options import Data, NewFolder


def split(
    data: Data,
    out: NewFolder,
    val: Annotated[float, Option(metavar="SHARE", help="How much to hold out.")] = 0.2,
    seed: Annotated[int, Option(help="Decides which.")] = 0,
) -> None:
    """Write OUT/train and OUT/val. A patient, slide or picture stays on one side."""
    from sslvit import api

    api.split(data, out, val=val, seed=seed)
