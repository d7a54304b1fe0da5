"""The commands that train, within a budget or by a recipe, and that report on a run."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from sslvit.cli.options import LABEL_FLAGS, PRETRAINED, Data, quick_imports, with_flags
from sslvit.errors import require, some_of
from sslvit.runtime.console import say

_JOB = *LABEL_FLAGS, "labelled", "val", "minutes", "bands", "metric", "keep_leaks", "seed"
TrainedSize = Annotated[
    str | None, Option(metavar="N|HxW", help="The training size.  [default: by images and budget]")
]
Out = Annotated[Path, Option(metavar="DIR", help="Where to work.")]
Config = Annotated[
    str, Option(help="A YAML file, or a shipped recipe such as mae_vit_b or finetune/few_labels.")
]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as data.train=shards.")
]
DryRun = Annotated[bool, Option("--dry-run", help="Try every stage briefly; keep nothing.")]
_STUDENT = "vit or swin, built to suit the images; one of timm's architectures; or a MODEL."
_LEARNED = "The images to learn from.  [default: those of DATA that have a label]"


@with_flags(*(flag for flag in _JOB if flag != "labelled"))
def fit(
    data: Data,
    labelled: Annotated[str | None, Option(metavar="DATA", help=_LEARNED)] = None,
    start: Annotated[str, Option("--from", metavar="MODEL", help="What to tune.")] = PRETRAINED,
    image_size: TrainedSize = None,
    small: Annotated[bool, Option("--small", help="Distil it to under 2M parameters.")] = False,
    out: Out = Path("runs/fit"),
    **flags: Any,
) -> None:
    """Get the best model that your labels and time allow, with proof. A rerun resumes it."""
    with quick_imports():
        from sslvit.api import training
        from sslvit.jobs.fit.job import FitJob, SmallFitJob
        from sslvit.jobs.fit.masks import MaskFitJob

    result = training.fit(
        data, labelled, start=start, image_size=image_size, small=small, out=out, **flags
    )
    job = SmallFitJob if small else MaskFitJob if result["metric"] == "miou" else FitJob
    _print_summary(job(), result, out)


@with_flags(*_JOB)
def adapt(
    data: Data,
    start: Annotated[str, Option("--from", metavar="MODEL", help="What to adapt.")] = PRETRAINED,
    image_size: TrainedSize = None,
    out: Out = Path("runs/adapt"),
    **flags: Any,
) -> None:
    """Adapt public weights to your images, and test the gain. The same command resumes it."""
    with quick_imports():
        from sslvit.api import training
        from sslvit.jobs.adapt import AdaptJob

    result = training.adapt(data, start=start, image_size=image_size, out=out, **flags)
    _print_summary(AdaptJob(), result, out)


@with_flags(*_JOB)
def distill(
    data: Data,
    start: Annotated[str, Option("--from", metavar="MODEL", help="The teacher.")] = PRETRAINED,
    student: Annotated[str, Option(metavar="NAME", help=_STUDENT)] = "vit",
    image_size: TrainedSize = None,
    out: Out = Path("runs/distill"),
    **flags: Any,
) -> None:
    """Train a small model on your images, and score it beside its teacher. A rerun resumes it."""
    with quick_imports():
        from sslvit.api import training
        from sslvit.jobs.distill import DistillJob

    result = training.distill(
        data, start=start, student=student, image_size=image_size, out=out, **flags
    )
    _print_summary(DistillJob(student), result, out)


def _print_summary(job: Any, result: Any, out: Path) -> None:
    from sslvit.jobs.result import JobResult
    from sslvit.jobs.summary import Summary

    say(Summary(job, JobResult.from_json(result)).text())
    say(f"The model (*) is {out / 'model'}, and the report is {out / 'report.html'}.")


def demo(out: Out = Path("sslvit-demo")) -> None:
    """Pack, pretrain, score and export on small built-in data."""
    with quick_imports():
        from sslvit.demo import run_demo

    run_demo(out.expanduser())


def pretrain(config: Config, overrides: Overrides = None, dry_run: DryRun = False) -> None:
    """Pretrain a backbone. The same command again resumes it."""
    _train(config, overrides, dry_run, supervised=False)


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
    loaded = load_config(config, overrides or ())
    other = "pretrain, or a recipe such as finetune/vit_b" if supervised else "finetune"
    require(
        loaded.supervised == supervised,
        f"The objective {loaded.objective.name} learns {'without' if supervised else 'from'} "
        f"labels. Use sslvit {other}.",
    )
    if dry_run:
        try_briefly(loaded)
    else:
        runner.run(loaded)


def report(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder, finished or live.")],
) -> None:
    """Write RUN/report.html: the verdict, curves, and what the model sees."""
    with quick_imports():
        from sslvit.run.report import page
        from sslvit.runtime.run_folder import RunFolder

    print(f"Wrote {page.write(RunFolder(run.expanduser()))}.")
