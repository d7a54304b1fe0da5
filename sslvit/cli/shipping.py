"""The command that hands a model on."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from sslvit.cli.options import (
    ImageSize,
    Model,
)
from sslvit.runtime import faults


def export(
    model: Model,
    out: Annotated[Path, Argument(metavar="OUT", help="A new folder.")],
    format: Annotated[
        Literal["timm", "transformers", "onnx"], Option(help="The library that will load it.")
    ] = "timm",
    image_size: ImageSize = None,
) -> None:
    """Write a model for another library, and prove that it loads there unchanged."""
    from sslvit.backbones.spec import height_and_width
    from sslvit.interchange import export as exporting

    faults.check_utf8(out.expanduser().resolve())
    changes = {} if image_size is None else {"image_size": height_and_width(image_size)}
    error = exporting.export(model, out.expanduser(), format, **changes)
    print(f"Exported to {out}. Reloaded in {format}, its outputs differ by {error:.1e}.")
    print(f"{out / 'README.md'} shows how to load it.")
