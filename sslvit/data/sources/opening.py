"""Opening of DATA: from a path, pattern, URL or list of files to a source of samples."""

import glob
import math
import os
import re
import shlex
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from braceexpand import braceexpand

from sslvit.data.images.files import extension, is_image_file, known_extensions
from sslvit.data.sources import index, indexing, masks_beside, remote
from sslvit.data.sources.folder import LISTING as LISTING
from sslvit.data.sources.folder import (
    ImageFiles,
    ImageFolder,
    are_splits,
    number_classes,
    warn_about_layout,
)
from sslvit.data.sources.shards import Shards
from sslvit.data.sources.source import Relabelled, Source
from sslvit.data.targets import Targets
from sslvit.errors import InputError, require, some_of
from sslvit.runtime.console import say

Data = str | Path | Sequence[str | Path]
MAX_SHARDS = 1_000_000
_TARS = (".tar", ".tar.gz", ".tgz")
_MAX_SAMPLES = 5_000_000  # whose keys are read just to look for folders


class Tars(NamedTuple):
    """Tars that have no index yet, such as another tool's."""

    name: str
    locations: list[str]


def open_data(data: Data, given_as: str = "DATA", listing: int = LISTING) -> Source:
    """Open a dataset. `given_as` is the key or flag that held the path, for messages."""
    return opened(find(data, given_as, listing), listing)


def opened(found: Source | Tars, listing: int = LISTING) -> Source:
    """Turn what `find` returned into a source, indexing any tars. Refuse an empty one."""
    source = Shards(found.name, indexing.index_tars(*found)) if isinstance(found, Tars) else found
    kinds = ", ".join(sorted(known_extensions()))
    require(len(source), f"No images in {source.name}. sslvit reads {kinds}.")
    return with_folder_labels(source, listing) if listing > 1 else source


def find(data: Data, given_as: str, listing: int = LISTING) -> Source | Tars:
    """Resolve `data` to a source, or to tars that need an index, without reading any tar."""
    if not isinstance(data, str | os.PathLike):
        return _open_list(list(data), given_as)
    name = os.fspath(data)
    require(name, f"{given_as} is empty. Give the path of your data.")
    _refuse_pipe(name, given_as)
    if not remote.is_url(name) and (path := Path(name).expanduser()).exists():
        return _open_folder(path, listing) if path.is_dir() else _open_files(name, [str(path)])
    parts = remote.split(name)
    if len(parts) == 1 and remote.is_url(name):
        return _open_url(name, given_as)
    patterns = [part if remote.is_url(part) else str(Path(part).expanduser()) for part in parts]
    tars = [tar for pattern in patterns for tar in _expand(pattern, given_as)]
    return _open_files(remote.redact(name), list(dict.fromkeys(tars)))


def with_folder_labels(source: Source, listing: int = LISTING) -> Source:
    """Label the samples of unlabelled tars by their folders, if those look like classes."""
    if not isinstance(source, Shards) or source.classes or source.has_numbers:
        return source
    if len(source) > _MAX_SAMPLES or not all(shard.version for shard in source.shards):
        return source  # too many, or with an index that already fixes their labels
    parents = [key.removeprefix("./").rpartition("/")[0] for key in source.keys()]
    warn_about_layout(
        source.name, [], [], sorted({path.partition("/")[0] for path in parents} - {""})
    )
    folders = [unicodedata.normalize("NFC", path.rpartition("/")[2]) for path in parents]
    if not 1 < len(set(folders) - {""}) <= len(folders) / 2:
        return source
    if listing > 2 and are_splits(names := sorted(set(folders) - {""})):
        source.splits = names
        return source
    say(f"{source.name} has no labels but its folders, which are taken for the classes.")
    return Relabelled(source, Targets.from_labels(source.name, *number_classes(folders)))


def _open_list(files: list[str | Path], given_as: str) -> Source | Tars:
    require(files, f"{given_as} is an empty list. Give the paths of your images.")
    odd = {type(file).__name__ for file in files if not isinstance(file, str | os.PathLike)}
    require(not odd, f"{given_as} must list paths, not {some_of(sorted(odd))}. Save the images.")
    names = [os.fspath(file) for file in files]
    names = [name if remote.is_url(name) else str(Path(name).expanduser()) for name in names]
    absent = [name for name in names if not (remote.is_url(name) or Path(name).exists())]
    require(not absent, f"No file at {some_of(absent)}. Check the paths in {given_as}.")
    return _open_files(some_of([remote.redact(name) for name in names], 2), names)


def _refuse_pipe(data: str, given_as: str) -> None:
    if data.startswith("pipe:"):
        addresses = re.findall(r"[^\s'\"]*(?:://|\.tar)[^\s'\";|]*", data.removeprefix("pipe:"))
        address = remote.redact(addresses[0]) if addresses else "s3://bucket/{000..099}.tar"
        raise InputError(
            f"{given_as} is a pipe: command, and sslvit runs none. It fetches shards itself, so "
            f"give just their address, with any token that it needs: {shlex.quote(address)}"
        )


