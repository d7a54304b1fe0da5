"""Indexing other people's tars: one scan each, kept in the cache or in a folder to share."""

import hashlib
import os
from collections import defaultdict
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from joblib import delayed

from sslvit.data.sources import cache, index, parallel, remote
from sslvit.data.sources.by_folder import LabelledByFolder
from sslvit.data.sources.index import INDEX, Index, Shard
from sslvit.data.sources.review import warn_if_several_splits
from sslvit.data.sources.shards import Shards
from sslvit.data.sources.source import Source
from sslvit.data.sources.tars import Findings
from sslvit.errors import InputError, require, some_of
from sslvit.runtime import hardware, storage
from sslvit.runtime.console import Progress, warn

_SCAN_ALONE = 1 << 30  # bytes; for fewer, starting workers takes longer than the scan


def index_tars(name: str, tars: list[str]) -> Index:
    files = parallel.in_threads(describe, tars)
    _scan_new([file for file in files if not _was_scanned(file)])

    shards = []
    names = []
    remarks: dict[str, list[str]] = defaultdict(list)
    shared: dict[int, str] = {}
    masked = set()  # whether each labelled tar has masks
    for file in files:
        shard, findings = indexed(file)
        own = {int(label): text for label, text in findings.classes.items()}
        if any(shared.get(label, text) != text for label, text in own.items()):
            shared = {}  # from another packed dataset, with its own numbering
        shared.update(own)
        masked |= {findings.has_masks} if own else set()
        shards.append(shard)
        names.append(shared)
        for remark, members in findings.remarks.items():
            remarks[remark] += members
    require(len(masked) < 2, f"Some tars of {name} have masks, and some classes. Give one kind.")
    for remark, members in remarks.items():
        warn(f"{name} has {remark}: {some_of(members)}.")
    warn_if_several_splits(name, [remote.name_of(tar) for tar in tars])

    numberings = {id(numbering): numbering for numbering in names}.values()  # most are shared
    classes = {text for numbering in numberings for text in numbering.values()}
    by_number = all(text.isdecimal() for text in classes)
    ordered = sorted(classes, key=int if by_number else None)
    return Index(shards, ordered, names, has_masks=any(masked))


def write_shareable(source: Source, out: Path) -> None:
    """A folder that stands for these tars, so that nobody has to scan them again."""
    tars = source.whole if isinstance(source, LabelledByFolder) else source
    if not isinstance(tars, Shards):
        raise InputError(f"{source.name} holds images, not tars. Use sslvit pack.")
    require(
        not (tars.has_masks and tars.is_renumbered()),
        f"The masks in {source.name} are from packs with different classes. Index each apart.",
    )
    require(
        all(shard.tar == shard.name for shard in tars.shards),
        "These addresses hold a password or a query, which an index would pass on. "
        "Give the credentials in the environment or in ~/.netrc.",
    )
    with storage.new_folder(out) as folder:
        entries, starts = [], np.cumsum([0, *tars.shard_sizes])
        for number, shard in enumerate(tars.shards):
            arrays, samples = shard.arrays(), slice(*starts[number : number + 2])
            labels = tars.labels_in(number) if tars is source else source.labels()[samples]
            arrays["rows"]["label"] = labels
            digest = index.write_table(Path(index.table_of(str(folder), number)), arrays)
            url = remote.is_url(shard.tar)
            file = shard.tar if url else os.path.relpath(Path(shard.tar).resolve(), out.resolve())
            entries.append(index.entry_of(replace(shard, digest=digest), file))
        index.write_index(folder, entries, source.classes, **source.facts())


def describe(tar: str) -> cache.File:
    if remote.is_url(tar):
        size, stamp = remote.describe(tar)
    else:
        status = Path(tar).stat()
        size, stamp = status.st_size, f"{Path(tar).resolve()} {status.st_mtime_ns}"
    return cache.File(tar, f"{size} {stamp}", size, room=size or 0)


def _table(file: cache.File) -> Path:
    where = file.location if remote.is_url(file.location) else ""
    identity = os.fsencode(f"{where} {file.version} {INDEX.version}")
    return cache.home() / "index" / f"{hashlib.sha256(identity).hexdigest()}.npz"


def _was_scanned(file: cache.File) -> bool:
    return _table(file).exists() and _table(file).with_suffix(".json").exists()


def indexed(file: cache.File) -> tuple[Shard, Findings]:
    table = _table(file)
    summary = table.with_suffix(".json")
    if not _was_scanned(file):
        storage.make_folder(table.parent)
        with storage.locked(table.with_suffix(".lock")):
            if not _was_scanned(file):
                shard, findings = _scan(file, table)
                if cache.is_gzipped(file.location):  # the scan saw it unpacked
                    shard = replace(shard, size=file.size or 0)
                entry = index.entry_of(shard, shard.name)
                INDEX.write(summary, entry | {"findings": asdict(findings)})
    entry = INDEX.read(summary)
    shard = index.shard_of(entry, file.location, str(table), file.version)
    return shard, Findings(**entry["findings"])


def _scan(file: cache.File, table: Path, fetch_again: bool = True) -> tuple[Shard, Findings]:
    with file.open() as stream:
        try:
            return index.scan(stream, file.location, table)
        except InputError:
            file.forget()
            if not (fetch_again and remote.is_url(file.location)):
                raise
    # Without a size, a download that was cut looks whole.
    return _scan(file, table, fetch_again=False)


def _scan_new(new: list[cache.File]) -> None:
    # Ranks that share a cache start at different tars, and so share the work.
    first = len(new) * int(os.environ.get("RANK", "0")) // int(os.environ.get("WORLD_SIZE", "1"))
    jobs = (delayed(indexed)(file) for file in new[first:] + new[:first])
    workers = hardware.cores() if sum(file.room for file in new) > _SCAN_ALONE else 1
    workers = min(workers, max(len(new), 1))
    with parallel.in_processes(jobs, workers) as scans, Progress("Indexing", len(new)) as progress:
        for _ in scans:
            progress.advance(1)
