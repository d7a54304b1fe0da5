"""What a run's logs say about it: the warnings on the way, and the verdict."""

import math
import statistics
from collections import deque
from dataclasses import dataclass
from typing import Any, Literal

from sslvit.runtime.run_folder import Best

Line = dict[str, Any]  # of metrics.jsonl or of checks.jsonl

_SETTLED = 0.25  # of the run, and at least `_SETTLED_STEPS`: a young teacher is flat by nature
_SETTLED_STEPS = 50
_LEAST_INFORMATION = 0.05  # nats
_LEAST_SPREAD = 0.01
_WAITING = 0.25  # of the time, and at least `_LOST_SECONDS` over the whole run
_LOST_SECONDS = 300
_WINDOW = 3  # lines, of which the median counts


@dataclass(frozen=True)
class Verdict:
    mood: Literal["good", "unclear", "bad"]
    headline: str
    detail: str


class Health:
    """Reads lines in order. Each kind of trouble is reported once."""

    def __init__(self, pretrained: bool, batch_size: int) -> None:
        self.pretrained, self.batch_size = pretrained, batch_size
        self.warnings: dict[str, str] = {}
        self.scores: list[Line] = []
        self._recent: deque[Line] = deque(maxlen=_WINDOW)
        self._first = self._lowest = self._latest = self._first_spread = math.nan
        self._finite = True

    def read(self, line: Line) -> list[str]:
        """Returns the warnings that are new."""
        found = self._check(line) if "loss" not in line else self._training(line)
        new = {kind: text for kind, text in found.items() if kind not in self.warnings}
        self.warnings |= new
        return list(new.values())

    def _check(self, line: Line) -> dict[str, str]:
        if math.isnan(self._first_spread):
            self._first_spread = line["spread"]
        if "knn" in line:
            if self.scores and line["sample"] != self.scores[0]["sample"]:
                self.scores.clear()  # a resumed run changed its sample: they do not compare
            self.scores.append(line)
        # Fresh features often get worse before they get better.
        if not (self.pretrained or line["progress"] >= 0.5):
            return {}
        gentler = "a tenth of optim.lr, or a longer optim.freeze_backbone"
        cure = f"Try {gentler if self.pretrained else 'a lower optim.lr'}."
        found, start = {}, self.scores[0] if "knn" in line else None
        collapsed = line["spread"] < min(_LEAST_SPREAD, self._first_spread / 10)
        if collapsed and "divergence" not in self.warnings:  # which has named the cause
            found["collapse"] = (
                f"Collapse by step {line['step']:,}: all images get nearly the same feature. {cure}"
            )
        if start and line["knn"] < start["knn"] - _margin(start):
            found["sinking"] = (
                f"k-NN has sunk from {start['knn']:.1f}% to {line['knn']:.1f}% by step "
                f"{line['step']:,}. {cure}"
            )
        return found

    def _training(self, line: Line) -> dict[str, str]:
        self._finite = line["loss"] is not None
        if not self._finite:
            return {}
        self._recent.append(line)
        self._latest = line["loss"]
        if math.isnan(self._first):
            self._first = self._lowest = line["loss"]
        if len(self._recent) < _WINDOW:
            return {}
        # A teacher is a moving target, so its student's loss may rise in a sound run.
        found = self._collapse(line) if "teacher_entropy" in line else self._divergence(line)
        return found | self._loader(line)

    def _loader(self, line: Line) -> dict[str, str]:
        share = self._median("data_wait")
        if line["step"] < _SETTLED_STEPS or share <= _WAITING:
            return {}
        images = self.batch_size * line["step"] / line["progress"]
        if share * images / self._median("images_per_second") < _LOST_SECONDS:
            return {}
        return {
            "loader": f"The model waits for data {share:.0%} of the time. If cores are idle, "
            "raise data.workers; for large photos, pack with --max-side 256."
        }

    def _collapse(self, line: Line) -> dict[str, str]:
        settled = line["progress"] >= _SETTLED and line["step"] >= _SETTLED_STEPS
        if not settled or self._median("teacher_information") > _LEAST_INFORMATION:
            return {}
        if self._median("teacher_entropy") > 0.5:
            return {
                "collapse": f"Collapse to uniform by step {line['step']:,}: the teacher gives "
                "every image the same flat answer. Try a lower objective.teacher_temp, or in a "
                "short run a lower objective.momentum."
            }
        return {
            "collapse": f"Collapse to one prototype by step {line['step']:,}: the teacher gives "
            "every image the same sharp answer. Try a lower objective.centre_momentum, or a "
            "lower optim.lr."
        }

    def _divergence(self, line: Line) -> dict[str, str]:
        loss = self._median("loss")
        self._lowest = min(self._lowest, loss)
        if loss - self._lowest <= max((self._first - self._lowest) / 4, abs(self._lowest) / 2):
            return {}
        return {
            "divergence": f"The loss is diverging: from {self._lowest:.3g} up to {loss:.3g} by "
            f"step {line['step']:,}. Try a lower optim.lr, or set optim.clip_norm."
        }

    def _median(self, key: str) -> float:
        return statistics.median(line.get(key) or 0 for line in self._recent)

    def verdict(self, best: Best | None = None) -> Verdict:
        if not self._finite:
            detail = "Its latest steps were skipped. Try a lower optim.lr, or set optim.clip_norm."
            return Verdict("bad", "The loss or its gradient is not finite.", detail)
        if self.pretrained and len(self.scores) > 1:
            return self._against_the_start()
        if self.warnings.keys() - {"loader"}:
            return Verdict("bad", "This run is in trouble.", "Its warnings say what to try.")
        if best and "balanced" in best.score:
            return self._of_a_classifier(best.step, best.score)
        if len(self.scores) > 1:
            return self._from_scratch()
        if math.isnan(self._first):
            return Verdict("unclear", "Too early to tell.", "No step has been logged yet.")
        detail = (
            f"The loss went from {self._first:.3g} to {self._latest:.3g}. For a score, give "
            "labelled images: data.labelled in pretraining, data.val in fine-tuning."
        )
        return Verdict("unclear", "No fault seen, and no score yet.", detail)

    def _of_a_classifier(self, step: int, score: Line) -> Verdict:
        headline = f"The classifier gets {score['top1']:.1f}% of the val images right."
        detail = f"That is checkpoints/best, step {step:,}."
        if above_chance(score) > 0:
            return Verdict("good", headline, detail)
        return Verdict("unclear", headline, f"Guessing might do as well. {detail}")

    def _from_scratch(self) -> Verdict:
        start, last = self.scores[0], self.scores[-1]
        peak = max(self.scores, key=lambda line: line["knn"])
        if last["knn"] < peak["knn"] - 2 * _margin(peak):  # the highest of many is lucky too
            return Verdict("unclear", "It has lost ground.", _change(peak, last))
        if last["knn"] > start["knn"] + _margin(start):
            return Verdict("good", "It is learning.", _change(start, last))
        return Verdict("unclear", "No clear gain so far.", _change(start, last))

    def _against_the_start(self) -> Verdict:
        start, best = self.scores[0], max(self.scores, key=lambda line: line["knn"])
        if best is start:
            detail = f"{_change(start, self.scores[-1])} checkpoints/best holds the start."
            return Verdict("bad", "Nothing beat the starting weights.", detail)
        detail = f"{_change(start, best)} That step is checkpoints/best."
        if best["knn"] > start["knn"] + _margin(start):
            return Verdict("good", "It beat its starting weights.", detail)
        return Verdict("unclear", "Nothing clearly beat the starting weights.", detail)


def above_chance(score: Line) -> float:
    """The points by which a classifier's balanced accuracy surely beats guessing."""
    return score["balanced_interval"][0] - 100 / len(score["per_class"])


def _margin(check: Line) -> float:
    """Two standard errors of the difference between two scores like this one, in points."""
    rate = (check["knn"] / 100 * check["images"] + 2) / (check["images"] + 4)
    return 200 * math.sqrt(2 * rate * (1 - rate) / check["images"])


def _change(start: Line, end: Line) -> str:
    return (
        f"k-NN among {start['images']:,} labelled images went from {start['knn']:.1f}% at step "
        f"{start['step']:,} to {end['knn']:.1f}% at step {end['step']:,}; chance can move it by "
        f"{_margin(start):.1f} points."
    )
