"""Accuracies in percent, with 95% intervals for the luck of the val set's draw."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import binomtest
from torch import Tensor

from sslvit.errors import some_of
from sslvit.evaluation.labels import Labelled

PLACES = 5
NO_ANSWER = -1
_Z = 1.959964


def ranked(scores: Tensor) -> Tensor:
    """The best classes [Q, PLACES] of [Q, classes]. A tie goes to the lower number."""
    best = scores.sort(dim=1, descending=True, stable=True)
    answers = best.indices.masked_fill(best.values == -torch.inf, NO_ANSWER)[:, :PLACES]
    return F.pad(answers, (0, PLACES - answers.shape[1]), value=NO_ANSWER)


def accuracies(answers: Tensor, val: Labelled) -> dict[str, Any]:
    hits, truth = (answers == val.labels[:, None]).numpy(), val.labels.numpy()
    present, counts = np.unique(truth, return_counts=True)
    right = np.bincount(truth, weights=hits[:, 0])[present]
    balanced = (right / counts).mean()
    # Agresti and Coull's added trials, shared among the classes, keep it wide at 0% and 100%.
    added = _Z**2 / len(present)
    rates = (right + added / 2) / (counts + added)
    margin = _Z * np.sqrt((rates * (1 - rates) / (counts + added)).sum()) / len(present)
    return {
        **_share("top1", hits[:, 0].sum(), len(truth)),
        **_share("top5", hits.sum(), len(truth)),
        "balanced": 100 * float(balanced),
        "balanced_interval": (100 * (rates.mean() + margin * np.array([-1, 1])))
        .clip(0, 100)
        .tolist(),
        "samples": len(truth),
        "per_class": {
            val.classes[label]: {**_share("top1", its_right, count), "samples": int(count)}
            for label, its_right, count in zip(present, right, counts, strict=True)
        },
    }


def confusion(answers: Tensor, val: Labelled) -> dict[str, dict[str, int]]:
    """By true class, how often each class was the answer."""
    pairs, counts = torch.stack([val.labels, answers[:, 0]], dim=1).unique(
        dim=0, return_counts=True
    )
    found: dict[str, dict[str, int]] = {}
    for (true, answer), count in zip(pairs.tolist(), counts.tolist(), strict=True):
        found.setdefault(val.classes[true], {})[val.classes[answer]] = count
    return found


def summary(result: dict[str, Any]) -> str:
    low, high = result["top1_interval"]
    worst = min(result["per_class"], key=lambda name: result["per_class"][name]["top1"])
    unreadable = [key for keys in result["unreadable"].values() for key in keys]
    return (
        f"  top-1 {result['top1']:.2f}% (95% interval {low:.1f} to {high:.1f})   "
        f"top-5 {result['top5']:.2f}%   balanced {result['balanced']:.2f}%\n"
        f"  weakest class: {worst}, {result['per_class'][worst]['top1']:.1f}%"
    ) + (f"\n  not counted, since unreadable: {some_of(unreadable)}" if unreadable else "")


def _share(name: str, right: int, total: int) -> dict[str, Any]:
    interval = binomtest(int(right), int(total)).proportion_ci(method="wilson")
    return {
        name: 100 * int(right) / int(total),
        f"{name}_interval": [100 * float(x) for x in interval],
    }
