"""Finds what is wrong with a dataset's images, with its labels and with its split."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.curation import suspects
from sslvit.curation.features import Embedder, principal_components, project
from sslvit.data.loading.order import Ints
from sslvit.data.sources.source import Source, Subset
from sslvit.errors import require
from sslvit.evaluation import labels, leaks
from sslvit.features import duplicates, speed
from sslvit.features.extraction import Extracted, Extractor
from sslvit.runtime import distributed
from sslvit.runtime.console import say
from sslvit.runtime.storage import Json

KINDS = "unreadable", "blank", "leak", "duplicate", "label", "outlier"
COLUMNS = "key", "issue", "score", "other", "suggestion"
_LEAST_LABELS = 10


class Issue(NamedTuple):
    kind: str
    sample: int
    score: float = 1.0  # 1 is certain
    other: int | None = None  # the sample of the data that it copies, or shares a group with
    suggestion: str = ""
    in_val: bool = False  # whether `sample` is one of val's, and not of the data's


@dataclass(frozen=True)
class Audit:
    data: Source
    val: Source | None
    issues: list[Issue]  # worst first
    samples: Ints  # [N] that are readable, not blank and no spare copy
    points: Tensor  # [N, 96], their projected features
    outlier_scores: Tensor  # [N]
    checked_labels: int

    def counts(self) -> dict[str, int]:
        found = Counter(issue.kind for issue in self.issues)
        return {kind: found[kind] for kind in KINDS}

    def rows(self) -> list[tuple[str, str, float, str, str]]:
        """Return the issues under `COLUMNS`."""
        keys, of_val = self.data.unique_keys(), self.val.unique_keys() if self.val else []
        return [
            (
                (of_val if in_val else keys)[sample],
                kind,
                score,
                "" if other is None else keys[other],
                suggestion,
            )
            for kind, sample, score, other, suggestion, in_val in self.issues
        ]

    def to_json(self) -> Json:
        targets = self.data.targets()
        counted = targets.names if targets.kind in ("classes", "tags") else []
        return {
            "data": self.data.name,
            "images": len(self.data),
            "val": self.val and self.val.name,
            "val_images": self.val and len(self.val),
            "checked_labels": self.checked_labels,
            "issues": self.counts(),
            "classes": dict(zip(counted, targets.counts().tolist(), strict=True))
            if counted
            else {},
        }


def run(data: Source, val: Source | None, embedder: Embedder) -> Audit | None:
    """Return the audit to the main process. Every rank must call it."""
    extractor = embedder.extractor
    issues = _in_val(data, val, extractor) if val else []
    found = embedder(data)
    require(len(found.samples) > 1, f"Only one image in {data.name} can be read.")
    readable = Subset(data, found.samples)
    say("Looking for blank images and copies.")
    blank = found.samples[suspects.blanks(readable, extractor)]
    pairs = found.samples[duplicates.find(readable, extractor)]
    pairs = pairs[~np.isin(pairs, blank).any(axis=1)]
    issues += _without_picture(data, found.samples, blank)

    audits = []  # too large to send to the other ranks

    def judge() -> None:
        audit = _judge(data, found, blank, pairs, embedder.backbone.dim)
        audits.append(replace(audit, val=val, issues=_worst_first(issues + audit.issues)))

    distributed.on_main(extractor.world, judge, reads_data=True)
    return audits[0] if audits else None


def _without_picture(source: Source, readable: Ints, blank: Ints) -> list[Issue]:
    found = {"unreadable": np.setdiff1d(np.arange(len(source)), readable), "blank": blank}
    return [Issue(kind, sample) for kind, samples in found.items() for sample in samples.tolist()]


def _in_val(data: Source, val: Source, extractor: Extractor) -> list[Issue]:
    """Return the images of `val` that are unreadable or blank, or that leak from `data`."""
    readable = duplicates.thumbnails(val, extractor).samples
    broken = _without_picture(val, readable, suspects.blanks(val, extractor))
    found = {issue.sample: issue._replace(suggestion="in val") for issue in broken}
    for sample, other in duplicates.find(val, extractor, among=data).tolist():
        found.setdefault(sample, Issue("leak", sample, other=other))
    first = {name.casefold(): i for i, name in reversed(list(enumerate(data.groups() or ())))}
    groups = val.groups() or []
    for sample in np.flatnonzero(leaks.in_groups_of(data, val)).tolist():
        name = groups[sample]
        found.setdefault(sample, Issue("leak", sample, 1, first[name.casefold()], f"group {name}"))
    return [issue._replace(in_val=True) for issue in found.values()]


def _judge(data: Source, found: Extracted, blank: Ints, pairs: Ints, dim: int) -> Audit:
    """Find the outliers, the wrong labels and the spare copies. `dim` features are pooled ones."""
    targets, everything = data.targets(), np.arange(len(data))
    picture = leaks.join_groups(everything, pairs)
    # Copies would vouch for each other, unless their labels differ.
    version = picture
    if targets.kind == "classes":
        version = np.unique(np.c_[picture, targets.values], axis=0, return_inverse=True)[1]
    spare = np.flatnonzero(_best_copies(data, version, np.zeros(len(data))) != everything)
    is_judged = ~np.isin(found.samples, np.r_[blank, spare])
    samples = found.samples[is_judged]
    rows = found.values if is_judged.all() else found.values[torch.from_numpy(is_judged)]

    say("Looking for outliers and wrong labels.")
    points = project(rows, dim) if len(rows) > 1 else rows
    scores = suspects.outlier_scores(rows, dim)
    issues = [
        Issue("outlier", int(samples[row]), float(scores[row] / (scores[row] + suspects.FENCE)))
        for row in (scores > suspects.FENCE).nonzero()[:, 0].tolist()
    ]
    doubted, doubts = _doubted_labels(data, samples, points, rows, pairs)
    checked = int(np.isfinite(doubts).sum())
    issues += doubted + _spare_copies(data, _best_copies(data, picture, doubts), found, dim)
    return Audit(data, None, issues, samples, points, scores, checked)


def _best_copies(data: Source, picture: Ints, doubts: np.ndarray) -> Ints:
    """Return for each sample the best of its picture: by label, by size or else the first one."""
    members = np.flatnonzero(np.bincount(picture)[picture] > 1)
    areas = np.array([np.prod(speed.shapes_of(data, [sample])) for sample in members.tolist()])
    order = np.lexsort([-areas, doubts[members], ~data.targets().known[members]])
    best: dict[int, int] = {}
    for sample in members[order].tolist():
        best.setdefault(picture[sample], sample)
    kept = np.arange(len(picture))
    kept[members] = [best[each] for each in picture[members]]
    return kept


def _spare_copies(data: Source, kept: Ints, found: Extracted, dim: int) -> list[Issue]:
    targets, copies = data.targets(), np.flatnonzero(kept != np.arange(len(data)))
    ours, theirs = (
        found.values[np.searchsorted(found.samples, x), -dim:] for x in (copies, kept[copies])
    )
    similarities = F.cosine_similarity(ours, theirs).clamp_max(1).tolist()

    def clash(copy: int) -> str:
        if not targets.known[copy] or targets.kind == "masks":
            return ""
        one, other = targets.values[[copy, kept[copy]]]
        return "" if np.array_equal(one, other, equal_nan=True) else "labels differ"

    return [
        Issue("duplicate", copy, similarity, int(kept[copy]), clash(copy))
        for copy, similarity in zip(copies.tolist(), similarities, strict=True)
    ]


def _doubted_labels(
    data: Source, samples: Ints, points: Tensor, rows: Tensor, pairs: Ints
) -> tuple[list[Issue], np.ndarray]:
    """Return the suspects among `samples`, and the doubt [len(data)], infinite if not judged."""
    targets, doubts = data.targets(), np.full(len(data), np.inf)
    is_known = targets.known[samples]
    if targets.kind != "classes" or is_known.sum() < _LEAST_LABELS:
        return [], doubts
    samples = samples[is_known]
    present, classes = np.unique(targets.values[samples], return_inverse=True)
    if len(present) < 2:
        return [], doubts
    groups = leaks.join_groups(labels.number_groups(data, labels.shuffle_keys(data, 0)), pairs)
    # The projection keeps what sets clusters apart, and the components also finer differences.
    views = [
        x[torch.from_numpy(is_known)] for x in (points, F.normalize(principal_components(rows)))
    ]
    scores, likelier, is_suspect = suspects.doubt_labels(views, classes, groups[samples])
    doubts[samples] = scores.numpy()
    return [
        Issue("label", int(samples[i]), float(scores[i]), None, targets.names[present[likelier[i]]])
        for i in is_suspect.nonzero()[:, 0].tolist()
    ], doubts


def _worst_first(issues: list[Issue]) -> list[Issue]:
    return sorted(issues, key=lambda each: (-each.score, KINDS.index(each.kind), each.sample))
