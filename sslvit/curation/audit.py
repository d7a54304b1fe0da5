"""Finds what is wrong with a dataset's images, with its labels and with its split."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.curation import suspects
from sslvit.curation.features import Embedder, project
from sslvit.data.loading.order import Ints
from sslvit.data.sources.source import Source, Subset
from sslvit.data.targets import Targets
from sslvit.errors import require
from sslvit.evaluation import labels, leaks
from sslvit.features import duplicates, speed
from sslvit.features.extraction import Extracted
from sslvit.runtime import distributed
from sslvit.runtime.console import say
from sslvit.runtime.storage import Json

KINDS = "unreadable", "blank", "leak", "duplicate", "label", "outlier"
COLUMNS = "key", "issue", "score", "other", "suggestion"
_LEAST_LABELS = 10


class Issue(NamedTuple):
    kind: str
    sample: int  # of val for a leak, and else of the data
    score: float = 1.0  # 1 is certain
    other: int | None = None  # the sample of the data that it copies, or shares a group with
    suggestion: str = ""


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
                (of_val if kind == "leak" else keys)[sample],
                kind,
                score,
                "" if other is None else keys[other],
                suggestion,
            )
            for kind, sample, score, other, suggestion in self.issues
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
    found = embedder(data)
    require(len(found.samples) > 1, f"Only one image in {data.name} can be read.")
    readable = Subset(data, found.samples)
    say("Looking for blank images and copies.")
    blank = found.samples[suspects.blanks(readable, extractor)]
    pairs = found.samples[duplicates.find(readable, extractor)]
    issues = _leaks(data, val, duplicates.find(val, extractor, among=data)) if val else []

    audits = []  # too large to send to the other ranks

    def judge() -> None:
        audits.append(_judge(data, val, found, blank, pairs, issues, embedder))

    distributed.on_main(extractor.world, judge, reads_data=True)
    return audits[0] if audits else None


def _judge(
    data: Source,
    val: Source | None,
    found: Extracted,
    blank: Ints,
    pairs: Ints,
    leaking: list[Issue],
    embedder: Embedder,
) -> Audit:
    dim, targets = embedder.backbone.dim, data.targets()
    unreadable = np.setdiff1d(np.arange(len(data)), found.samples)
    issues = [Issue("unreadable", sample) for sample in unreadable.tolist()]
    issues += [Issue("blank", sample) for sample in blank.tolist()] + leaking

    pairs = pairs[~np.isin(pairs, blank).any(axis=1)]
    picture = leaks.join_groups(np.arange(len(data)), pairs)
    kept = _copies_to_keep(data, targets, picture)
    copies = np.flatnonzero(kept != np.arange(len(data)))
    ours, theirs = (
        found.values[np.searchsorted(found.samples, x), -dim:] for x in (copies, kept[copies])
    )
    for copy, similarity in zip(
        copies.tolist(), F.cosine_similarity(ours, theirs).tolist(), strict=True
    ):
        issues.append(Issue("duplicate", copy, min(similarity, 1), int(kept[copy])))

    # Copies would vouch for each other, unless their labels differ.
    is_alike = targets.values[copies] == targets.values[kept[copies]]
    spare = copies[is_alike] if targets.kind == "classes" else copies
    is_judged = ~np.isin(found.samples, np.r_[blank, spare])
    samples = found.samples[is_judged]
    rows = found.values if is_judged.all() else found.values[torch.from_numpy(is_judged)]
    if len(samples) < 2:
        nothing = torch.zeros(len(samples), 1)
        return Audit(data, val, _worst_first(issues), samples, nothing, nothing[:, 0], 0)

    say("Looking for outliers and wrong labels.")
    points, scores = project(rows, dim), suspects.outlier_scores(rows, dim)
    for row in (scores > suspects.FENCE).nonzero()[:, 0].tolist():
        score = float(scores[row] / (scores[row] + suspects.FENCE))
        issues.append(Issue("outlier", int(samples[row]), score))
    doubted, checked = _doubted_labels(data, samples, points, pairs)
    return Audit(data, val, _worst_first(issues + doubted), samples, points, scores, checked)


def _leaks(data: Source, val: Source, pairs: Ints) -> list[Issue]:
    found = {sample: Issue("leak", sample, other=other) for sample, other in pairs[::-1].tolist()}
    first = {name.casefold(): i for i, name in reversed(list(enumerate(data.groups() or ())))}
    groups = val.groups() or []
    for sample in np.flatnonzero(leaks.in_groups_of(data, val)).tolist():
        name = groups[sample]
        found.setdefault(sample, Issue("leak", sample, 1, first[name.casefold()], f"group {name}"))
    return list(found.values())


def _copies_to_keep(data: Source, targets: Targets, picture: Ints) -> Ints:
    """Return for each sample the best of its picture: a labelled, a large or else the first one."""
    members = np.flatnonzero(np.bincount(picture)[picture] > 1)
    areas = [np.prod(speed.shapes_of(data, [sample])) for sample in members.tolist()]
    best: dict[int, int] = {}
    for sample in members[np.lexsort([-np.array(areas), ~targets.known[members]])].tolist():
        best.setdefault(picture[sample], sample)
    kept = np.arange(len(picture))
    kept[members] = [best[each] for each in picture[members]]
    return kept


def _doubted_labels(
    data: Source, samples: Ints, points: Tensor, pairs: Ints
) -> tuple[list[Issue], int]:
    """Return the suspects among those samples that have a class, and how many have one."""
    targets = data.targets()
    is_known = targets.known[samples]
    if targets.kind != "classes" or is_known.sum() < _LEAST_LABELS:
        return [], 0
    samples = samples[is_known]
    present, classes = np.unique(targets.values[samples], return_inverse=True)
    if len(present) < 2:
        return [], 0
    groups = leaks.join_groups(labels.number_groups(data, labels.shuffle_keys(data, 0)), pairs)
    scores, likelier, is_suspect = suspects.doubt_labels(
        points[torch.from_numpy(is_known)], classes, groups[samples]
    )
    return [
        Issue("label", int(samples[i]), float(scores[i]), None, targets.names[present[likelier[i]]])
        for i in is_suspect.nonzero()[:, 0].tolist()
    ], len(samples)


def _worst_first(issues: list[Issue]) -> list[Issue]:
    return sorted(issues, key=lambda each: (-each.score, KINDS.index(each.kind), each.sample))
