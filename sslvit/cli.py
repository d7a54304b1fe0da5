"""The `sslvit` command. Each command imports its own work, so that `--help` is instant."""

import io
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

import typer
from typer import Argument, Option

from sslvit import __version__
from sslvit.errors import InputError, Interrupted, RunError, Stopped, require, some_of
from sslvit.runtime import faults, interrupts
from sslvit.runtime.console import is_main

app = typer.Typer(
    help="Pretrain vision transformers without labels, score them and export them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_DATA = "A packed folder, WebDataset tars or a folder of images."
Model = Annotated[
    str, Argument(metavar="MODEL", help="A run, a checkpoint, a model folder or a hub name.")
]
Config = Annotated[str, Option(help="A YAML file, or a shipped recipe such as mae_vit_b.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as data.train=shards.")
]
DryRun = Annotated[bool, Option("--dry-run", help="Try every stage briefly; keep nothing.")]
Train = Annotated[str, Option(metavar="DATA", help=f"Labelled images to learn from. {_DATA}")]
Val = Annotated[str, Option(metavar="DATA", help="Labelled images to classify.")]
Json = Annotated[Path | None, Option(metavar="FILE", help="Also write the result here.")]
LabelFraction = Annotated[float, Option(help="Use only this share of each class of --train.")]
Seed = Annotated[int, Option(help="Decides which labels are used or held out.")]
ImageSize = Annotated[int | None, Option(help="Use this size; positions are resized to fit.")]
Pool = Annotated[
    Literal["cls", "mean"] | None,
    Option(help="Class token or mean of the patches.  [default: the model's]"),
]
Precision = Annotated[Literal["auto", "fp32", "bf16", "fp16"], Option(help="Of the forward pass.")]
Bands = Annotated[
    str | None, Option(metavar="4,3,2", help="The bands to use, in order, counted from 1.")
]
Workers = Annotated[int | None, Option(help="Loader processes.  [default: by the cores]")]


def _bands(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    numbers = re.split(r"[,;\s]+", text.strip("[]() "))
    require(all(map(str.isdecimal, numbers)), f"--bands takes numbers such as 4,3,2, not {text!r}.")
    return tuple(map(int, numbers))


def _show_version(asked: bool) -> None:
    if asked:
        print(f"sslvit {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where to work.")] = Path("sslvit-demo"),
) -> None:
    """Pack, pretrain, score and export on small built-in data."""
    from sslvit.demo import run_demo

    run_demo(out.expanduser())


@app.command()
def pack(
    src: Annotated[
        Path, Argument(metavar="SRC", help="Images, whose subfolders are classes; or Parquet.")
    ],
    out: Annotated[Path, Argument(metavar="OUT", help="A new folder for the shards.")],
    labels: Annotated[
        Path | None,
        Option(metavar="FILE.csv", help="File names and labels, in place of subfolders."),
    ] = None,
    label_column: Annotated[
        str | None, Option(metavar="NAME", help="Its title or number, if there are several.")
    ] = None,
    max_side: Annotated[
        int | None, Option(metavar="N", help="Shrink larger images to this.")
    ] = None,
    value_range: Annotated[
        tuple[float, float] | None,
        Option(metavar="BLACK WHITE", help="In files past 8 bits, such as 0 4095."),
    ] = None,
    bands: Bands = None,
    tile: Annotated[
        int | None, Option(metavar="N", help="Cut large scenes into tiles of this side.")
    ] = None,
) -> None:
    """Turn a folder of images into shuffled WebDataset shards."""
    from sslvit.data.packing import pack as packing

    labels = labels.expanduser() if labels else None
    packed = packing.pack(
        src.expanduser(),
        out.expanduser(),
        labels,
        label_column,
        max_side,
        value_range,
        _bands(bands),
        tile,
    )
    print(f"Packed {packed.samples:,} images into {out} (shards: {packed.shards:,}).")
    print(f"Classes: {some_of(packed.classes, 10) or 'none'}")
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


