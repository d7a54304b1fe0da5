"""The `sslvit` command. Each command imports its own work, so that `--help` is instant."""

import io
import os
import re
import sys
from collections import Counter
from typing import Annotated, NoReturn

import typer
from typer import Option

from sslvit import __version__
from sslvit.cli import curating, data, inference, scoring, training
from sslvit.errors import InputError, Interrupted, RunError, Stopped, require
from sslvit.runtime import clock, faults, interrupts
from sslvit.runtime.console import is_main

app = typer.Typer(
    help="Fit, adapt or pretrain vision transformers on your images, score them and export them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.command()(curating.audit)
app.command()(curating.select)
app.command()(training.fit)
app.command()(training.adapt)
app.command()(training.distill)
app.command()(training.demo)
app.command()(data.pack)
app.command()(data.split)
app.command()(data.index)
for _command in (training.pretrain, training.finetune):  # they explain unknown options themselves
    app.command(context_settings={"ignore_unknown_options": True})(_command)
app.command()(scoring.knn)
app.command()(scoring.probe)
app.command()(scoring.compare)
app.command()(training.report)
app.command()(inference.embed)
app.command()(curating.search)
app.command()(inference.predict)
app.command()(inference.export)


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


def main(command: str | None = None) -> None:
    """Run the command line, or the one `command` that a launched module stands for."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # file names need not be valid in its encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with clock.running(), interrupts.interruptible(), faults.explained_paths():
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
    """Refuse `key=a{0..9}.tar` that a shell made into ten words: only the last would count."""
    keys = Counter(match[1] for word in words if (match := re.match(r"([\w.-]+)=.*\.tar\b", word)))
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
