"""The one rule for leaks: no picture and no group is both learned from and scored."""

from dataclasses import dataclass, field, replace

import numpy as np
import scipy

from sslvit.data.loading.order import Ints
from sslvit.data.sources.source import Source
from sslvit.errors import some_of
from sslvit.evaluation.labels import Labelled
from sslvit.features import duplicates
from sslvit.features.extraction import Extractor
from sslvit.runtime.console import say
from sslvit.runtime.storage import Json


@dataclass(frozen=True)
class Leaks:
    """What scored images have in common with those that are learned from."""

    pairs: list[tuple[str, str]] = field(default_factory=list)  # an image's key and its original's
    groups: list[str] = field(default_factory=list)  # the names of those on both sides
    images: int = 0  # that have either
    left_out: int = 0

    def to_json(self) -> Json:
        pairs = [list(pair) for pair in self.pairs]
        return vars(self) | {"pairs": pairs}


def find_leaks(train: Source, val: Source, extractor: Extractor) -> tuple[np.ndarray, Leaks]:
    """Return which val images [N] copy a train image or share its group, and the details."""
    pairs = duplicates.find(val, extractor, among=train)
    leaking = in_groups_of(train, val)
    names = val.groups() or []
    groups = sorted({names[sample] for sample in np.flatnonzero(leaking)})
    leaking[pairs[:, 0]] = True
    return leaking, Leaks(_keys(pairs, val, train), groups, int(leaking.sum()))


def in_groups_of(train: Source, val: Source) -> np.ndarray:
    """Return which val images [N] are of a group that train has too. Groups match by name."""
    known = {name.casefold() for name in train.groups() or () if name}
    return np.array([name.casefold() in known for name in val.groups() or [""] * len(val)])


def remove_leaks(
    train: Source, val: Labelled, extractor: Extractor, keep: bool = False
) -> tuple[Labelled | None, Leaks]:
    """Return `val` without its leaks, or None if it has nothing else, and say how many they are."""
    leaking, leaks = find_leaks(train, val.source, extractor)
    if not leaks.images:
        return val, leaks
    outcome = "are scored all the same, as asked" if keep else "are not scored"
    say(
        f"{leaks.images:,} of the {len(val):,} images in {val.source.name} leak from {train.name}, "
        f"and {outcome}.{_details(leaks)}"
    )
    if keep:
        return val, leaks
    rest = np.flatnonzero(~leaking)
    return val.subset(rest) if len(rest) else None, replace(leaks, left_out=leaks.images)


def group_duplicates(source: Source, groups: Ints, extractor: Extractor) -> tuple[Ints, Leaks]:
    """Join the `groups` [N] of duplicates, so that no split parts them."""
    pairs = duplicates.find(source, extractor)
    if not len(pairs):
        return groups, Leaks()
    leaks = Leaks(_keys(pairs, source, source), images=len(np.unique(pairs[:, 0])))
    say(f"{leaks.images:,} duplicates in {source.name} stay with their originals.{_details(leaks)}")
    return join_groups(groups, pairs), leaks


def join_groups(groups: Ints, pairs: Ints) -> Ints:
    """Join the `groups` [N] that pairs [P, 2] of samples link. The lowest number stays."""
    size = groups.max() + 1
    links = scipy.sparse.coo_array((np.ones(len(pairs)), tuple(groups[pairs].T)), (size, size))
    component = scipy.sparse.csgraph.connected_components(links, directed=False)[1]
    return np.unique(component, return_index=True)[1][component][groups]


def _keys(pairs: Ints, first: Source, second: Source) -> list[tuple[str, str]]:
    if not len(pairs):
        return []
    these, those = first.keys(), second.keys()
    return [(these[one], those[other]) for one, other in pairs.tolist()]


def _details(leaks: Leaks) -> str:
    copies = some_of([f"{key} = {other}" for key, other in leaks.pairs], 3)
    lines = {"Copies": copies, "Groups on both sides": some_of(leaks.groups)}
    return "".join(f"\n  {title}: {text}" for title, text in lines.items() if text)
