"""From what the user calls DATA to a source of samples."""

import glob
import math
import os
import re
import shlex
from pathlib import Path

from braceexpand import braceexpand
from joblib import Parallel, delayed

from sslvit import hardware
from sslvit.console import Progress, warn
from sslvit.data import index
from sslvit.data.folder import Folder
from sslvit.data.images import EXTENSIONS, is_image_name
from sslvit.data.shards import Shards
from sslvit.data.source import Source
from sslvit.errors import InputError, require, some_of

MAX_SHARDS = 1_000_000
_SCAN_ALONE = 1 << 30  # bytes; for fewer, starting workers takes longer than the scan


def open_data(data: str | Path, given_as: str = "DATA") -> Source:
    """`given_as` is the key or flag that held the path, for messages."""
    name = str(data)
    require(name, f"{given_as} is empty. Give the path of your data.")
    require("://" not in name, "sslvit reads local data only. Download the shards first.")
    path = Path(name).expanduser()
    if path.is_dir():
        source = _open_folder(path)
    else:
        source = _open_tars(name, [path] if path.exists() else _expand(str(path), given_as))
    require(len(source), f"No images in {name}. sslvit reads {', '.join(sorted(EXTENSIONS))}.")
    return source


def _open_folder(path: Path) -> Source:
    if packed := index.read_index(path):
        shards, classes = packed
        return Shards(str(path), shards, classes)
    folder = Folder(path)
    tars = [name for name in folder.other_files if name.lower().endswith((".tar", ".tar.gz"))]
    at_top = [name for name in tars if "/" not in name]
    if folder.files:
        require(
            not at_top,
            f"{path} holds both images and tars ({some_of(at_top)}). Give the tars as "
            f"{shlex.quote(str(path / '*.tar'))}, or move them out.",
        )
        return folder
    below = sorted({str((path / name).parent) for name in tars})
    require(at_top or not tars, f"{path} has shards in subfolders. Name one: {some_of(below)}.")
    return _open_tars(str(path), [path / name for name in at_top]) if at_top else folder


def _expand(pattern: str, given_as: str) -> list[Path]:
    # Counted first, because braceexpand lists each range in memory.
    ranges = re.findall(r"\{(\d+)\.\.(\d+)", pattern)
    count = math.prod(abs(int(last) - int(first)) + 1 for first, last in ranges)
    require(count <= MAX_SHARDS, f"{pattern} names over {MAX_SHARDS:,} shards. Check its range.")
    try:
        parts = list(braceexpand(pattern, escape=False))
    except ValueError:
        raise InputError(f"No data at {pattern}, and its braces do not match.") from None
    require(
        parts != [pattern] or glob.has_magic(pattern),
        f"No data at {pattern}. Pack a folder of images there:\n"
        f"  sslvit pack IMAGE_FOLDER {shlex.quote(pattern)}\n"
        f"or point {given_as} at packed data, WebDataset tars or a folder of images.",
    )
    paths: list[Path] = []
    for part in parts:
        matches = sorted(glob.glob(part, recursive=True))  # noqa: PTH207 (it may be absolute)
        require(matches, f"No file matches {part}. Check the pattern in {given_as}.")
        paths += map(Path, matches)
    return list(dict.fromkeys(paths))


def _open_tars(name: str, tars: list[Path]) -> Source:
    strays = [str(tar) for tar in tars if tar.is_dir() or is_image_name(tar.name)]
    require(not strays, f"{some_of(strays, 2)}: not a tar. Give tars, or one folder of images.")
    # Part of a packed set keeps that set's class and file names.
    if len({tar.parent for tar in tars}) == 1 and (packed := index.read_index(tars[0].parent)):
        known = {shard.path: shard for shard in packed[0]}
        if all(tar in known for tar in tars):
            return Shards(name, [known[tar] for tar in tars], packed[1])

    _scan_new(tars)
    shards: list[index.Shard] = []
    names: list[dict[int, str]] = []
    shared: dict[int, str] = {}
    without_image, several_images = [], []
    for tar in tars:
        shard, findings = index.index_foreign(tar)
        its = {int(label): text for label, text in findings.classes.items()}
        if any(shared.get(label, text) != text for label, text in its.items()):
            shared = {}  # from another packed set, with its own numbering
        shared.update(its)
        shards.append(shard)
        names.append(shared)
        without_image += findings.without_image
        several_images += findings.several_images
    if without_image:
        warn(f"{name} has entries without an image, which are left out: {some_of(without_image)}.")
    if several_images:
        warn(f"{name} has keys with several images, each now a sample: {some_of(several_images)}.")
    classes = {text for each in {id(n): n for n in names}.values() for text in each.values()}
    by_number = all(text.isdecimal() for text in classes)
    return Shards(name, shards, sorted(classes, key=int if by_number else None), names)


def _scan_new(tars: list[Path]) -> None:
    new = [tar for tar in tars if not index.is_cached(tar)]
    # Ranks that share a cache start at different tars, and so share the work.
    first = len(new) * int(os.environ.get("RANK", "0")) // int(os.environ.get("WORLD_SIZE", "1"))
    jobs = (delayed(index.index_foreign)(tar) for tar in new[first:] + new[:first])
    workers = hardware.cores() if sum(tar.stat().st_size for tar in new) > _SCAN_ALONE else 1
    with Progress("Indexing", len(new)) as progress:
        for _ in Parallel(workers, return_as="generator")(jobs):
            progress.advance(1)
