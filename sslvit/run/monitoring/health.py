"""The warnings that follow from a run's logs."""

import statistics
from collections import deque
from typing import Any

from sslvit.objectives.base import Objective
from sslvit.run.monitoring.checks import paired
from sslvit.tasks import significance

Line = dict[str, Any]  # of metrics.jsonl or of checks.jsonl

_SETTLED = 0.25  # of the run, and at least `_SETTLED_STEPS`: a young teacher is flat by nature
_SETTLED_STEPS = 50
_LEAST_SPREAD = 0.01
_WAITING = 0.25  # of the time, and at least `_LOST_SECONDS` over the whole run
_LOST_SECONDS = 300
_NOISE = 1.0  # nats, by which a classifier's loss may rise from near zero
_WINDOW = 3  # lines, of which the median counts


class Health:
    """Reads a run's lines in order. Each kind of trouble is reported once."""

    def __init__(self, objective: type[Objective], pretrained: bool, batch_size: int) -> None:
        self.objective, self.pretrained, self.batch_size = objective, pretrained, batch_size
        self.warnings: dict[str, str] = {}  # by kind
        self.scores: list[Line] = []  # the checks that have a k-NN, all on one sample
        self.first_loss: Line | None = None
        self.recent: deque[Line] = deque(maxlen=_WINDOW)  # the last that have a finite loss
        self.finite = True  # whether the latest loss is
        self._lowest_loss = float("inf")
        self._first_spread: float | None = None

    def read_logs(self, metrics: list[Line], checks: list[Line]) -> None:
        for line in metrics:
            self.read_metrics(line)
        for line in checks:
            self.read_check(line)

    def read_metrics(self, line: Line) -> list[str]:
        """Returns the warnings that are new."""
        self.finite = line["loss"] is not None
        if not self.finite:
            return []
        if self.recent and line.get("resolution") != self.recent[-1].get("resolution"):
            self.recent.clear()  # views of another size have another loss
            self.first_loss = None
        self.recent.append(line)
        if self.first_loss is None:
            self.first_loss, self._lowest_loss = line, line["loss"]
        if len(self.recent) < _WINDOW:
            return []
        medians = {
            key: statistics.median(recent.get(key) or 0 for recent in self.recent) for key in line
        }
        return self._new(
            collapse=self._collapse(line, medians),
            divergence=self._divergence(line, medians["loss"], self.first_loss["loss"]),
            loader=self._slow_loader(line, medians),
        )

    def read_check(self, line: Line) -> list[str]:
        if self._first_spread is None:
            self._first_spread = line["spread"]
        if "knn" in line:
            if self.scores and line["sample"] != self.scores[0]["sample"]:
                self.scores.clear()  # a resumed run changed its sample: they do not compare
            self.scores.append(line)
        # Fresh features often get worse before they get better.
        if not (self.pretrained or line["progress"] >= 0.5):
            return []
        return self._new(
            collapse=self._same_features(line, self._first_spread), sinking=self._sinking(line)
        )

    def _new(self, **found: str | None) -> list[str]:
        new = {kind: text for kind, text in found.items() if text and kind not in self.warnings}
        self.warnings |= new
        return list(new.values())

    def _collapse(self, line: Line, medians: Line) -> str | None:
        settled = line["step"] >= _SETTLED_STEPS and line["progress"] >= _SETTLED
        diagnosis = settled and self.objective.diagnose(medians)
        return f"By step {line['step']:,}: {diagnosis}" if diagnosis else None

    def _divergence(self, line: Line, loss: float, first: float) -> str | None:
        lowest = self._lowest_loss = min(self._lowest_loss, loss)
        tolerated = max((first - lowest) / 4, abs(lowest) / 2, _NOISE * self.objective.supervised)
        if loss - lowest <= tolerated or not self.objective.loss_should_fall:
            return None
        return (
            f"The loss is diverging: from {lowest:.3g} up to {loss:.3g} by step {line['step']:,}. "
            "Try a lower learning rate (optim.lr), or set optim.clip_norm."
        )

    def _slow_loader(self, line: Line, medians: Line) -> str | None:
        if line["step"] < _SETTLED_STEPS or (waiting := medians["data_wait"]) <= _WAITING:
            return None
        images = self.batch_size * line["step"] / line["progress"]
        if waiting * images / medians["images_per_second"] < _LOST_SECONDS:
            return None
        return (
            f"The model waits for data {waiting:.0%} of the time. If cores are idle, raise "
            "data.workers; for large photos, pack with --max-side 256."
        )

    def _same_features(self, line: Line, first_spread: float) -> str | None:
        collapsed = line["spread"] < min(_LEAST_SPREAD, first_spread / 10)
        if not collapsed or "divergence" in self.warnings:  # which has named the cause
            return None
        return (
            f"Collapse by step {line['step']:,}: all images get nearly the same feature. "
            f"{self._cure()}"
        )

    def _sinking(self, line: Line) -> str | None:
        if "knn" not in line or len(self.scores) < 2:
            return None
        if not (self.pretrained or self.objective.knn_should_rise):
            return None
        start, *later = self.scores
        if significance.judge([paired(check, start) for check in later])[-1] != "worse":
            return None
        return (
            f"k-NN has sunk from {start['knn']:.1f}% to {line['knn']:.1f}% by step "
            f"{line['step']:,}. {self._cure()}"
        )

    def _cure(self) -> str:
        if self.pretrained:
            return "Try a tenth of optim.lr, or a longer optim.freeze_backbone."
        return "Try a lower learning rate (optim.lr)."
