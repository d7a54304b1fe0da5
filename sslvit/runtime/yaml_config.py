"""Typed settings from a YAML file and dotted overrides. Each schema lives beside its reader."""

import dataclasses
import io
import re
import typing
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import yaml
from omegaconf import ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sslvit.errors import InputError, require, suggestion
from sslvit.runtime import faults
from sslvit.runtime.ranges import Range

T = TypeVar("T")
Settings = dict[str, Any]  # by dotted key

MAX_CONFIG_BYTES = 1 << 20
MAX_INTERPOLATIONS = 20
_TEXT = (str, str | None)
# YAML takes 064 for octal, 1:30 for base 60 and 1.000 for one.
_MISREAD_NUMBER = re.compile(r"[-+]?(0[\d_]+|\d+(:\d+)+|[1-9]\d{0,2}\.000)")
_PACKAGE = Path(__file__).parent.parent
# A wheel carries the recipes inside the package; a checkout has them beside it.
RECIPES = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


class Override(str):
    """The value of an override: text, until its key's type says how to read it."""


def recipes() -> dict[str, Path]:
    paths = sorted(RECIPES.rglob("*.yaml"))
    return {path.relative_to(RECIPES).with_suffix("").as_posix(): path for path in paths}


def find(config: str | Path) -> Path:
    path, shipped = Path(config).expanduser(), recipes()
    if path.is_file():
        return path
    name = path.as_posix().removeprefix("configs/").removesuffix(".yaml")
    require(
        name in shipped,
        f"{config} is neither a file nor a shipped recipe.{suggestion(name, shipped)} "
        f"The recipes are {', '.join(shipped)}.",
    )
    return shipped[name]


def read(config: str | Path, overrides: Iterable[str] = ()) -> Settings:
    """Return the settings of a file or recipe with `key=value` overrides, not yet type-checked."""
    path = find(config)
    require(path.stat().st_size <= MAX_CONFIG_BYTES, f"{path} is over 1 MB: too big for a config.")
    try:
        with path.open("rb") as stream:
            OmegaConf.load(stream)  # first as it is, so that an error names the right line
        loaded = OmegaConf.load(io.StringIO(_quote_misread_numbers(path.read_bytes())))
        # Each one may double the text.
        count = str(OmegaConf.to_container(loaded)).count("${")
        require(count <= MAX_INTERPOLATIONS, f"{path} has over {MAX_INTERPOLATIONS} ${{...}}.")
        tree = OmegaConf.to_container(loaded, resolve=True)
    except (OSError, RecursionError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"Cannot read {path} as YAML: {error}") from None
    if not isinstance(tree, dict):
        raise InputError(f"{path} must hold `key: value` lines, as the shipped recipes do.")

    settings: Settings = {}
    for key, value in _leaves(tree):
        require(key not in settings, f"{path} sets {key} twice. Keep one.")
        settings[key] = value
    for override in overrides:
        faults.check_utf8(override)
        key, equals, text = override.partition("=")
        require("://" not in key, "An address needs its key before it, as in data.train=ADDRESS.")
        require(
            key and equals,
            f"Cannot read the override {override!r}. Write key=value with no spaces, "
            "such as train.epochs=10.",
        )
        settings[key.strip().lower()] = Override(text)
    return settings


def build(defaults: T, settings: Settings) -> T:
    """Return a copy of the dataclass `defaults` with `settings` checked and applied."""
    types = dict(_field_types(defaults, with_ranges=False))
    declared = dict(_field_types(defaults, with_ranges=True))
    node = OmegaConf.structured(defaults)
    for key, value in settings.items():
        inside = [known for known in types if known.startswith(f"{key}.")]
        if inside and value is None:  # a section whose lines are all commented out
            continue
        require(not inside, f"{key} is a section. Set its keys: {', '.join(inside)}.")
        require(key in types, f"Unknown key {key}.{_suggest_key(key, types)}")
        require(
            types[key] not in _TEXT or value is None or isinstance(value, str),
            f"{key} must be text, and YAML reads it as {value!r}. Put it in quotes.",
        )
        try:
            OmegaConf.update(node, key, _escape(_coerce(types[key], value)), merge=False)
            converted = OmegaConf.select(node, key, throw_on_missing=True)
        except (OmegaConfBaseException, yaml.YAMLError, TypeError):
            raise InputError(f"{key} must be {_type_name(types[key])}, not {value!r}.") from None
        _check_ranges(key, converted, declared[key])
    return typing.cast(T, OmegaConf.to_object(node))


