"""The commands that apply a model to images."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from sslvit.cli.options import (
    DATA_HELP,
    Bands,
    ImageSize,
    Model,
    Pool,
    Precision,
    Workers,
    bands_of,
)
from sslvit.runtime.console import is_main


def embed(
    model: Model,
    data: Annotated[str, Argument(metavar="DATA", help=DATA_HELP)],
    out: Annotated[Path, Argument(metavar="OUT.npz", help="Gets features, keys and any labels.")],
    image_size: ImageSize = None,
    pool: Pool = None,
    bands: Bands = None,
    precision: Precision = "auto",
    workers: Workers = None,
) -> None:
    """Write the features of every image."""
    import numpy as np

    from sslvit import api
    from sslvit.runtime import outputs, storage

    outputs.check_features(out)
    arrays = api.embed(
        model,
        data,
        image_size=image_size,
        pool=pool,
        bands=bands_of(bands),
        precision=precision,
        workers=workers,
    )
    if not is_main():
        return
    with storage.new_file(out) as partial, partial.open("wb") as stream:
        np.savez(stream, **arrays)  # type: ignore[arg-type]
    images, width = arrays["features"].shape
    print(f"Wrote {images:,} x {width} features to {out}.")


def predict(
    model: Model,
    data: Annotated[str, Argument(metavar="DATA", help=DATA_HELP)],
    out: Annotated[Path, Argument(metavar="OUT.csv", help="Gets key, class and confidence.")],
    image_size: ImageSize = None,
    bands: Bands = None,
    precision: Precision = "auto",
    workers: Workers = None,
) -> None:
    """Name the class of every image, with a fine-tuned model."""
    from sslvit import api
    from sslvit.evaluation.predictions_csv import write_csv
    from sslvit.runtime import outputs

    outputs.check_predictions(out)
    rows = api.predict(
        model,
        data,
        image_size=image_size,
        bands=bands_of(bands),
        precision=precision,
        workers=workers,
    )
    if is_main():
        write_csv(out, rows)
        print(f"Wrote {len(rows):,} predictions to {out}.")