def _open_folder(path: Path, listing: int) -> Source | Tars:
    if packed := index.read_index(str(path)):
        return Shards(str(path), packed)
    folder = ImageFolder(path, listing)
    tars = [name for name in folder.other_files if name.lower().endswith(_TARS)]
    at_top = [name for name in tars if "/" not in name]
    # An array beside tars holds their labels or statistics.
    if folder.files and not (at_top and {*map(extension, folder.files)} == {"npy"}):
        require(
            not at_top,
            f"{path} holds both images and tars ({some_of(at_top)}). Give the tars as "
            f"{shlex.quote(str(path / '*.tar'))}, or move them out.",
        )
        masks_beside.say_left_out(folder.name, folder.mask_files)
        warn_about_layout(
            folder.name, folder.files, folder.other_files, folder.splits or folder.classes
        )
        return folder
    parquet = [name for name in folder.other_files if extension(name) == "parquet"]
    require(tars or not parquet, f"{path} holds Parquet files. Give it to sslvit pack first.")
    below = sorted({str((path / name).parent) for name in tars})
    require(at_top or not tars, f"{path} has shards in subfolders. Name one: {some_of(below)}.")
    return _open_tars(str(path), [str(path / name) for name in at_top]) if at_top else folder


def _open_url(url: str, given_as: str) -> Source | Tars:
    name = remote.redact(url)
    if remote.has_suffix(url, _TARS) or "{" in url or remote.is_pattern(url):
        return _open_tars(name, _expand(url, given_as))
    if packed := index.read_index(url):
        return Shards(name, packed)
    tars = [file for file in remote.expand(remote.join(url, "*")) if remote.has_suffix(file, _TARS)]
    require(
        tars,
        f"Found neither an {index.INDEX_FILE} nor tars at {name}. Check the address and your "
        f"credentials, or name them in {given_as}, as in '{name.rstrip('/')}/{{000..099}}.tar'.",
    )
    return _open_tars(name, tars)


def _expand(pattern: str, given_as: str) -> list[str]:
    """Return the files that a pattern with braces or wildcards names."""
    name = remote.redact(pattern)
    url = remote.is_url(pattern)
    # Counted first, because braceexpand lists each range in memory.
    ranges = re.findall(r"\{(-?\d+)\.\.(-?\d+)", pattern)
    counts = [abs(int(last) - int(first)) + 1 for first, last in ranges]
    counts += [group.count(",") + 1 for group in re.findall(r"\{[^{}]*\}", pattern)]
    require(math.prod(counts) <= MAX_SHARDS, f"{name} names over {MAX_SHARDS:,} shards. Check it.")
    try:
        parts = list(braceexpand(pattern, escape=False))
    except ValueError:
        raise InputError(f"No data at {name}, and its braces do not match.") from None
    require(
        url or parts != [pattern] or glob.has_magic(pattern) or Path(pattern).exists(),
        f"No data at {name}. Pack a folder of images there:\n"
        f"  sslvit pack IMAGE_FOLDER {shlex.quote(name)}\n"
        f"or point {given_as} at packed data, WebDataset tars or a folder of images.",
    )
    files: list[str] = []
    for part in parts:
        matches = remote.expand(part) if url else _glob(part)
        require(matches, f"No file matches {remote.redact(part)}. Check the pattern in {given_as}.")
        files += matches
    return list(dict.fromkeys(files))


def _glob(pattern: str) -> list[str]:
    """Return the sorted matches. A path that exists matches itself, even if it has brackets."""
    path = Path(pattern)
    base = next(
        parent for parent in (path, *path.parents) if parent.exists() or parent == parent.parent
    )
    if base == path:
        return [pattern]
    matches = glob.glob(str(path.relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207
    return sorted(str(base / name) for name in matches)


def _open_files(name: str, files: list[str]) -> Source | Tars:
    """Open the files as images, or as tars if none is an image."""
    local = [file for file in files if not remote.is_url(file)]
    folders = [file for file in local if Path(file).is_dir()]
    require(not folders, f"{some_of(folders, 2)}: no file. Give tars, images, or one folder.")
    images = {file for file in local if not remote.has_suffix(file, _TARS) and is_image_file(file)}
    if not images:
        return _open_tars(name, files)
    others = [remote.redact(file) for file in files if file not in images]
    require(not others, f"{name} has images beside {some_of(others, 2)}. Give only the images.")
    return ImageFiles(name, files)


def _open_tars(name: str, tars: list[str]) -> Source | Tars:
    # Part of a packed dataset needs no scan.
    folders = {remote.folder_of(tar) for tar in tars}
    if len(folders) == 1 and (packed := index.read_index(folder := folders.pop())):
        known = {shard.tar: shard for shard in packed.shards}
        wanted = [remote.join(folder, remote.name_of(tar)) for tar in tars]
        if all(tar in known for tar in wanted):
            return Shards(name, replace(packed, shards=[known[tar] for tar in wanted]))
    return Tars(name, tars)
