"""Names as CSV cells that no spreadsheet runs as a formula, and back again."""

import re

# Where a spreadsheet that splits at semicolons or tabs starts a cell, even between quotes.
_CELL_START = r"(?:^|(?<=[;\t\r\n]))"
# Both also match a name that only looks escaped, so that `unescape` gives it back as it was.
_FORMULA = r"""[\s"']*[=+@-]"""
_BLANK = r"'*\s"  # at the start, where readers strip it


def escape(name: str) -> str:
    if re.fullmatch(r"-\d+", name):
        return name
    cell = re.sub(rf"{_CELL_START}(?={_FORMULA})|^(?={_BLANK})", "'", name)
    return cell.encode(errors="backslashreplace").decode()  # file names need not be UTF-8


def unescape(cell: str) -> str:
    if "'" not in cell and "\\u" not in cell:  # as in nearly all of a table's millions
        return cell
    name = re.sub(rf"{_CELL_START}'(?={_FORMULA})|^'(?={_BLANK})", "", cell)
    return re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda found: chr(int(found[1], 16)), name)
