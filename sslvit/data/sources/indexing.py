"""Indexing of tars that come without an index: one scan each, cached or saved to share."""

import hashlib
import json
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from sslvit.data.sources import cache, index, parallel, remote
from sslvit.data.sources.folder import warn_if_several_splits
from sslvit.data.sources.index import INDEX, Index, Shard, Table
from sslvit.data.sources.shards import Shards
from sslvit.data.sources.source import Relabelled, Source, digest_of
from sslvit.data.sources.tars import Findings
from sslvit.data.targets import sort_classes
from sslvit.errors import InputError, RunError, require, some_of
from sslvit.runtime import hardware, storage
from sslvit.runtime.console import Progress, warn
from sslvit.runtime.storage import Json

_SCAN_ALONE = 1 << 30  # bytes; for fewer, starting workers takes longer than the scan


@dataclass(frozen=True)
class _Scanned(Shard):
    """A tar that sslvit has scanned, and scans again if the cached table is lost or damaged."""

    time: float = 0.0  # of the scan
    held: Table = field(default_factory=dict, compare=False)  # if not cached

    def arrays(self) -> Table:
        if arrays := dict(self.held) or self.cached_arrays():
            return arrays
        again, _ = _scan_once(self.file, lambda shard: shard.cached_arrays() is not None)
        require(
            again.digest == self.digest,
            f"{self.name} has changed since it was indexed. Run the command again.",
        )
        self.held.update(again.held)
        return dict(again.held) or Shard.arrays(again)

    def cached_arrays(self) -> Table | None:
        try:
            return Shard.arrays(replace(self, version=""))  # which then leaves the file alone
        except InputError:
            return None


Scan = tuple[_Scanned, Findings]


def index_tars(name: str, tars: list[str], opened: float | None = None) -> Index:
    """Index the tars. `opened` is as for `index_tar`, and by default now."""
    scans = _index_all(parallel.in_threads(describe, tars), opened or time.time())

    shards: list[Shard] = []
    names = []
    remarks: dict[str, list[str]] = defaultdict(list)
    shared: dict[int, str] = {}
    masked = set()  # whether each labelled tar has masks
    for shard, findings in scans:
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
    has_numbers = any(findings.has_numbers for _, findings in scans)
    require(not (has_numbers and classes), f"Only some tars of {name} have numbers. Give one kind.")
    return Index(
        shards, sort_classes(classes), names, has_masks=any(masked), has_numbers=has_numbers
    )


def write_shareable(source: Source, out: Path) -> None:
    """Write an index of these tars to `out`, so that nobody has to scan them again."""
    tars = source.whole if isinstance(source, Relabelled) else source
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
            arrays, labels = shard.arrays(), source.labels(range(*starts[number : number + 2]))
            arrays["rows"] = arrays["rows"].copy()
            arrays["rows"]["label"] = labels
            digest = index.write_table(Path(index.table_of(str(folder), number)), arrays)
            url = remote.is_url(shard.tar)
            file = shard.tar if url else os.path.relpath(Path(shard.tar).resolve(), out.resolve())
            entries.append(index.entry_of(replace(shard, digest=digest), file))
        index.write_index(folder, entries, source.classes, **source.reading_options())


def describe(tar: str) -> cache.File:
    """Return the tar as a `cache.File`, whose version changes when the tar does."""
    if remote.is_url(tar):
        size, stamp = remote.describe(tar)
    else:
        status = Path(tar).stat()
        size = status.st_size
        stamp = f"{Path(tar).resolve()} {status.st_mtime_ns} {status.st_ctime_ns}"
    return cache.File(tar, f"{size} {stamp}", size, room=size or 0, versioned=bool(stamp))


def index_tar(file: cache.File, opened: float) -> Scan:
    """Return the tar's cached index, or else scan it.

    Args:
        opened: When the dataset was opened. An earlier scan does not count if the tar's server
            gives no ETag or date, since nothing would show that the tar has changed.
    """
    is_good = _is_current(file, opened)
    return _cached_scan(file, is_good) or _scan_once(file, is_good)


