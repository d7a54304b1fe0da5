"""The page of an audit. It shows the worst of each kind, so it stays small for any dataset."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from sslvit import report
from sslvit.backbones.base import Backbone
from sslvit.curation import thumbnail_map
from sslvit.curation.audit import KINDS, Audit, Issue
from sslvit.curation.features import draw
from sslvit.data.images.reading import UnreadableImage
from sslvit.data.sources.source import Source
from sslvit.evaluation import pictures
from sslvit.evaluation.viewer import Viewer, webp_uri
from sslvit.features import neighbours, speed

NAMES = {  # for one, and for several
    "unreadable": ("unreadable file", "unreadable files"),
    "blank": ("blank image", "blank images"),
    "leak": ("leak into val", "leaks into val"),
    "duplicate": ("duplicate", "duplicates"),
    "label": ("doubtful label", "doubtful labels"),
    "outlier": ("outlier", "outliers"),
}
_SHOWN, _SHOWN_WITH_NEIGHBOURS, _NEIGHBOURS = 24, 12, 5
_SIDE = 192  # pixels
_MEASURED, _SIZES_SHOWN, _CLASSES_SHOWN = 2000, 8, 40


class Tile(NamedTuple):
    uri: str | None
    key: str
    label: str


class Bar(NamedTuple):
    name: str
    images: int
    colour: str | None = None


def summary(audit: Audit) -> str:
    """Return what was found, in one sentence."""
    counts = audit.counts().items()
    found = [f"{count:,} {NAMES[kind][count > 1]}" for kind, count in counts if count]
    return f"Found among {len(audit.data):,} images: {', '.join(found) or 'nothing wrong'}."


def write(path: Path, audit: Audit, backbone: Backbone, model: str) -> None:
    page = _Page(audit, _Tiles(Viewer(audit.data, backbone)))
    report.render(
        "audit.html", path, name=f"sslvit audit {audit.data.name}", page=page, model=model
    )


@dataclass(frozen=True)
class _Tiles:
    viewer: Viewer

    @cached_property
    def keys(self) -> list[str]:
        return self.viewer.source.unique_keys()

    @cached_property
    def labels(self) -> list[str]:
        """Each sample's class, or nothing."""
        targets = self.viewer.source.targets()
        names = np.array([*targets.names, ""], object)
        return names[targets.values].tolist() if targets.kind == "classes" else [""] * len(targets)

    def __call__(self, sample: int) -> Tile:
        return Tile(self.viewer.uri(sample, _SIDE), self.keys[sample], self.labels[sample])


@dataclass(frozen=True)
class _Page:
    audit: Audit
    tile: _Tiles
    kinds, most_on_map = KINDS, thumbnail_map.MOST_IMAGES

    @property
    def summary(self) -> str:
        return summary(self.audit)

    def title(self, kind: str) -> str:
        count = self.audit.counts()[kind]
        return f"{count:,} {NAMES[kind][count != 1]}"

    def worst(self, kind: str) -> list[Issue]:
        most = _SHOWN_WITH_NEIGHBOURS if kind in ("label", "outlier") else _SHOWN
        return [issue for issue in self.audit.issues if issue.kind == kind][:most]

    def tiles_for(self, issue: Issue) -> _Tiles:
        return self._of_val if issue.in_val else self.tile

    def reason(self, issue: Issue) -> str:
        try:
            self.tiles_for(issue).viewer.image(issue.sample)
        except UnreadableImage as error:
            return str(error)
        return "it changed while it was read"

    def pair(self, issue: Issue) -> list[Tile]:
        assert issue.other is not None
        return [self.tiles_for(issue)(issue.sample), self.tile(issue.other)]

    def beside(self, issue: Issue) -> list[Tile]:
        """Return a suspect, and then its nearest images: for a label, those that have one."""
        samples, points = self.audit.samples, self.audit.points
        query, is_other = points[samples == issue.sample], samples != issue.sample
        if issue.kind == "label":
            is_other &= self.audit.data.targets().known[samples]
        apart = torch.tensor([False]), torch.from_numpy(is_other)
        k = min(_NEIGHBOURS, int(is_other.sum()))
        nearest = neighbours.nearest(query, points, k, query.device, quiet=True, groups=apart)[1]
        return [
            self.tile(sample) for sample in [issue.sample, *samples[nearest[0].numpy()].tolist()]
        ]

    def classes(self) -> list[Bar]:
        counts = self.audit.to_json()["classes"]
        bars = [Bar(name, count, self._colours.get(name)) for name, count in counts.items()]
        unlabelled = int((~self.audit.data.targets().known).sum())
        bars = _largest(bars, _CLASSES_SHOWN, "other classes")
        return bars + [Bar("no label", unlabelled)] * bool(bars and unlabelled)

    def sizes(self) -> list[Bar]:
        data = self.audit.data
        counts = Counter(speed.shapes_of(data, data.pick(_MEASURED).tolist()))
        bars = [Bar(f"{width} x {height}", count) for (height, width), count in counts.items()]
        sides = [side for shape in counts for side in shape]
        return _largest(
            bars, _SIZES_SHOWN, f"others, with sides of {min(sides):,} to {max(sides):,}"
        )

    def map(self) -> str | None:
        rows = draw(torch.arange(len(self.audit.samples)), thumbnail_map.MOST_IMAGES).sort().values
        if len(rows) < thumbnail_map.LEAST_IMAGES:
            return None
        samples, side = (
            self.audit.samples[rows.numpy()].tolist(),
            thumbnail_map.cell_side(len(rows)),
        )
        images = [self.tile.viewer.image(sample, 2 * side) for sample in samples]
        frames = [self._colours.get(self.tile.labels[sample]) for sample in samples]
        return webp_uri(thumbnail_map.render(self.audit.points[rows], images, frames))

    @cached_property
    def _of_val(self) -> _Tiles:
        val: Source | None = self.audit.val
        assert val
        return _Tiles(Viewer(val, self.tile.viewer.backbone))

    @cached_property
    def _colours(self) -> dict[str, str]:
        targets = self.audit.data.targets()
        if targets.kind != "classes" or not 1 < len(targets.names) <= _CLASSES_SHOWN:
            return {}
        colours = (f"#{bytes(rgb).hex()}" for rgb in pictures.colours(targets.names))
        return dict(zip(targets.names, colours, strict=True))


def _largest(bars: list[Bar], most: int, rest: str) -> list[Bar]:
    bars = sorted(bars, key=lambda bar: -bar.images)
    others = Bar(f"{len(bars) - most:,} {rest}", sum(bar.images for bar in bars[most:]))
    return bars[:most] + [others] * (len(bars) > most)