def flatten(config: Any) -> Settings:
    return dict(_leaves(dataclasses.asdict(config)))


def to_yaml(config: Any) -> str:
    return OmegaConf.to_yaml(_escape(dataclasses.asdict(config)))


def _leaves(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = prefix + str(name).strip().lower()
        if value == {}:
            yield key, None
        elif isinstance(value, Mapping):
            yield from _leaves(value, f"{key}.")
        else:
            yield key, value


def _field_types(section: Any, with_ranges: bool, prefix: str = "") -> Iterator[tuple[str, Any]]:
    hints = typing.get_type_hints(type(section), include_extras=with_ranges)
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            yield from _field_types(value, with_ranges, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, hints[field.name]


def _check_ranges(key: str, value: Any, hint: Any) -> None:
    value = list(value) if isinstance(value, ListConfig) else value
    for rule in getattr(hint, "__metadata__", ()):
        if isinstance(rule, Range) and value is not None:
            require(rule.admits(value), f"{key} must be {rule.words}, not {value}.")


def _quote_misread_numbers(text: str | bytes) -> str:
    """Quote the numbers that YAML would misread, so that their key's type reads or refuses them."""
    events = list(yaml.parse(text))
    for event in events:
        if isinstance(event, yaml.ScalarEvent) and _MISREAD_NUMBER.fullmatch(event.value):
            event.style, event.implicit = "'", (False, True)
    return yaml.emit(events, allow_unicode=True)


def _coerce(hint: Any, value: Any) -> Any:
    if isinstance(value, Override):
        if hint is str or (hint in _TEXT and value not in ("", "null")):
            return str(value)  # a path stays as typed, whatever YAML would make of it
        parsed = OmegaConf.from_dotlist([f"value={_quote_misread_numbers(str(value))}"])
        value = OmegaConf.to_container(parsed)["value"]  # type: ignore[call-overload,index]
    if typing.get_origin(hint) is Literal and isinstance(value, str):
        value = value.strip().lower()
        return {str(choice).lower(): choice for choice in typing.get_args(hint)}.get(value, value)
    options = (hint, *typing.get_args(hint))
    if list[int] in options and int not in options and isinstance(value, int):  # one band
        value = [value]
    if isinstance(value, str) and any(typing.get_origin(option) is list for option in options):
        items = [item.strip() for item in value.split(",")]
        value = items if len(items) > 1 or int not in options else value
    return _whole_numbers(value) if int in options or list[int] in options else value


def _whole_numbers(value: Any) -> Any:
    if isinstance(value, list):
        return [_whole_numbers(item) for item in value]
    if isinstance(value, float) and value.is_integer():  # 1e5 steps
        return int(value)
    return int(value) if isinstance(value, str) and value.strip().isdecimal() else value


def _escape(value: Any) -> Any:
    """Keep OmegaConf from taking `${` in finished text for an interpolation."""
    if isinstance(value, dict):
        return {key: _escape(item) for key, item in value.items()}
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _suggest_key(key: str, known: Iterable[str]) -> str:
    section, _, name = key.rpartition(".")
    elsewhere = [other for other in known if other.rpartition(".")[2] == name]
    beside = [other for other in known if other.rpartition(".")[0] == section]
    if elsewhere:
        return f" Did you mean {' or '.join(elsewhere)}?"
    return suggestion(key, known) + (f" The keys there are {', '.join(beside)}." if beside else "")


def _type_name(hint: Any) -> str:
    words = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    if hint in words:
        return words[hint]
    parts = typing.get_args(hint)
    if typing.get_origin(hint) is Literal:
        return "one of " + ", ".join(str(part).lower() for part in parts)
    if typing.get_origin(hint) is list:
        return f"a list [a, b], each {_type_name(parts[0])}"
    return " or ".join(_type_name(part) for part in parts if part is not type(None))
