"""The command that hands a model on."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from sslvit.cli.options import ImageSize, Model


def export(
    model: Model,
    out: Annotated[Path, Argument(metavar="OUT", help="A new folder.")],
    format: Annotated[
        Literal["timm", "transformers", "onnx"] | None,
        Option(help="The library that will load it.  [default: timm, if that can; else onnx]"),
    ] = None,
    image_size: ImageSize = None,
    int8: Annotated[
        bool, Option("--int8", help="ONNX in 8 bits, wherever 99% of the answers stay.")
    ] = False,
    data: Annotated[
        str | None,
        Option(
            "--data",
            metavar="DATA",
            help="Images to check --int8 on.  [default: those that the head was fitted to]",
        ),
    ] = None,
) -> None:
    """Write a model for another library, and prove that it loads there unchanged."""
    from sslvit.interchange import export as exporting

    exporting.export(model, out, format, image_size=image_size, int8=int8, data=data)
    print(f"Exported to {out}. {out / 'README.md'} shows how to load it.")
