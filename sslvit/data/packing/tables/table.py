"""A table as titled columns of text."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from sslvit.errors import require, some_of


@dataclass
class Table:
    name: str  # for messages
    titles: list[str]  # empty where a column has none
    columns: list[Sequence[str]]
    lines: Sequence[int]  # of each row
    files: Sequence[int]  # each row's image, as a `Finder` gives it
    taken: list[int]  # the columns that name or number the rows
    exact: bool = False  # its labels are class names that a program wrote, to be kept as they are

    @cached_property
    def keys(self) -> list[str]:
        return [key_of(title) for title in self.titles]

    def column(self, asked: str | int, flag: str) -> int:
        """By its title, or else by its number."""
        every = range(len(self.titles))
        found = [i for i in every if self.titles[i] == asked]
        found = found or [i for i in every if self.keys[i] == key_of(str(asked))]
        found = found or [i for i in every if str(i + 1) == str(asked).strip()]
        require(
            len(found) == 1,
            f"{self.name} has {'more than one' if found else 'no'} column {asked}. "
            f"Give {flag} one of {self.listed(every)}.",
        )
        return found[0]

    def listed(self, columns: Iterable[int], most: int = 30) -> str:
        shown = ((i, self.titles[i] or "".join(self.columns[i][:1])[:30]) for i in columns)
        return some_of([f"{i + 1} ({text})" for i, text in shown], most)


def key_of(title: str) -> str:
    """`Patient ID`, `patient_id` and `PatientID` are one title."""
    return re.sub(r"[\s_.:*-]", "", title.casefold())