@app.command()
def index(
    tars: Annotated[str, Argument(metavar="TARS", help="WebDataset tars, here or remote.")],
    out: Annotated[Path, Argument(metavar="OUT", help="A new folder, which then serves as DATA.")],
) -> None:
    """Index other people's tars once, for everyone who reads them."""
    from sslvit.data.sources import indexing, opening, shards
    from sslvit.runtime import storage

    storage.check_unused(out.expanduser())
    source = opening.open_data(tars, "TARS")
    source = getattr(source, "whole", source)
    if not isinstance(source, shards.Shards):
        raise InputError(f"{tars} holds images, not tars. Use sslvit pack.")
    indexing.write_shareable(source, out.expanduser())
    print(f"Indexed {len(source):,} images in {out}. Give that folder as DATA.")


@app.command(context_settings={"ignore_unknown_options": True})  # `_train` explains them
def pretrain(config: Config, overrides: Overrides = None, dry_run: DryRun = False) -> None:
    """Pretrain a backbone. The same command again resumes it."""
    _train(config, overrides, dry_run, supervised=False)


@app.command(context_settings={"ignore_unknown_options": True})
def finetune(config: Config, overrides: Overrides = None, dry_run: DryRun = False) -> None:
    """Train a classifier from backbone.weights=MODEL, or from scratch."""
    _train(config, overrides, dry_run, supervised=True)


def _train(config: str, overrides: list[str] | None, dry_run: bool, supervised: bool) -> None:
    from sslvit.run import runner
    from sslvit.run.config import load_config
    from sslvit.run.dry_run import dry_run as try_briefly

    flags = [word for word in overrides or () if word.startswith("-")]
    require(
        not flags,
        f"No such option: {some_of(flags, 3)}. There are only --config and --dry-run. Write a "
        "setting as key=value, without dashes, such as train.epochs=10.",
    )
    settings = load_config(config, overrides or ())
    other = "pretrain, or a recipe such as finetune/vit_b" if supervised else "finetune"
    require(
        settings.supervised == supervised,
        f"The objective {settings.objective.name} learns {'without' if supervised else 'from'} "
        f"labels. Use sslvit {other}.",
    )
    if dry_run:
        try_briefly(settings)
    else:
        runner.run(settings)


@app.command()
def knn(
    model: Model,
    train: Train,
    val: Val,
    k: Annotated[
        list[int] | None,
        Option(metavar="N", help="Neighbours; may repeat.  [default: 20, and 10, 100, 200 too]"),
    ] = None,
    json: Json = None,
    label_fraction: LabelFraction = 1.0,
    seed: Seed = 0,
    image_size: ImageSize = None,
    pool: Pool = None,
    bands: Bands = None,
    precision: Precision = "auto",
    workers: Workers = None,
) -> None:
    """Score a backbone by a weighted nearest-neighbour vote."""
    from sslvit import api

    def describe(result: dict[str, Any]) -> str:
        by_k = ", ".join(f"k={k} {score['score']:.2f}%" for k, score in result["by_k"].items())
        return f"k-NN on {result['samples']:,} images, {result['train_samples']:,} voting: {by_k}"

    with _score(json, describe) as result:
        result |= api.score_knn(
            model, train, val, k=k, label_fraction=label_fraction, seed=seed,
            image_size=image_size, pool=pool, bands=_bands(bands),
            precision=precision, workers=workers,
        )  # fmt: skip


@app.command()
def probe(
    model: Model,
    train: Train,
    val: Val,
    json: Json = None,
    label_fraction: LabelFraction = 1.0,
    seed: Seed = 0,
    image_size: ImageSize = None,
    pool: Pool = None,
    bands: Bands = None,
    precision: Precision = "auto",
    workers: Workers = None,
) -> None:
    """Score a backbone by a linear classifier on its frozen features."""
    from sslvit import api

    def describe(result: dict[str, Any]) -> str:
        line = "Linear probe on {samples:,} images, fitted to {train_samples:,} ({head}, C={c:.2g})"
        return line.format_map(result)

    with _score(json, describe) as result:
        result |= api.score_probe(
            model, train, val, label_fraction=label_fraction, seed=seed,
            image_size=image_size, pool=pool, bands=_bands(bands),
            precision=precision, workers=workers,
        )  # fmt: skip


