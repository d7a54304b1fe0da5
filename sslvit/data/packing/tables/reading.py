"""From a table's file to rows of text. Which of them is the header is decided later."""

import csv
import io
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from sslvit.data.images.files import extension, known_extensions
from sslvit.data.images.formats.base import optional
from sslvit.data.packing.tables.finder import NO_FILE, Finder
from sslvit.errors import InputError, require, some_of

Rows = dict[int, list[str]]  # by line number, without the empty ones
_WORKBOOKS = ("xlsx", "xlsm", "xlsb", "xls", "ods")
_SAMPLE = 2000  # lines that decide the separator


def read_rows(path: Path, finder: Finder) -> Rows:
    kind = extension(path.name)
    try:
        if kind in _WORKBOOKS:
            return _sheet(path, finder)
        if kind in ("parquet", "pq"):
            optional("pyarrow", "pyarrow", "Parquet")
            frame = pd.read_parquet(path)
            return _records(frame.reset_index() if frame.index.name else frame)
        text = path.read_bytes().decode("utf-8-sig").replace("\0", " ")
        if kind in ("json", "jsonl", "ndjson"):
            return _records(pd.DataFrame(_json_objects(text), dtype=object))
        return _separated(io.StringIO(text, newline="").readlines(), finder)
    except InputError:
        raise
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    except Exception as error:  # the readers share no narrower base class
        why = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path} as a table: {why}. Check that file.") from None


def text_of(value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if pd.isna(value):
        return "NA"
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _texts(rows: Iterable[Iterable[Any]], first: int) -> Rows:
    numbered = enumerate(([text_of(value) for value in row] for row in rows), first)
    return {line: cells for line, cells in numbered if any(cells)}


def _records(frame: pd.DataFrame) -> Rows:
    return _texts([frame.columns], 0) | _texts(frame.itertuples(index=False, name=None), 1)


def _json_objects(text: str) -> list[Any]:
    """One a line, or a list of them."""
    if text.lstrip().startswith("["):
        return json.loads(text)
    # Joined in place, so that an error names the file's own line.
    return json.loads("[" + re.sub(r"\}(?=\s*[\r\n]\s*\{)", "},", text) + "]")


def _sheet(path: Path, finder: Finder) -> Rows:
    """The one that names the images."""
    book = pd.read_excel(path, None, header=None, dtype=object, na_filter=False, engine="calamine")
    sheets = {name: _texts(sheet.to_numpy(), 1) for name, sheet in book.items()}
    counts = {name: _files_named(rows.values(), finder) for name, rows in sheets.items()}
    best = [name for name, count in counts.items() if 10 * count > max(counts.values())]
    require(len(best) < 2, f"Sheets {some_of(best)} of {path} all name images. Join them in one.")
    return sheets[best[0]] if best else {}


def _separated(lines: list[str], finder: Finder) -> Rows:
    """The separator is the one that sets most file names apart."""
    for some in (lines[:: 1 + len(lines) // _SAMPLE], lines):
        separators = [*",;\t|", *[" "] * _is_aligned(some), None]
        counts = [_files_named(_split(some, sep).values(), finder) for sep in separators]
        if any(counts):
            rows = _split(lines, separators[counts.index(max(counts))])
            line, cells = next(reversed(rows.items()))
            if "\n" in cells[-1] and "".join(lines[line - 1 :]).count('"') % 2:
                raise ValueError(f"a quote in line {line} is never closed")
            return rows
    return {}


def _split(lines: list[str], separator: str | None) -> Rows:
    """Without a separator, a line is a name and a label, either of which may hold spaces."""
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
    """Whether spaces part whole columns. Those of numbers may have a title above their header."""
    rows = [words for line in lines if (words := line.split()) and words[0][0] != "#"]
    numbers = len(rows) > 3 and all(re.fullmatch(r"-?[\d.]+", row[-1]) for row in rows[2:])
    return len({len(row) for row in rows[2 * numbers :]}) == 1


def _files_named(rows: Iterable[list[str]], finder: Finder) -> int:
    cells = {cell for row in rows if len(row) > 1 for cell in row}
    return len(set(map(finder.find, cells)) - {NO_FILE})
