"""The files that `pack` works through. They lie in SQLite, so memory does not grow with them."""

import itertools
import json
import os
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from sslvit.data.images.files import is_image_file, is_sidecar
from sslvit.data.sources.folder import class_of, pack_order, walk
from sslvit.errors import RunError


class Entry(NamedTuple):
    name: str  # relative to the folder of images
    label: str | None = None
    staged: str | None = None  # where its bytes lie, if not under its name: a tile, say
    origin: dict[str, Any] | None = None  # then where it came from
    group: str | None = None  # its patient, slide or scene
    mask: str | None = None  # a PNG of class numbers in the scratch folder


class Listing:
    def __init__(self, root: Path, scratch: Path, db: sqlite3.Connection) -> None:
        self.root = root
        self.scratch = scratch  # for staged files, inside the folder that is being written
        self.others: list[str] = []  # files that are no images
        self.db = db
        self.db.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
            "CREATE TABLE files (name BLOB, size INT, draw INT, class BLOB, staged BLOB, origin,"
            " patient BLOB, mask BLOB);"  # GROUP is a word of SQL
            "CREATE TABLE hashes (hash BLOB, name BLOB);"
        )

    def add_folder(self, skipped: Path | None = None) -> None:
        def images() -> Iterator[Entry]:
            above = frozenset([skipped.resolve()] if skipped else [])
            for name, entry in walk(self.root, above=above):
                if is_image_file(entry.path):
                    yield Entry(name, class_of(name))
                elif not is_sidecar(name):
                    self.others.append(name)

        self.add(images())

    def add(self, entries: Iterable[Entry]) -> None:
        def row(entry: Entry) -> tuple[Any, ...]:
            size, origin = _size(self.path_of(entry)), entry.origin and json.dumps(entry.origin)
            name, staged = blob(entry.name), blob(entry.staged)
            first = name, size, pack_order(entry.name), blob(entry.label), staged, origin
            return *first, blob(entry.group), blob(entry.mask)

        self.db.executemany("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?)", map(row, entries))

    def take_all(self) -> list[Entry]:
        """Empties the listing."""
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
        """The names as they were added. `fill` goes by their places here."""
        return list(self.names("SELECT name FROM files ORDER BY rowid"))

    def paths_in_order(self) -> list[str]:
        rows = self.db.execute("SELECT name, staged FROM files ORDER BY rowid")
        return [self.path_of(Entry(unblob(name), staged=s and unblob(s))) for name, s in rows]

    def fill(self, column: str, values: dict[int, str]) -> None:
        """Replaces every file's class, patient or mask."""
        self.db.execute(f"UPDATE files SET {column} = NULL")
        rows = ((blob(value), place + 1) for place, value in sorted(values.items()))
        self.db.executemany(f"UPDATE files SET {column} = ? WHERE rowid = ?", rows)

    def shuffled(self, parts: int) -> Iterator[list[Entry]]:
        """Parts of equal size, in an order that the names alone decide."""
        count, entries = self.count, self.entries()
        for part in range(parts):
            yield list(
                itertools.islice(entries, count * (part + 1) // parts - count * part // parts)
            )

    def entries(self, most: int = -1) -> Iterator[Entry]:
        query = "SELECT name, class, staged, patient, mask, origin FROM files"
        for *texts, origin in self.db.execute(f"{query} ORDER BY draw, name LIMIT ?", [most]):
            name, label, staged, group, mask = (text and unblob(text) for text in texts)
            yield Entry(name, label, staged, origin and json.loads(origin), group, mask)

    def note_hashes(self, hashes: Iterable[tuple[bytes, str]]) -> None:
        rows = ((digest, os.fsencode(name)) for digest, name in hashes)
        self.db.executemany("INSERT INTO hashes VALUES (?, ?)", rows)

    def duplicates(self) -> Iterator[list[str]]:
        """Groups of files with the same bytes."""
        rows = self.db.execute(
            "SELECT hash, name FROM hashes WHERE hash IN "
            "(SELECT hash FROM hashes GROUP BY hash HAVING count() > 1) ORDER BY hash, name"
        )
        for _, group in itertools.groupby(rows, key=lambda row: row[0]):
            yield [os.fsdecode(name) for _, name in group]

    def names(self, query: str, *values: object) -> Iterator[str]:
        return (unblob(row[0]) for row in self.db.execute(query, values))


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
    except OSError:  # it is named as unreadable when its turn comes
        return 0


def blob(text: str | None) -> bytes | None:
    """File names need not be valid Unicode, which SQLite's text must be."""
    return None if text is None else text.encode(errors="surrogateescape")


def unblob(data: bytes) -> str:
    return data.decode(errors="surrogateescape")
