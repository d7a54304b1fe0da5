"""The `sslvit` command. Each command imports its own work, so that `--help` is instant."""

import io
import os
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal, NoReturn

import typer
from typer import Argument, Option

from sslvit.errors import InputError, RunError, require, some_of

app = typer.Typer(
    help="Pretrain vision transformers without labels, score them and export them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_DATA = "A packed folder, WebDataset tars or a folder of images."
Model = Annotated[
    str, Argument(metavar="MODEL", help="A run folder, one checkpoint or an exported folder.")
]
ImageSize = Annotated[int | None, Option(help="Use this size; positions are resized to fit.")]
Pool = Annotated[
    Literal["cls", "mean"] | None,
    Option(help="Class token or mean of the patches.  [default: the model's]"),
]
Precision = Annotated[Literal["auto", "fp32", "bf16", "fp16"], Option(help="Of the forward pass.")]
Workers = Annotated[int | None, Option(help="Loader processes.  [default: by the cores]")]


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where to work.")] = Path("sslvit-demo"),
) -> None:
    """Pack, pretrain, score and export on small built-in data."""
    from sslvit.demo import run_demo

    run_demo(out.expanduser())


@app.command()
def pack(
    src: Annotated[Path, Argument(metavar="SRC", help="Images; subfolders are classes.")],
    out: Annotated[Path, Argument(metavar="OUT", help="A new folder for the shards.")],
) -> None:
    """Turn a folder of images into shuffled WebDataset shards."""
    from sslvit.data import pack as packing

    packed = packing.pack(src.expanduser(), out.expanduser())
    print(f"Packed {packed.samples:,} images into {out} (shards: {packed.shards:,}).")
    print(f"Classes: {some_of(packed.classes, 10) or 'none'}")
    if packed.unreadable:
        print(f"Unreadable and left out: {len(packed.unreadable):,}, listed in {out}/index.json")


@app.command()
def pretrain(
    config: Annotated[str, Option(help="A YAML file, or a shipped recipe such as mae_vit_b.")],
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as data.train=shards.")
    ] = None,
) -> None:
    """Pretrain a backbone. The same command again resumes it."""
    from sslvit import api

    api.train(config, overrides or ())


@app.command()
def knn(
    model: Model,
    train: Annotated[str, Option(metavar="DATA", help=f"Labelled images that vote. {_DATA}")],
    val: Annotated[str, Option(metavar="DATA", help="Labelled images to classify.")],
    k: Annotated[
        list[int] | None,
        Option(help="Neighbours; repeat it for several.  [default: 20, and 10, 100, 200 too]"),
    ] = None,
    json: Annotated[Path | None, Option(metavar="FILE", help="Also write the result here.")] = None,
    image_size: ImageSize = None,
    pool: Pool = None,
    precision: Precision = "auto",
    workers: Workers = None,
) -> None:
    """Score a backbone by a weighted nearest-neighbour vote."""
    from sslvit import api, storage
    from sslvit.console import is_main

    if json:
        storage.check_output(json, ".json")
    result = api.score_knn(
        model,
        train,
        val,
        k=k,
        image_size=image_size,
        pool=pool,
        precision=precision,
        workers=workers,
    )
    if not is_main():
        return
    print(f"k-NN on {result['samples']:,} images, {result['train_samples']:,} voting")
    for each, scores in result["by_k"].items():
        print(f"  k={each:<4} top-1 {scores['top1']:6.2f}%   top-5 {scores['top5']:6.2f}%")
    if json:
        storage.write_json(json, result)


@app.command()
def embed(
    model: Model,
    data: Annotated[str, Argument(metavar="DATA", help=_DATA)],
    out: Annotated[Path, Argument(metavar="OUT.npz", help="Gets features, keys and any labels.")],
    image_size: ImageSize = None,
    pool: Pool = None,
    precision: Precision = "auto",
    workers: Workers = None,
) -> None:
    """Write the features of every image."""
    import numpy as np

    from sslvit import api, storage
    from sslvit.console import is_main

    storage.check_output(out, ".npz")
    arrays = api.embed(
        model, data, image_size=image_size, pool=pool, precision=precision, workers=workers
    )
    if not is_main():
        return
    with storage.new_file(out) as partial, partial.open("wb") as stream:
        np.savez(stream, **arrays)  # type: ignore[arg-type]
    print("Wrote {:,} x {} features to {}.".format(*arrays["features"].shape, out))


@app.command()
def export(
    model: Model,
    out: Annotated[Path, Argument(metavar="OUT", help="A new folder.")],
    format: Annotated[Literal["timm"], Option(help="The library that will load it.")] = "timm",
    image_size: ImageSize = None,
) -> None:
    """Write a backbone as a folder that plain timm loads."""
    from sslvit.interchange.export import export_timm
    from sslvit.interchange.load import load_backbone

    error = export_timm(load_backbone(model, image_size), out.expanduser())
    print(f"Exported to {out}. Reloaded in {format}, its features differ by {error:.1e}.")
    print(f"  timm.create_model({f'local-dir:{out}'!r}, pretrained=True)")


def main(command: str | None = None) -> None:
    """Runs the command line, or the one `command` that a launched module stands for."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # file names need not be valid in its encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _refuse_expanded_patterns(sys.argv[1:])
        app([command, *sys.argv[1:]] if command else None, prog_name="sslvit")
    except InputError as error:
        _fail(error, status=2)
    except RunError as error:
        _fail(error, status=1)
    except SystemExit as done:
        if not done.code and "WORLD_SIZE" in os.environ:
            from sslvit import distributed

            distributed.stop()
        raise


def _refuse_expanded_patterns(words: list[str]) -> None:
    """A shell makes `key=a{0..9}.tar` into ten words, of which only the last would count."""
    keys = Counter(word.partition("=")[0] for word in words if "=" in word and ".tar" in word)
    for key, count in keys.items():
        require(
            count == 1,
            f"{key} is given {count} times, as when a shell expands braces. Quote the pattern.",
        )


def _fail(error: Exception, status: int) -> NoReturn:
    rank = f" on rank {os.environ['RANK']}" if "RANK" in os.environ else ""
    print(f"Error{rank}: {error}", file=sys.stderr)
    sys.exit(status)
