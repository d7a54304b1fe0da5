"""The commands that train, and report on a run."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sslvit.errors import require, some_of

Config = Annotated[str, Option(help="A YAML file, or a shipped recipe such as mae_vit_b.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as data.train=shards.")
]
DryRun = Annotated[bool, Option("--dry-run", help="Try every stage briefly; keep nothing.")]


def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where to work.")] = Path("sslvit-demo"),
) -> None:
    """Pack, pretrain, score and export on small built-in data."""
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


def report(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder, finished or live.")],
) -> None:
    """Write RUN/report.html: the verdict, curves, and what the model sees."""
    from sslvit.run.report import page
    from sslvit.runtime.run_folder import RunFolder

    print(f"Wrote {page.write(RunFolder(run.expanduser()))}.")