@contextmanager
def _score(json: Path | None, describe: Callable[[Any], str]) -> Iterator[dict[str, Any]]:
    """Checks the output before the work, and reports the result after it."""
    from sslvit.evaluation.scores import summary
    from sslvit.runtime import outputs, storage

    if json:
        outputs.check_scores(json)
    result: dict[str, Any] = {}
    yield result
    if is_main():
        print(describe(result), summary(result), sep="\n")
        if json:
            storage.write_json(json, result)


@app.command()
def compare(
    models: Annotated[
        list[str], Argument(metavar="MODEL...", help="The others are tested against the first.")
    ],
    train: Train,
    val: Val,
    json: Json = None,
    seed: Seed = 0,
    image_size: ImageSize = None,
    pool: Pool = None,
    bands: Bands = None,
    precision: Precision = "auto",
    workers: Workers = None,
) -> None:
    """Did it help? k-NN and linear probes at 1%, 10% and all of the labels, in one table."""
    from sslvit import api
    from sslvit.evaluation.comparison_table import table
    from sslvit.runtime import outputs, storage

    if json:
        outputs.check_scores(json)
    result = api.compare(
        models, train, val, seed=seed,
        image_size=image_size, pool=pool, bands=_bands(bands),
        precision=precision, workers=workers,
    )  # fmt: skip
    if is_main():
        print(table(result))
        if json:
            storage.write_json(json, result)


@app.command()
def report(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder, finished or live.")],
) -> None:
    """Write RUN/report.html: the verdict, curves, and what the model sees."""
    from sslvit.run.report import page
    from sslvit.runtime.run_folder import RunFolder

    print(f"Wrote {page.write(RunFolder(run.expanduser()))}.")


@app.command()
def embed(
    model: Model,
    data: Annotated[str, Argument(metavar="DATA", help=_DATA)],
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
        bands=_bands(bands),
        precision=precision,
        workers=workers,
    )
    if not is_main():
        return
    with storage.new_file(out) as partial, partial.open("wb") as stream:
        np.savez(stream, **arrays)  # type: ignore[arg-type]
    images, width = arrays["features"].shape
    print(f"Wrote {images:,} x {width} features to {out}.")


@app.command()
def predict(
    model: Model,
    data: Annotated[str, Argument(metavar="DATA", help=_DATA)],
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
        bands=_bands(bands),
        precision=precision,
        workers=workers,
    )
    if is_main():
        write_csv(out, rows)
        print(f"Wrote {len(rows):,} predictions to {out}.")


@app.command()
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


def main(command: str | None = None) -> None:
    """Runs the command line, or the one `command` that a launched module stands for."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # file names need not be valid in its encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with interrupts.interruptible(), faults.explained_paths():
            _refuse_expanded_patterns(sys.argv[1:])
            app([command, *sys.argv[1:]] if command else None, prog_name="sslvit")
    except Interrupted as interruption:  # unlike `Stopped`, the other ranks know nothing of it
        _fail(f"Stopped by {interruption.signal.name}{_on_rank()}.", 128 + interruption.signal)
    except InputError as error:
        _fail(f"Error{_on_rank()}: {error}", status=2)
    except Stopped as stop:
        if is_main():
            print(stop, file=sys.stderr)
        sys.exit(stop.status)
    except RunError as error:
        _fail(f"Error{_on_rank()}: {error}", status=1)
    except SystemExit as done:
        if not done.code and "WORLD_SIZE" in os.environ:
            from sslvit.runtime import distributed

            distributed.stop()
        raise


def _refuse_expanded_patterns(words: list[str]) -> None:
    """A shell makes `key=a{0..9}.tar` into ten words, of which only the last would count."""
    keys = Counter(found[1] for word in words if (found := re.match(r"([\w.-]+)=.*\.tar", word)))
    for key, count in keys.items():
        require(
            count == 1,
            f"{key} is given {count} times, as when a shell expands braces. Quote the pattern.",
        )


def _on_rank() -> str:
    return f" on rank {os.environ['RANK']}" if "RANK" in os.environ else ""


def _fail(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(status)
