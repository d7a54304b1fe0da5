"""Which image a table's cell names."""

import functools
import itertools
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from sslvit.data.packing.spreadsheet import unescape

NO_FILE, SEVERAL = -1, -2
# A name's forms, closest first, are numbered by which of these steps they take.
_ANY_CASE, _NO_EXTENSION, _NO_FOLDERS = 1, 2, 4


class Finder:
    """Finds a file by its path or name, in any letter case, with or without its extension."""

    def __init__(self, names: list[str], root: Path) -> None:
        self.names = names
        self._root = [_nfc(part).casefold() for part in root.resolve().parts]
        self._exact = _places(names)
        self._forms: dict[int, dict[str, int]] = {}  # each is made when it is first needed
        self._starts = {_start(name) for name in names}

    def find(self, cell: str) -> int:
        """The place in `names` of the closest match."""
        return self._match(cell)[0]

    def find_all(self, column: Iterable[str]) -> list[int]:
        """One table may list train/1.jpg and val/1.jpg, of which the folder's own path decides."""
        matches = list(map(functools.cache(self._match), column))
        shared = {above: self._shared(above) for _, above in set(matches) if above}
        if not shared:  # as for nearly every column
            return [at for at, _ in matches]
        most = max(shared.values())
        places = [NO_FILE if shared.get(above, most) < most else at for at, above in matches]
        seen: dict[int, tuple[str, ...]] = {}
        for row, (place, (_, above)) in enumerate(zip(places, matches, strict=True)):
            if place >= 0 and above and seen.setdefault(place, above) != above:
                places[row] = SEVERAL
        return places

    def _shared(self, above: tuple[str, ...]) -> int:
        """How many of the last folders are those of the image folder's path."""
        same = map(str.__eq__, reversed(above), reversed(self._root))
        return sum(itertools.takewhile(bool, same))

    def _match(self, cell: str) -> tuple[int, tuple[str, ...]]:
        """And the folders that the cell names above the image folder."""
        cell = unescape(cell)
        if cell in self._exact:
            return self._exact[cell], ()
        if _start(cell) not in self._starts:  # as for most cells of other columns
            return NO_FILE, ()
        parts = [part for part in _nfc(cell).replace("\\", "/").split("/") if part not in ("", ".")]
        for start in range(len(parts)):
            name = "/".join(parts[start:])
            # With folders cut off, only a whole path counts: test/1.jpg is not train/1.jpg.
            for form in range(2 * _NO_FOLDERS if len(parts) == 1 else _NO_FOLDERS):
                if form not in self._forms:
                    self._forms[form] = _places(_in_form(name, form) for name in self.names)
                found = self._forms[form].get(name.casefold() if form & _ANY_CASE else name)
                if found is not None:
                    return found, tuple(part.casefold() for part in parts[:start])
        return NO_FILE, ()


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
