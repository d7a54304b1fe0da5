"""Reads a table's file as rows of text. `layout` decides which of them is the header."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sslvit.data.images.files import extension, known_extensions
from sslvit.data.images.formats.base import import_optional
from sslvit.data.labels.tables import label_studio
from sslvit.data.labels.tables.finder import NO_FILE, Finder
from sslvit.errors import InputError, require, some_of

if TYPE_CHECKING:
    import pandas as pd

Rows = dict[int, list[str]]  # by line number, without the empty ones
_WORKBOOKS = ("xlsx", "xlsm", "xlsb", "xls", "ods")
_SAMPLE = 2000  # lines that decide the separator


@dataclass
class Table:
    name: str  # for messages
    titles: list[str]  # empty where a column has none
    columns: list[Sequence[str]]
    lines: Sequence[int]  # of each row
    files: Sequence[int]  # each row's image, as a `Finder` gives it
    taken: list[int]  # the columns that name or number the rows
    exact: bool = False  # its labels are class names that a program wrote, to be kept as they are
    decimal_comma: bool = False  # whether semicolons separate it, as where commas mark decimals

    @cached_property
    def keys(self) -> list[str]:
        return [key_of(title) for title in self.titles]

    def column(self, wanted: str | int, flag: str) -> int:
        """Return the index of a column given to `flag`, by title or else by number from 1."""
        every = range(len(self.titles))
        found = [i for i in every if self.titles[i] == wanted]
        found = found or [i for i in every if self.keys[i] == key_of(str(wanted))]
        found = found or [i for i in every if str(i + 1) == str(wanted).strip()]
        require(
            len(found) == 1,
            f"{self.name} has {'more than one' if found else 'no'} column {wanted}. "
            f"Give {flag} one of {self.listed(every)}.",
        )
        return found[0]

    def listed(self, columns: Iterable[int], most: int = 30) -> str:
        shown = ((i, self.titles[i] or "".join(self.columns[i][:1])[:30]) for i in columns)
        return some_of([f"{i + 1} ({text})" for i, text in shown], most)


def key_of(title: str) -> str:
    """Normalise a title, so that `Patient ID`, `patient_id` and `PatientID` are one."""
    return re.sub(r"[\s_.:*-]", "", title.casefold())


def read_rows(path: Path, finder: Finder) -> tuple[Rows, str | None]:
    """Return a table's rows, and the separator if it is text."""
    kind = extension(path.name)
    try:
        if kind in _WORKBOOKS:
            return _sheet(path, finder), None
        if kind in ("parquet", "pq"):
            import pandas as pd

            import_optional("pyarrow", "pyarrow", "Parquet")
            frame = pd.read_parquet(path)
            return _records(frame.reset_index() if frame.index.name else frame), None
        text = path.read_bytes().decode("utf-8-sig").replace("\0", " ")
        if kind in ("json", "jsonl", "ndjson"):
            import pandas as pd

            rows = [
                label_studio.flatten_task(row) if isinstance(row, dict) else row
                for row in _json_objects(text)
            ]
            return _records(pd.DataFrame(rows, dtype=object)), None
        return _separated(io.StringIO(text, newline="").readlines(), finder)
    except InputError:
        raise
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    except Exception as error:  # the readers share no narrower base class
        why = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path} as a table: {why}. Check that file.") from None


def text_of(value: Any) -> str:
    import pandas as pd

    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if pd.isna(value):
        return "NA"
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _texts(rows: Iterable[Iterable[Any]], first: int) -> Rows:
    numbered = enumerate(([text_of(value) for value in row] for row in rows), first)
    return {line: cells for line, cells in numbered if any(cells)}


def _records(frame: "pd.DataFrame") -> Rows:
    return _texts([frame.columns], 0) | _texts(frame.itertuples(index=False, name=None), 1)


def _json_objects(text: str) -> list[Any]:
    """Parse a list of JSON objects, or one object on each line."""
    if text.lstrip().startswith("["):
        return json.loads(text)
    # Joined in place, so that an error names the file's own line.
    return json.loads("[" + re.sub(r"\}(?=\s*[\r\n]\s*\{)", "},", text) + "]")


def _sheet(path: Path, finder: Finder) -> Rows:
    """Return the rows of the one sheet that names the images."""
    import pandas as pd

    book = pd.read_excel(path, None, header=None, dtype=object, na_filter=False, engine="calamine")
    sheets = {name: _texts(sheet.to_numpy(), 1) for name, sheet in book.items()}
    counts = {name: _files_named(rows.values(), finder) for name, rows in sheets.items()}
    best = [name for name, count in counts.items() if 10 * count > max(counts.values())]
    require(len(best) < 2, f"Sheets {some_of(best)} of {path} all name images. Join them in one.")
    return sheets[best[0]] if best else {}


def _separated(lines: list[str], finder: Finder) -> tuple[Rows, str | None]:
    """Split lines at whichever separator sets the most file names apart."""
    for sample in (lines[:: 1 + len(lines) // _SAMPLE], lines):
        separators = [*",;\t|", *[" "] * _is_aligned(sample), None]
        counts = [_files_named(_split(sample, sep).values(), finder) for sep in separators]
        if any(counts):
            rows = _split(lines, separator := separators[counts.index(max(counts))])
            line, cells = next(reversed(rows.items()))
            if "\n" in cells[-1] and "".join(lines[line - 1 :]).count('"') % 2:
                raise ValueError(f"a quote in line {line} is never closed")
            return rows, separator
    return {}, None


def _split(lines: list[str], separator: str | None) -> Rows:
    """Split lines into cells. With no `separator`, into a name and a label, spaces and all."""
    if separator is None:
        kinds = "|".join(known_extensions())
        pair = re.compile(rf"\s*(.+?\.(?:{kinds})(?=\s)|\S+)\s*(.*?)\s*$", re.IGNORECASE)
        return {i: [*found.groups()] for i, s in enumerate(lines, 1) if (found := pair.match(s))}
    # Not pandas' reader, which hides how many cells a row had, and on which line it stood.
    text = (line.strip() + "\n" for line in lines) if separator == " " else lines
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True)
    rows, line = {}, 1
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            rows[line] = cells
        line = reader.line_num + 1
    return rows


def _is_aligned(lines: list[str]) -> bool:
    """Return whether spaces separate whole columns. A table of numbers may have a title line."""
    rows = [words for line in lines if (words := line.split()) and words[0][0] != "#"]
    numbers = len(rows) > 3 and all(re.fullmatch(r"-?[\d.]+", row[-1]) for row in rows[2:])
    return len({len(row) for row in rows[2 * numbers :]}) == 1


def _files_named(rows: Iterable[list[str]], finder: Finder) -> int:
    cells = {cell for row in rows if len(row) > 1 for cell in row}
    return len(set(map(finder.find, cells)) - {NO_FILE})
