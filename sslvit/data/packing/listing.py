"""The files that `pack` works through. They lie in SQLite, so memory does not grow with them."""

import itertools
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sslvit.data.images.files import extension, is_image_name
from sslvit.data.sources.folder import class_of, walk
from sslvit.errors import RunError
from sslvit.runtime import seeds

Entry = tuple[str, str | None]  # a file's relative name and its class


class Listing:
    def __init__(self, root: Path, db: sqlite3.Connection) -> None:
        self.root = root
        self.others: list[str] = []  # the first few files of each kind that is no image
        self.db = db
        self.db.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
            "CREATE TABLE files (name BLOB, size INT, draw INT, class BLOB);"
            "CREATE TABLE hashes (hash BLOB, name BLOB);"
        )
        self.db.executemany("INSERT INTO files VALUES (?, ?, ?, ?)", self._rows())
        self.count, self.bytes = self.db.execute(
            "SELECT count(), total(size) FROM files"
        ).fetchone()

    def _rows(self) -> Iterator[tuple[bytes, int, int, bytes | None]]:
        kinds: dict[str, int] = {}
        for name, entry in walk(self.root):
            if is_image_name(name):
                draw = seeds.derive("pack", name) >> 1  # SQLite's integers are signed
                yield os.fsencode(name), _size(entry), draw, blob(class_of(name))
            elif (seen := kinds.get(extension(name), 0)) < 3 and len(self.others) < 1000:
                kinds[extension(name)] = seen + 1
                self.others.append(name)

    def classes(self) -> list[str]:
        return sorted(self.names("SELECT DISTINCT class FROM files WHERE class IS NOT NULL"))

    def unlabelled(self) -> Iterator[str]:
        return self.names("SELECT name FROM files WHERE class IS NULL ORDER BY name")

    def shuffled(self, parts: int) -> Iterator[list[Entry]]:
        """Parts of equal size, in an order that the names alone decide."""
        rows = self.db.execute("SELECT name, class FROM files ORDER BY draw, name")
        for part in range(parts):
            size = self.count * (part + 1) // parts - self.count * part // parts
            files = rows.fetchmany(size)
            yield [(os.fsdecode(name), label and unblob(label)) for name, label in files]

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
def open_listing(root: Path, scratch: Path) -> Iterator[Listing]:
    try:
        # `pack` reads on one thread while it writes on another.
        with closing(sqlite3.connect(scratch / "listing.sqlite", check_same_thread=False)) as db:
            yield Listing(root, db)
    except sqlite3.OperationalError as error:
        raise RunError(
            f"Could not write the list of images: {error}. Free some space on the output's disk "
            "and in the temporary folder (TMPDIR), and run again."
        ) from None


def _size(entry: os.DirEntry[str]) -> int:
    try:
        return entry.stat().st_size
    except OSError:  # it is named as unreadable when its turn comes
        return 0


def blob(text: str | None) -> bytes | None:
    """File names need not be valid Unicode, which SQLite's text must be."""
    return None if text is None else text.encode(errors="surrogateescape")


def unblob(data: bytes) -> str:
    return data.decode(errors="surrogateescape")
