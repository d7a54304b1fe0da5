"""The commands that apply a model to images, or export it."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from sslvit.cli.options import (
    LABEL_FLAGS,
    MODEL_FLAGS,
    Data,
    JsonFile,
    Model,
    default_report_path,
    quick_imports,
    with_flags,
)
from sslvit.errors import InputError
from sslvit.runtime.console import is_main


@with_flags(*LABEL_FLAGS, "pool", *MODEL_FLAGS)
def embed(
    model: Model,
    data: Data,
    out: Annotated[Path, Argument(metavar="OUT.npz", help="Gets features, keys and any labels.")],
    patches: Annotated[bool, Option("--patches", help="Add the patches' features.")] = False,
    **flags: Any,
) -> None:
    """Write the features of every image."""
    with quick_imports():
        from sslvit.api import inference
        from sslvit.evaluation.output_files import write_npz
        from sslvit.runtime import outputs

    out = out.expanduser()
    outputs.check(out, outputs.FEATURES)
    result = inference.embed(model, data, patches=patches, **flags)
    if is_main():
        write_npz(out, result.arrays, result.patches)
        images, width = result.arrays["features"].shape
        grid = " and {1}x{2} patches each".format(*result.patches.shape) if result.patches else ""
        print(f"Wrote {images:,} x {width} features{grid} to {out}.")


@with_flags(*LABEL_FLAGS, "metric", *MODEL_FLAGS)
def predict(
    model: Model,
    data: Data,
    out: Annotated[
        Path,
        Argument(metavar="OUT.csv", help="Gets a row for each image. For masks, a new folder."),
    ],
    probabilities: Annotated[
        bool, Option("--probabilities", help="Add a column for each class.")
    ] = False,
    json: JsonFile = None,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Shows the mistakes.  [default: OUT.html]")
    ] = None,
    **flags: Any,
) -> None:
    """Give every image its class, tags, measurements or mask, and score any that have labels."""
    with quick_imports():
        from sslvit.api import inference
        from sslvit.evaluation import mask_files, output_files, predictions
        from sslvit.runtime import outputs, storage

    out = out.expanduser()
    flags |= {"probabilities": probabilities, "json": json, "report": report}
    result = inference.predict(model, data, **flags)
    predictor, task = result.predictor, result.predictor.task
    if not task.dense:
        outputs.check(out, outputs.PREDICTIONS)
    elif out.suffix.lower() == ".csv":
        raise InputError(f"{model} predicts masks. Name a new folder for them.")
    else:
        storage.check_unused(out)
    if predictor.labelled and not report and is_main():
        beside = out.resolve().with_suffix(".html")
        result = replace(
            result, report=default_report_path(beside) if beside != out.resolve() else None
        )
    predictor.run()
    if not is_main():
        return
    if isinstance(predictor, predictions.MaskPredictor):
        count = mask_files.write(out, predictor.masks)
        print(f"Wrote {count:,} masks to {out}.")
    else:
        titles = predictions.titles(task.outputs) if probabilities else []
        count = output_files.write_csv(out, predictor.rows(), task.columns, titles)
        print(f"Wrote {count:,} predictions to {out}.")
    result.write_score()


@with_flags("image_size")
def export(
    model: Model,
    out: Annotated[Path, Argument(metavar="OUT", help="A new folder.")],
    format: Annotated[
        Literal["timm", "transformers", "onnx"] | None,
        Option(help="The library that will load it.  [default: timm, if that can; else onnx]"),
    ] = None,
    int8: Annotated[
        bool, Option("--int8", help="ONNX in 8 bits, as far as the predictions stay.")
    ] = False,
    data: Annotated[
        str | None,
        Option(
            "--data",
            metavar="DATA",
            help="Images to check --int8 on.  [default: those that the head was fitted to]",
        ),
    ] = None,
    **flags: Any,
) -> None:
    """Write a model for another library, and check that it gives the same outputs there."""
    with quick_imports():
        from sslvit.interchange import export as exporting

    exporting.export(model, out, format, int8=int8, data=data, **flags)
    print(f"Exported to {out}. {out / 'README.md'} shows how to load it.")
