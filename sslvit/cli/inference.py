"""The commands that apply a model to images."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sslvit.cli.options import Bands, Data, ImageSize, Model, Pool, Precision, Workers, bands_of
from sslvit.errors import require
from sslvit.runtime.console import is_main


def embed(
    model: Model,
    data: Data,
    out: Annotated[Path, Argument(metavar="OUT.npz", help="Gets features, keys and any labels.")],
    patches: Annotated[bool, Option("--patches", help="Also those of every patch.")] = False,
    image_size: ImageSize = None,
    pool: Pool = None,
    bands: Bands = None,
    precision: Precision = "auto",
    workers: Workers = None,
) -> None:
    """Write the features of every image."""
    from sslvit.api.inference import embedded
    from sslvit.evaluation.output_files import write_npz
    from sslvit.runtime import outputs

    outputs.check(out, outputs.FEATURES)
    arrays = embedded(model, data, patches, image_size, pool, bands_of(bands), precision, workers)
    if is_main():
        write_npz(out, arrays)
        images, width = arrays["features"].shape
        grid = " and {}x{} patches each".format(*arrays["patches"].shape[1:3]) if patches else ""
        print(f"Wrote {images:,} x {width} features{grid} to {out}.")


def predict(
    model: Model,
    data: Data,
    out: Annotated[
        Path,
        Argument(
            metavar="OUT.csv", help="Gets key, class and confidence. For masks, a new folder."
        ),
    ],
    probabilities: Annotated[
        bool, Option("--probabilities", help="Add a column for each class.")
    ] = False,
    image_size: ImageSize = None,
    bands: Bands = None,
    precision: Precision = "auto",
    workers: Workers = None,
) -> None:
    """Give every image its class, tags or mask, by a saved probe or a fine-tuned model."""
    from sslvit.api.inference import predicting
    from sslvit.evaluation import output_files, predictions
    from sslvit.runtime import outputs

    spec, rows = predicting(
        model, data, probabilities, image_size, bands_of(bands), precision, workers
    )
    if spec.task == "masks":
        require(
            out.suffix.lower() != ".csv", f"{model} answers with masks. Name a new folder for them."
        )
    else:
        outputs.check(out, outputs.PREDICTIONS)
    if not is_main():
        next(rows)  # which does this rank's share of the work
    elif spec.task == "masks":
        print(f"Wrote {output_files.write_masks(out, rows, spec.classes):,} masks to {out}.")
    else:
        titles = predictions.titles(list(spec.classes)) if probabilities else []
        print(f"Wrote {output_files.write_csv(out, rows, titles):,} predictions to {out}.")
