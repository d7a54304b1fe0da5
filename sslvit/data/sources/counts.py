"""The numbers of samples that datasets state beside their tars.

They only help to estimate the length of a run, so any that are missing or wrong do no harm.
"""

import re
from contextlib import suppress
from typing import Any

from braceexpand import braceexpand

from sslvit.data.sources import parallel, remote
from sslvit.errors import RunError

_MOST_FILES = 256  # of img2dataset's, which has one for each tar


def stated(tars: list[str]) -> dict[str, int]:
    """By each tar's place in the list, as text, for JSON."""
    folder = remote.folder_of(tars[0])
    by_name = _of_timm(_read(remote.join(folder, "_info.json")))
    by_name = by_name or _read(remote.join(folder, "sizes.json"))  # OpenCLIP's
    if by_name:
        counts = [by_name.get(remote.name_of(tar)) for tar in tars]
    elif _of_img2dataset(tars[0]) is not None:
        counts = parallel.in_threads(_of_img2dataset, tars[:_MOST_FILES], threads=32)
    else:
        counts = []
    return {str(n): count for n, count in enumerate(counts) if type(count) is int and count >= 0}


def _of_timm(info: dict[str, Any]) -> dict[str, Any]:
    counts: dict[str, Any] = {}
    with suppress(AttributeError, KeyError, TypeError, ValueError):  # another tool's file
        for split in info["splits"].values():
            names = split["filenames"]
            names = braceexpand(names) if isinstance(names, str) else names
            counts.update(zip(names, split["shard_lengths"], strict=True))
    return counts


def _of_img2dataset(tar: str) -> Any:
    name = re.sub(r"\.tar$", "", remote.name_of(tar))
    return _read(remote.join(remote.folder_of(tar), f"{name}_stats.json")).get("successes")


def _read(url: str) -> dict[str, Any]:
    try:
        content = remote.read_json(url)
    except RunError:
        return {}
    return content if isinstance(content, dict) else {}
