"""Which image a table's cell names."""

import unicodedata
from collections.abc import Iterable

from sslvit.data.packing.spreadsheet import unescape

NO_FILE, SEVERAL = -1, -2
# A name's forms, closest first, are numbered by which of these steps they take.
_ANY_CASE, _NO_EXTENSION, _NO_FOLDERS = 1, 2, 4


class Finder:
    """Finds a file by its path or name, in any letter case, with or without its extension."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self._exact = _places(names)
        self._forms: dict[int, dict[str, int]] = {}  # each is made when it is first needed
        self._starts = {_start(name) for name in names}

    def find(self, cell: str) -> int:
        """The place in `names` of the closest match."""
        cell = unescape(cell)
        if cell in self._exact:
            return self._exact[cell]
        if _start(cell) not in self._starts:  # as for most cells of other columns
            return NO_FILE
        parts = [part for part in _nfc(cell).replace("\\", "/").split("/") if part not in ("", ".")]
        for start in range(len(parts)):  # the path may start above the image folder
            name = "/".join(parts[start:])
            # With folders cut off, only a whole path counts: test/1.jpg is not train/1.jpg.
            for form in range(2 * _NO_FOLDERS if len(parts) == 1 else _NO_FOLDERS):
                if form not in self._forms:
                    self._forms[form] = _places(_in_form(name, form) for name in self.names)
                found = self._forms[form].get(name.casefold() if form & _ANY_CASE else name)
                if found is not None:
                    return found
        return NO_FILE


def _places(names: Iterable[str]) -> dict[str, int]:
    places: dict[str, int] = {}
    for place, name in enumerate(names):
        places[name] = SEVERAL if name in places else place
    return places


def _in_form(name: str, form: int) -> str:
    name = _nfc(name.rpartition("/")[2] if form & _NO_FOLDERS else name)
    name = (name.rpartition(".")[0] or name) if form & _NO_EXTENSION else name
    return name.casefold() if form & _ANY_CASE else name


def _start(name: str) -> str:
    """What all forms of a name share."""
    return _nfc(name.rpartition("/")[2].rpartition("\\")[2].partition(".")[0]).casefold()


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)
