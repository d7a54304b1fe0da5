"""The commands that score models."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from sslvit.cli.options import (
    DATA_HELP,
    Bands,
    ImageSize,
    KeepLeaks,
    Metric,
    Model,
    Pool,
    Precision,
    Workers,
    bands_of,
)
from sslvit.runtime.console import is_main, say

Train = Annotated[str, Option(metavar="DATA", help=f"Labelled images to learn from. {DATA_HELP}")]
Val = Annotated[
    str | None, Option(metavar="DATA", help="Labelled images to score.  [default: cross-validate]")
]
Json = Annotated[Path | None, Option(metavar="FILE", help="Also write the result here.")]
LabelFraction = Annotated[float, Option(help="Use only this share of each class of --train.")]
Crop = Annotated[
    bool, Option("--crop", help="See the model's centre crop, as papers do, not the whole image.")
]
Seed = Annotated[int, Option(help="Decides which labels are used or held out.")]


def knn(
    model: Model,
    train: Train,
    val: Val = None,
    k: Annotated[
        list[int] | None,
        Option(metavar="N", help="Neighbours; may repeat.  [default: 20, and 10, 100, 200 too]"),
    ] = None,
    json: Json = None,
    label_fraction: LabelFraction = 1.0,
    metric: Metric = None,
    keep_leaks: KeepLeaks = False,
    seed: Seed = 0,
    image_size: ImageSize = None,
    crop: Crop = False,
    pool: Pool = None,
    bands: Bands = None,
    precision: Precision = "auto",
    workers: Workers = None,
) -> None:
    """Score a backbone by a weighted nearest-neighbour vote."""
    from sslvit import api
    from sslvit.evaluation.scores import images_scored, summary

    def describe(result: dict[str, Any]) -> str:
        by_k = ", ".join(f"k={k} {score['score']:.2f}%" for k, score in result["by_k"].items())
        voting = f"{result['train_samples']:,} voting"
        return f"k-NN on {images_scored(result)}, {voting}: {by_k}\n{summary(result)}"

    score = partial(
        api.score_knn, model, train, val, k=k, label_fraction=label_fraction, seed=seed,
        image_size=image_size, pool=pool, bands=bands_of(bands),
        precision=precision, workers=workers,
        metric=metric, keep_leaks=keep_leaks, crop=crop,
    )  # fmt: skip
    _report(score, describe, json)


def probe(
    model: Model,
    train: Train,
    val: Val = None,
    head: Annotated[
        Literal["linear", "attentive"], Option(help="Attentive is fairer to masked models.")
    ] = "linear",
    save: Annotated[
        Path | None, Option(metavar="OUT", help="A new folder for the MODEL with its head.")
    ] = None,
    pictures: Annotated[
        Path | None, Option(metavar="FILE.png", help="For masks: some answers, to look at.")
    ] = None,
    json: Json = None,
    label_fraction: LabelFraction = 1.0,
    metric: Metric = None,
    keep_leaks: KeepLeaks = False,
    seed: Seed = 0,
    image_size: ImageSize = None,
    crop: Crop = False,
    pool: Pool = None,
    bands: Bands = None,
    precision: Precision = "auto",
    workers: Workers = None,
) -> None:
    """Score a backbone by a head on its frozen features, and save the two."""
    from sslvit import api
    from sslvit.evaluation.scores import images_scored, summary

    def describe(result: dict[str, Any]) -> str:
        chosen = "{head}, C={c:.2g}" if head == "linear" else "{steps:,} steps"
        return (
            f"{head.capitalize()} probe on {images_scored(result)}, fitted to "
            f"{result['train_samples']:,} ({chosen.format_map(result)})\n{summary(result)}"
        )

    score = partial(
        api.score_probe, model, train, val, head=head, save=save, pictures=pictures,
        label_fraction=label_fraction, seed=seed, image_size=image_size, pool=pool,
        bands=bands_of(bands), precision=precision, workers=workers,
        metric=metric, keep_leaks=keep_leaks, crop=crop,
    )  # fmt: skip
    if _report(score, describe, json)["metric"] == "miou":
        say(
            f"Some answers are in {pictures}."
            if pictures
            else "To see some, add --pictures FILE.png."
        )
    if save:
        say(f"Saved the model in {save}, for sslvit predict and sslvit export.")


def compare(
    models: Annotated[
        list[str],
        Argument(
            metavar="MODEL...", help="Each may end in @SIZE. All are tested against the first."
        ),
    ],
    train: Train,
    val: Val = None,
    json: Json = None,
    metric: Metric = None,
    keep_leaks: KeepLeaks = False,
    seed: Seed = 0,
    image_size: ImageSize = None,
    crop: Crop = False,
    pool: Pool = None,
    bands: Bands = None,
    precision: Precision = "auto",
    workers: Workers = None,
) -> None:
    """Did it help? k-NN and linear probes with few and with all labels, in one table."""
    from sslvit import api
    from sslvit.evaluation.comparison_table import table

    score = partial(
        api.compare, models, train, val, seed=seed,
        image_size=image_size, pool=pool, bands=bands_of(bands),
        precision=precision, workers=workers,
        metric=metric, keep_leaks=keep_leaks, crop=crop,
    )  # fmt: skip
    _report(score, table, json)


def _report(score: Callable[[], Any], describe: Callable[[Any], str], json: Path | None) -> Any:
    """The file is checked before the work."""
    from sslvit.runtime import outputs

    if json:
        json = json.expanduser()
        outputs.check(json, outputs.SCORE)
    result = score()
    if is_main():
        print(describe(result))
        if json:
            outputs.write_score(json, result)
    return result
