"""The commands that score models."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from sslvit.cli.options import (
    LABEL_FLAGS,
    MODEL_FLAGS,
    JsonFile,
    Model,
    Train,
    default_report_path,
    quick_imports,
    with_flags,
)
from sslvit.runtime.console import is_main, say

_SCORING = "val", *LABEL_FLAGS, "metric", "keep_leaks", "seed", "crop", "pool", *MODEL_FLAGS


@with_flags(*_SCORING, "label_fraction")
def knn(
    model: Model,
    train: Train,
    k: Annotated[
        list[int] | None,
        Option(metavar="N", help="Neighbours; may repeat.  [default: 20, and 10, 100, 200 too]"),
    ] = None,
    json: JsonFile = None,
    **flags: Any,
) -> None:
    """Score a backbone by a weighted nearest-neighbour vote."""
    with quick_imports():
        from sslvit.api import scoring

    _run_and_print(partial(scoring.score_knn, model, train, k=k, **flags), json)


@with_flags(*_SCORING, "label_fraction")
def probe(
    model: Model,
    train: Train,
    head: Annotated[
        Literal["linear", "attentive"], Option(help="Attentive is fairer to masked models.")
    ] = "linear",
    save: Annotated[
        Path | None, Option(metavar="OUT", help="A new folder for the MODEL with its head.")
    ] = None,
    pictures: Annotated[
        Path | None, Option(metavar="FILE.png", help="For masks: some predictions, to look at.")
    ] = None,
    report: Annotated[
        Path | None,
        Option(metavar="FILE.html", help="Shows the mistakes.  [default: runs/probe/report.html]"),
    ] = None,
    json: JsonFile = None,
    **flags: Any,
) -> None:
    """Score a backbone by a head on its frozen features, and save the two."""
    with quick_imports():
        from sslvit.api import scoring

    flags |= {"head": head, "save": save, "pictures": pictures, "report": report}
    result = _run_and_print(partial(scoring.score_probe, model, train, **flags), json)
    if is_main() and not report and (report := default_report_path(Path("runs/probe/report.html"))):
        result.write_report(report)
    if report:
        say(f"The report is {report}.")
    if pictures:
        say(f"Some predictions are in {pictures}.")
    if save:
        say(f"Saved the model in {save}, for sslvit predict and sslvit export.")


@with_flags(*_SCORING)
def compare(
    models: Annotated[
        list[str],
        Argument(metavar="MODEL...", help="Each may end in @SIZE. The first is the baseline."),
    ],
    train: Train,
    json: JsonFile = None,
    **flags: Any,
) -> None:
    """Compare models in one table, by k-NN and by linear probes with few and with all labels."""
    with quick_imports():
        from sslvit.api import scoring

    _run_and_print(partial(scoring.compare, models, train, **flags), json)


def _run_and_print(score: Callable[[], Any], json: Path | None) -> Any:
    """Check the JSON file, then score, print the result and write it."""
    with quick_imports():
        from sslvit.runtime import outputs

    if json:
        json = json.expanduser()
        outputs.check(json, outputs.SCORE)
    result = score()
    if is_main():
        print(result.describe())
        if json:
            outputs.write_score(json, result.to_json())
    return result
