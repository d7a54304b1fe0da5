"""An image's tags as one class name, such as `["red", "round"]`, so that a label is one number."""

import json
from collections.abc import Iterable
from contextlib import suppress


def name_of(tags: Iterable[str]) -> str:
    return json.dumps(sorted(set(tags)), ensure_ascii=False)


def tags_of(name: str) -> list[str] | None:
    """None for the name of a plain class."""
    with suppress(ValueError):
        if name.startswith(('["', "[]")) and all(type(tag) is str for tag in json.loads(name)):
            return json.loads(name)
    return None


def tags_in(names: Iterable[str]) -> set[str]:
    return {tag for name in names for tag in tags_of(name) or ()}
