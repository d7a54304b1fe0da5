"""Writes the manual's pages of commands, config keys and Python functions, from the code itself."""

import dataclasses
import inspect
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import typer

import sslvit
from sslvit import cli, objectives
from sslvit.data.labels.options import LabelKeywords
from sslvit.run.config import RunConfig
from sslvit.run.resuming import FREE_KEYS

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
LABEL_KEYS = list(LabelKeywords.__annotations__)
PAPERS = ["mae", "crossmae", "simmim", "dino", "dinov2"]  # first, since they explain shared keys


def commands() -> list[str]:
    found = typer.main.get_command(cli.app).commands
    rows = {
        name: {each.name: _flag(each, found[name]) for each in found[name].params} for name in found
    }
    uses = Counter(row for each in rows.values() for row in each.values())
    variants = {}  # of each flag, its commonest wording
    for row, _ in uses.most_common():
        variants.setdefault(row[0].split()[0], row)
    shared = {row: flag for flag, row in variants.items() if uses[row] > 2}

    parts = [
        "# Commands",
        "[DATA](data.md) is a dataset, and [MODEL](models.md) a model. A command exits with 2 for "
        "wrong input, 1 for a failure, and 128 plus the number of any signal that stopped it.",
    ]
    for name, command in found.items():
        arguments = [each.metavar for each in command.params if each.param_type_name == "argument"]
        parts += [f"## {name}", f"`{' '.join(['sslvit', name, *arguments])}`", command.help]
        own = [row for row in rows[name].values() if row not in shared]
        parts += [_list(dict(own))] if own else []
        labelled = set(LABEL_KEYS) <= rows[name].keys()
        flags = [
            f"`{shared[row]}`"
            for key, row in rows[name].items()
            if row in shared and shared[row].startswith("--") and key not in LABEL_KEYS
        ]
        if flags := flags + ["those for labels"] * labelled:
            parts.append(f"[Shared flags](#shared-flags): {', '.join(flags)}.")
    for_labels = [rows["pack"][key] for key in LABEL_KEYS]
    others = [row for row in shared if row not in for_labels]
    parts += ["## Shared flags", _list(dict(sorted(others)))]
    return [*parts, "For [labels](labels.md):", _list(dict(for_labels))]


def _flag(parameter: Any, command: Any) -> tuple[str, str]:
    text = re.sub(r" +\[default: (.*)\]", r" Default: \1.", parameter.help or "")
    if parameter.param_type_name == "argument":
        return parameter.metavar, text
    kind = str(inspect.signature(command.callback).parameters[parameter.name].annotation)
    choices = "|".join(re.findall(r"'(\w+)'", kind))  # of a Literal
    value = "" if parameter.is_flag else choices or parameter.metavar or parameter.name.upper()
    name = " ".join([", ".join([*parameter.opts, *parameter.secondary_opts]), value]).strip()
    if parameter.required:
        text += " Required."
    elif parameter.default is not None and not parameter.is_flag:
        text += f" Default: `{parameter.default}`."
    return name, text


def config() -> list[str]:
    parts = [
        "# Config keys",
        "A config is a YAML file, which may use OmegaConf's `${...}`. On the command line, "
        "`key=value` overrides it: `null` unsets a key, and a list is `[a,b]`. An unknown key or a "
        "wrong value is an error. These defaults hold where the file is silent. Keys marked † may "
        "change when a run resumes.",
        _keys("", RunConfig(), ["output_dir", "seed"]),
    ]
    for section in ("data", "backbone", "optim", "train"):
        defaults = getattr(RunConfig(), section)
        names = [each.name for each in dataclasses.fields(defaults) if each.name not in LABEL_KEYS]
        parts += [f"## {section}", _keys(f"{section}.", defaults, names)]
        if section == "data":
            listed = ", ".join(_key(f"data.{name}") for name in LABEL_KEYS)
            parts.append(f"{listed} are the [flags for labels](commands.md#shared-flags).")

    parts += [
        "## objective",
        "`objective.name` is one of these, or [your own](../guides/own-objective.md). A key that "
        "an earlier objective explains is only listed with its default.",
    ]
    known, shown = objectives.available(), set()
    for name in dict.fromkeys([*PAPERS, *known]):
        defaults = known[name].Config()
        meanings, own, others = _meanings(type(defaults)), [], []
        for key in (each.name for each in dataclasses.fields(defaults) if each.name != "name"):
            if key in meanings and (key, meanings[key]) not in shown:
                own.append(key)
                shown.add((key, meanings[key]))
            else:
                assert key in dict(shown), f"No docstring explains objective.{key}."
                others.append(f"`{key}={_value(getattr(defaults, key))}`")
        parts += [f"### {name}", _keys("objective.", defaults, own)]
        parts += [f"Also {', '.join(others)}."] if others else []
    return parts


def _keys(prefix: str, defaults: Any, names: list[str]) -> str:
    meanings = _meanings(type(defaults))
    keys = {name: _key(prefix + name, _value(getattr(defaults, name))) for name in names}
    rows = [f"| {key} | {meanings[name]} |" for name, key in keys.items()]
    return "\n".join(["| Key and default | Meaning |", "|---|---|", *rows])


def _key(name: str, default: str | None = None) -> str:
    return f"`{name}{'' if default is None else '=' + default}`" + "†" * (name in FREE_KEYS)


def _value(value: object) -> str:
    return json.dumps(value, separators=(",", ":")).replace('"', "")


def _meanings(kind: type) -> dict[str, str]:
    documents = (inspect.cleandoc(base.__doc__ or "") for base in reversed(kind.__mro__))
    return {name: text for document in documents for name, text in _entries(document).items()}


def python() -> list[str]:
    functions = {name: getattr(sslvit, name) for name in sslvit.__all__ if name.islower()}
    arguments = {name: _entries(inspect.getdoc(each)) for name, each in functions.items()}
    uses = Counter(entry for each in arguments.values() for entry in each.items())
    shared = {name: text for (name, text), count in reversed(uses.most_common()) if count > 1}
    parts = [
        "# Python functions",
        "Only these names, [`sslvit.Objective`](../guides/own-objective.md), `sslvit.InputError` "
        "and `sslvit.RunError` are public. See the [example](../guides/python.md), and the "
        "[shared arguments](#shared-arguments).",
    ]
    for name, function in functions.items():
        signature = inspect.signature(function)
        plain = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        call = re.sub(r"PosixPath\((.*?)\)", r"\1", str(inspect.Signature(plain)))
        summary = inspect.getdoc(function).partition("Args:")[0].strip()
        parts += [f"## {name}", f"`sslvit.{name}{call}`", summary]
        own = {key: text for key, text in arguments[name].items() if shared.get(key) != text}
        parts += [_list(own)] if own else []
    for_labels = {key: shared.pop(key) for key in LABEL_KEYS}
    parts += ["## Shared arguments", _list(dict(sorted(shared.items())))]
    listed = ", ".join(f"`{key}`" for key in for_labels)
    return [*parts, f"`label_options` are {listed}, as the [flags](commands.md#shared-flags)."]


def _entries(docstring: str) -> dict[str, str]:
    """Return what a docstring's `Args` or `Attributes` say of each name."""
    found = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", docstring, re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in found}


def _list(entries: dict[str, str]) -> str:
    return "\n".join(f"- `{name}`: {text}" for name, text in entries.items())


def pages() -> dict[Path, str]:
    note = "<!-- tools/write_reference.py writes this page. -->"
    return {
        FOLDER / f"{page.__name__}.md": "\n\n".join([*page(), note]) + "\n"
        for page in (commands, config, python)
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
