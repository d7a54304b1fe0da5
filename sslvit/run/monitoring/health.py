"""The warnings that follow from a run's logs."""

from collections import deque
from statistics import median

from sslvit.objectives.base import Objective
from sslvit.run.monitoring.online_eval import OnlineKnn
from sslvit.runtime.storage import Json
from sslvit.tasks import significance

_GRACE_SHARE, _GRACE_STEPS = 0.25, 50  # both pass first, since a young teacher's output is flat
_LEAST_SPREAD = 0.01
_MAX_DATA_WAIT, _LOST_SECONDS = 0.25, 300  # a share of the time, and its cost over the whole run
_NOISE = 1.0  # nats, by which a classifier's loss may rise from near zero
_WINDOW = 3  # log lines, whose median is judged


class Health:
    """Reads a run's log lines in order, and warns once of each kind of trouble."""

    def __init__(self, objective: type[Objective], pretrained: bool, batch_size: int) -> None:
        self.objective, self.pretrained, self.batch_size = objective, pretrained, batch_size
        self.warnings: dict[str, str] = {}  # by kind
        self.scores: list[OnlineKnn] = []  # all on one sample
        self._sample = None
        self.first_loss: Json | None = None
        self.recent: deque[Json] = deque(maxlen=_WINDOW)  # the last that have a finite loss
        self.finite = True  # whether the latest loss is finite
        self._lowest_loss = float("inf")
        self._first_spread: float | None = None

    def read_logs(self, metrics: list[Json], evals: list[Json]) -> None:
        for line in metrics:
            self.read_metrics(line)
        for line in evals:
            self.read_eval(line)

    def read_metrics(self, line: Json) -> list[str]:
        """Read a line of metrics.jsonl, and return any new warnings."""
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
        medians = {key: median(recent.get(key) or 0 for recent in self.recent) for key in line}
        return self._add_warnings(
            collapse=self._objective_collapse(line, medians),
            divergence=self._divergence(line, medians["loss"], self.first_loss["loss"]),
            loader=self._slow_loader(line, medians),
        )

    def read_eval(self, line: Json) -> list[str]:
        """Read a line of online evaluation, from checks.jsonl, and return any new warnings."""
        if self._first_spread is None:
            self._first_spread = line["spread"]
        if "knn" in line:
            if line["sample"] != self._sample:
                self.scores.clear()  # a resumed run changed its sample: they do not compare
            self._sample = line["sample"]
            self.scores.append(OnlineKnn.from_json(line))
        # Fresh features often get worse before they get better.
        if not (self.pretrained or line["progress"] >= 0.5):
            return []
        collapse = self._feature_collapse(line, self._first_spread)
        return self._add_warnings(collapse=collapse, sinking=self._knn_decline(line))

    def _add_warnings(self, **by_kind: str | None) -> list[str]:
        new = {kind: text for kind, text in by_kind.items() if text and kind not in self.warnings}
        self.warnings |= new
        return list(new.values())

    def _objective_collapse(self, line: Json, medians: Json) -> str | None:
        past_grace = line["step"] >= _GRACE_STEPS and line["progress"] >= _GRACE_SHARE
        diagnosis = past_grace and self.objective.diagnose(medians)
        return f"By step {line['step']:,}: {diagnosis}" if diagnosis else None

    def _divergence(self, line: Json, loss: float, first: float) -> str | None:
        lowest = self._lowest_loss = min(self._lowest_loss, loss)
        tolerated = max((first - lowest) / 4, abs(lowest) / 2, _NOISE * self.objective.supervised)
        if loss - lowest <= tolerated or not self.objective.loss_should_fall:
            return None
        return (
            f"The loss is diverging: from {lowest:.3g} up to {loss:.3g} by step {line['step']:,}. "
            "Try a lower learning rate (optim.lr), or set optim.clip_norm."
        )

    def _slow_loader(self, line: Json, medians: Json) -> str | None:
        if line["step"] < _GRACE_STEPS or (waiting := medians["data_wait"]) <= _MAX_DATA_WAIT:
            return None
        images = self.batch_size * line["step"] / line["progress"]
        if waiting * images / medians["images_per_second"] < _LOST_SECONDS:
            return None
        return (
            f"The model waits for data {waiting:.0%} of the time. If cores are idle, raise "
            "data.workers; for large photos, pack with --max-side 256."
        )

    def _feature_collapse(self, line: Json, first_spread: float) -> str | None:
        collapsed = line["spread"] < min(_LEAST_SPREAD, first_spread / 10)
        if not collapsed or "divergence" in self.warnings:  # which has named the cause
            return None
        return (
            f"Collapse by step {line['step']:,}: all images get nearly the same feature. "
            f"{self._advice()}"
        )

    def _knn_decline(self, line: Json) -> str | None:
        should_rise = self.pretrained or self.objective.knn_should_rise
        if "knn" not in line or len(self.scores) < 2 or not should_rise:
            return None
        start, *later = self.scores
        if significance.judge([each.against(start) for each in later])[-1] != "worse":
            return None
        step = f"{line['step']:,}"
        return f"k-NN has fallen from {start} to {later[-1]} by step {step}. {self._advice()}"

    def _advice(self) -> str:
        if self.pretrained:
            return "Try a tenth of optim.lr, or a longer optim.freeze_backbone."
        return "Try a lower learning rate (optim.lr)."
