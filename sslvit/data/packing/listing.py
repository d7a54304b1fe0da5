"""The list of files that `pack` works through, in SQLite to bound memory."""

import itertools
import json
import os
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from sslvit.data.images.files import is_image_file, is_sidecar
from sslvit.data.sources import masks_beside
from sslvit.data.sources.folder import are_splits, class_of, pack_order, walk
from sslvit.errors import RunError
from sslvit.runtime.storage import Json


class Entry(NamedTuple):
    name: str  # relative to the folder of images
    label: str | None = None
    staged: str | None = None  # where its bytes lie, if not under its name: a tile, say
    origin: Json | None = None  # where a staged image came from, for its JSON in the shard
    group: str | None = None  # its patient, slide or scene
    mask: str | None = None  # a PNG of class numbers in `scratch`, or at first in `raw_masks`


class Listing:
    def __init__(self, root: Path, scratch: Path, db: sqlite3.Connection) -> None:
        self.root = root
        self.scratch = scratch  # for staged files, inside the folder that is being written
        self.raw_masks = scratch / "raw-masks"  # those that came with the images, unchecked
        self.others: list[str] = []  # files that are no images
        self.db = db
        self.db.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
            "CREATE TABLE files (name BLOB, size INT, draw INT, class BLOB, staged BLOB, origin,"
            " group_name BLOB, mask BLOB);"
            "CREATE TABLE hashes (hash BLOB, name BLOB);"
        )

    def add_folder(self, skipped: list[Path]) -> list[str]:
        """List the images outside the folders `skipped`. Return the masks found among them."""

        def images() -> Iterator[Entry]:
            above = frozenset(path.resolve() for path in skipped) - {self.root.resolve()}
            for name, entry in walk(self.root, above=above):
                if is_image_file(entry.path):
                    yield Entry(name, class_of(name))
                elif not is_sidecar(name):
                    self.others.append(name)

        self.add(images())
        masks = masks_beside.find(self.root, lambda: self.names("SELECT name FROM files"))
        if masks:
            self.db.create_function("is_mask", 1, set(map(blob, masks)).__contains__)
            self.db.executescript(  # a new table, since `fill` needs row numbers without gaps
                "CREATE TABLE kept AS SELECT * FROM files WHERE NOT is_mask(name) ORDER BY rowid;"
                "DROP TABLE files; ALTER TABLE kept RENAME TO files;"
            )
            subfolders = self.classes()
            if masks_beside.are_no_classes(subfolders) and not are_splits(subfolders):
                self.fill("class", {})
        return masks

    def add(self, entries: Iterable[Entry]) -> None:
        def row(entry: Entry) -> tuple[object, ...]:
            size, origin = _size(self.path_of(entry)), entry.origin and json.dumps(entry.origin)
            name, staged = blob(entry.name), blob(entry.staged)
            first = name, size, pack_order(entry.name), blob(entry.label), staged, origin
            return *first, blob(entry.group), blob(entry.mask)

        self.db.executemany("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?)", map(row, entries))

    def take_all(self) -> list[Entry]:
        """Remove and return all entries."""
        entries = list(self.entries())
        self.db.execute("DELETE FROM files")
        return entries

    def path_of(self, entry: Entry) -> str:
        return entry.staged or f"{self.root}/{entry.name}"

    @property
    def count(self) -> int:
        return self.db.execute("SELECT count() FROM files").fetchone()[0]

    @property
    def total_bytes(self) -> float:
        return self.db.execute("SELECT total(size) FROM files").fetchone()[0]

    def classes(self) -> list[str]:
        return sorted(self.names("SELECT DISTINCT class FROM files WHERE class IS NOT NULL"))

    def without(self, column: str) -> Iterator[str]:
        return self.names(f"SELECT name FROM files WHERE {column} IS NULL ORDER BY name")

    def in_order(self) -> list[str]:
        """Return the names in the order of adding. `fill` indexes files by this order."""
        return list(self.names("SELECT name FROM files ORDER BY rowid"))

    def paths_in_order(self) -> list[str]:
        rows = self.db.execute("SELECT name, staged FROM files ORDER BY rowid")
        return [self.path_of(Entry(unblob(name), staged=s and unblob(s))) for name, s in rows]

    def masks(self) -> dict[int, str]:
        """Return the masks, keyed as `in_order`."""
        rows = self.db.execute("SELECT rowid - 1, mask FROM files WHERE mask IS NOT NULL")
        return {place: unblob(mask) for place, mask in rows}

    def fill(self, column: str, values: dict[int, str]) -> None:
        """Replace every file's class, group_name or mask with `values`, keyed as `in_order`."""
        self.db.execute(f"UPDATE files SET {column} = NULL")
        rows = ((blob(value), place + 1) for place, value in sorted(values.items()))
        self.db.executemany(f"UPDATE files SET {column} = ? WHERE rowid = ?", rows)

    def shuffled(self, parts: int) -> Iterator[list[Entry]]:
        """Yield `parts` lists of equal size, in an order that the names alone decide."""
        count, entries = self.count, self.entries()
        for part in range(parts):
            size = count * (part + 1) // parts - count * part // parts
            yield list(itertools.islice(entries, size))

    def entries(self, limit: int = -1) -> Iterator[Entry]:
        query = "SELECT name, class, staged, group_name, mask, origin FROM files"
        for *texts, origin in self.db.execute(f"{query} ORDER BY draw, name LIMIT ?", [limit]):
            name, label, staged, group, mask = (text and unblob(text) for text in texts)
            yield Entry(name, label, staged, origin and json.loads(origin), group, mask)

    def note_hashes(self, hashes: Iterable[tuple[bytes, str]]) -> None:
        rows = ((digest, os.fsencode(name)) for digest, name in hashes)
        self.db.executemany("INSERT INTO hashes VALUES (?, ?)", rows)

    def duplicates(self) -> Iterator[list[str]]:
        """Yield each group of files that have the same bytes."""
        rows = self.db.execute(
            "SELECT hash, name FROM hashes WHERE hash IN "
            "(SELECT hash FROM hashes GROUP BY hash HAVING count() > 1) ORDER BY hash, name"
        )
        for _, group in itertools.groupby(rows, key=lambda row: row[0]):
            yield [os.fsdecode(name) for _, name in group]

    def names(self, query: str) -> Iterator[str]:
        return (unblob(row[0]) for row in self.db.execute(query))


@contextmanager
def open_listing(root: Path, folder: Path) -> Iterator[Listing]:
    # A name of its own, so that workers left over from a killed pack cannot write into it.
    scratch = folder / f"writing-{os.getpid()}"
    scratch.mkdir()
    try:
        # `pack` reads on one thread while it writes on another.
        with closing(sqlite3.connect(scratch / "listing.sqlite", check_same_thread=False)) as db:
            yield Listing(root, scratch, db)
        shutil.rmtree(scratch)
    except sqlite3.OperationalError as error:
        raise RunError(
            f"Could not write the list of images: {error}. Free some space on the output's disk "
            "and in the temporary folder (TMPDIR), and run again."
        ) from None


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size  # noqa: PTH116 (a Path for each image is slow)
    except OSError:  # it is reported as unreadable when it is packed
        return 0


def blob(text: str | None) -> bytes | None:
    """Encode text as bytes, since file names need not be the valid Unicode that SQLite wants."""
    return None if text is None else text.encode(errors="surrogateescape")


def unblob(data: bytes) -> str:
    return data.decode(errors="surrogateescape")