def _index_all(files: list[cache.File], opened: float) -> list[Scan]:
    done = {file: scan for file in files if (scan := _cached_scan(file, _is_current(file, opened)))}
    new = [file for file in files if file not in done]
    # Ranks that share a cache start at different tars, and so share the work.
    first = len(new) * int(os.environ.get("RANK", "0")) // int(os.environ.get("WORLD_SIZE", "1"))
    new = new[first:] + new[:first]
    jobs = (partial(index_tar, file, opened) for file in new)
    workers = hardware.cores() if sum(file.room for file in new) > _SCAN_ALONE else 1
    workers = min(workers, max(len(new), 1))
    with parallel.in_processes(jobs, workers) as scans, Progress("Indexing", len(new)) as progress:
        for file, scan in zip(new, scans, strict=True):
            done[file] = scan
            progress.advance(1)
    return [done[file] for file in files]


def _is_current(file: cache.File, opened: float) -> Callable[[_Scanned], bool]:
    return lambda shard: file.versioned or shard.time >= opened


def _table_path(file: cache.File) -> Path:
    where = file.location if remote.is_url(file.location) else ""
    identity = os.fsencode(f"{where} {file.version} {INDEX.version}")
    return cache.home() / "index" / f"{hashlib.sha256(identity).hexdigest()}.npz"


def _cached_scan(file: cache.File, is_good: Callable[[_Scanned], bool]) -> Scan | None:
    """Return the cached scan, unless it is absent, damaged or not good."""
    table = _table_path(file)
    with suppress(OSError, ValueError, TypeError, KeyError):
        summary = dict(json.loads(table.with_suffix(".json").read_bytes()))
        if summary.pop("check") == digest_of([table.name, summary]):
            shard, findings = _scan_from_summary(file, summary)
            return (shard, findings) if is_good(shard) else None
    return None


def _scan_from_summary(file: cache.File, summary: Json) -> Scan:
    shard = index.shard_of(summary, file.location, str(_table_path(file)), file.version)
    return _Scanned(**asdict(shard), time=summary["time"]), Findings(**summary["findings"])


def _scan_once(file: cache.File, is_good: Callable[[_Scanned], bool]) -> Scan:
    """Scan the tar, unless another process has just done so."""
    table = _table_path(file)
    with ExitStack() as held:
        with suppress(OSError):  # a cache that cannot be written has nothing to guard
            table.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(storage.locked(table.with_suffix(".lock")))
        return _cached_scan(file, is_good) or _scan(file)


def _scan(file: cache.File, fetch_again: bool = True) -> Scan:
    file.forget()  # without a table, nothing would reveal that a copy is damaged
    with file.open() as stream:
        try:
            return _scan_into_cache(file, stream) or _scan_into_memory(file, stream)
        except InputError:
            file.forget()
            if not (fetch_again and remote.is_url(file.location)):
                raise
    # Without a size, a download that was cut looks whole.
    return _scan(file, fetch_again=False)


def _scan_into_cache(file: cache.File, stream: IO[bytes]) -> Scan | None:
    """Scan the tar and cache its table, or return None if the cache is read-only or full."""
    table = _table_path(file)
    if os.access(table.parent, os.W_OK):
        with suppress(RunError):
            summary = _summary(file, *index.scan(stream, file.location, table))
            check = digest_of([table.name, summary])
            storage.write_json(table.with_suffix(".json"), summary | {"check": check})
            return _scan_from_summary(file, summary)
    return None


def _scan_into_memory(file: cache.File, stream: IO[bytes]) -> Scan:
    stream.seek(0)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            shard, findings = index.scan(stream, file.location, Path(scratch, "table.npz"))
            scan = _scan_from_summary(file, _summary(file, shard, findings))
            scan[0].held.update(shard.arrays())
            return scan
    except (OSError, RunError):
        raise RunError(
            f"Could not write the index of {remote.redact(file.location)} to the cache "
            f"{cache.home()} or to the temporary folder. Free some space, or set SSLVIT_CACHE to "
            "a folder that you can write to."
        ) from None


def _summary(file: cache.File, shard: Shard, findings: Findings) -> Json:
    if cache.is_gzipped(file.location):  # the scan saw it unpacked
        shard = replace(shard, size=file.size or 0)
    more = {"findings": asdict(findings), "time": time.time()}
    return INDEX.stamp() | index.entry_of(shard, shard.name) | more
