"""Finds the image that a table's cell names."""

import filecmp
import functools
import itertools
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from sslvit.data.labels.tables import label_studio
from sslvit.data.labels.tables.cells import unescape
from sslvit.data.sources.folder import split_of

NO_FILE, SEVERAL = -1, -2
# A name's forms, closest first, are numbered by which of these steps they take.
_ANY_CASE, _NO_EXTENSION, _NO_FOLDERS = 1, 2, 4


class Finder:
    """Finds a file by its path or name, in any letter case, with or without its extension."""

    def __init__(self, names: list[str], root: Path) -> None:
        self.names = names
        self._folder = root.resolve()
        self._exact = _places(names)
        self._forms: dict[int, dict[str, int]] = {}  # each is made when it is first needed
        self._stems = {_stem(name) for name in names}

    def find(self, cell: str) -> int:
        """Return the index in `names` of the closest match, or NO_FILE, or SEVERAL."""
        return self._match(cell)[0]

    def find_all(self, column: Iterable[str]) -> list[int]:
        """Find each cell. Between train/1.jpg and val/1.jpg, the image folder's path decides."""
        matches = list(map(functools.cache(self._match), column))
        examples = {above: at for at, above in matches if above}
        shared = {
            above: -1 if self._is_in_another_split(at, above) else self._common_depth(above)
            for above, at in examples.items()
        }
        if not shared:  # as for nearly every column
            return [at for at, _ in matches]
        most = max(0, *shared.values())
        places = [NO_FILE if shared.get(above, most) < most else at for at, above in matches]
        seen: dict[int, tuple[str, ...]] = {}
        for row, (place, (_, above)) in enumerate(zip(places, matches, strict=True)):
            if place >= 0 and above and seen.setdefault(place, above) != above:
                places[row] = SEVERAL
        return places

    def depth(self, cell: str) -> int:
        """Count the folders that a cell names above the image, and that the image really is in."""
        return self._common_depth(self._match(cell)[1])

    def in_any_case(self, cell: str) -> list[str]:
        """Return the files whose whole name is `cell` apart from letter case."""
        return [name for name in self.names if _nfc(name).casefold() == _nfc(cell).casefold()]

    def _common_depth(self, above: tuple[str, ...]) -> int:
        """Count the last folders of `above` that are also the last of the image folder's path."""
        pairs = zip(reversed(above), reversed(self._folder.parts), strict=False)
        same = (named == _nfc(real).casefold() for named, real in pairs)
        return sum(itertools.takewhile(bool, same))

    def _is_in_another_split(self, at: int, above: tuple[str, ...]) -> bool:
        """Return whether a cell such as train/1.jpg names another file that lies beside test/."""
        depth = self._common_depth(above)
        if at < 0 or depth >= min(len(above), len(self._folder.parents)):
            return False
        ours, theirs = (self._folder, *self._folder.parents)[depth], above[-1 - depth]
        image = self._folder / self.names[at]
        if not (split_of(ours.name) and split_of(theirs) and image.is_file()):
            return False
        folders = (each for each in ours.parent.iterdir() if each.name.casefold() == theirs)
        others = (folder / image.relative_to(ours) for folder in folders)
        return any(each.is_file() and not filecmp.cmp(each, image, False) for each in others)

    def _match(self, cell: str) -> tuple[int, tuple[str, ...]]:
        """Return what `find` does, and the folders that the cell names above the image folder."""
        cell = unescape(cell)
        if cell in self._exact:
            return self._exact[cell], ()
        if _stem(cell) not in self._stems or "?d=" in cell:  # as most cells of other columns are
            return self._match_uploaded(cell)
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

    def _match_uploaded(self, cell: str) -> tuple[int, tuple[str, ...]]:
        name = label_studio.original_name(cell) if "-" in cell or "=" in cell else None
        if name is None:
            return NO_FILE, ()
        match = self._match(name)
        return (self._uploaded.get(name, NO_FILE), ()) if match[0] == NO_FILE else match

    @functools.cached_property
    def _uploaded(self) -> dict[str, int]:
        return _places(map(label_studio.as_uploaded, self.names))


def _places(names: Iterable[str]) -> dict[str, int]:
    places: dict[str, int] = {}
    for place, name in enumerate(names):
        places[name] = SEVERAL if name in places else place
    return places


def _in_form(name: str, form: int) -> str:
    name = _nfc(name.rpartition("/")[2] if form & _NO_FOLDERS else name)
    name = (name.rpartition(".")[0] or name) if form & _NO_EXTENSION else name
    return name.casefold() if form & _ANY_CASE else name


def _stem(name: str) -> str:
    """Return the part that all forms of a name share: its base name up to the first dot."""
    return _nfc(name.rpartition("/")[2].rpartition("\\")[2].partition(".")[0]).casefold()


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)
