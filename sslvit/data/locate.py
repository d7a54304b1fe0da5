"""From what the user calls DATA to a source of samples."""

import glob
import shlex
from pathlib import Path

from braceexpand import UnbalancedBracesError, braceexpand

from sslvit.console import Progress
from sslvit.data import index
from sslvit.data.folder import Folder
from sslvit.data.images import EXTENSIONS
from sslvit.data.shards import Shards
from sslvit.data.source import Source
from sslvit.errors import InputError, require, some_of

MAX_SHARDS = 1_000_000


def open_data(data: str | Path) -> Source:
    name = str(data)
    require("://" not in name, "sslvit reads local data only. Download the shards first.")
    path = Path(name).expanduser()
    if path.is_dir():
        source = _open_folder(path)
    else:
        source = _open_tars(name, [path] if path.exists() else _expand(str(path)))
    require(len(source), f"No images in {name}. sslvit reads {', '.join(sorted(EXTENSIONS))}.")
    return source


def _open_folder(path: Path) -> Source:
    if packed := index.read_index(path):
        shards, classes = packed
        return Shards(str(path), shards, dict(enumerate(classes)))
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


def _expand(pattern: str) -> list[Path]:
    paths: list[Path] = []
    try:
        for part in braceexpand(pattern):
            matches = sorted(glob.glob(part, recursive=True))  # noqa: PTH207 (it may be absolute)
            require(
                matches,
                f"No data at {part}. Pack a folder of images there:\n"
                f"  sslvit pack IMAGE_FOLDER {shlex.quote(part)}\n"
                "or give the path of packed data, WebDataset tars or a folder of images."
                if part == pattern and not glob.has_magic(part)
                else f"No file matches {part}. Check the pattern, or make shards with `sslvit pack`.",
            )
            paths += map(Path, matches)
            require(len(paths) <= MAX_SHARDS, f"{pattern} names over {MAX_SHARDS:,} shards.")
    except UnbalancedBracesError:
        raise InputError(f"No data at {pattern}, and its braces do not match.") from None
    return list(dict.fromkeys(paths))


def _open_tars(name: str, tars: list[Path]) -> Source:
    # Part of a packed set keeps that set's class and file names.
    if len({tar.parent for tar in tars}) == 1 and (packed := index.read_index(tars[0].parent)):
        known = {shard.path: shard for shard in packed[0]}
        if all(tar in known for tar in tars):
            return Shards(name, [known[tar] for tar in tars], dict(enumerate(packed[1])))

    shards, labels = [], set()
    with Progress("Indexing", len(tars)) as progress:
        for tar in tars:
            shard, its_labels = index.index_foreign(tar)
            shards.append(shard)
            labels.update(its_labels)
            progress.advance(1)
    return Shards(name, shards, {label: str(label) for label in sorted(labels)})
