"""A run in two sentences, no kinder than its logs."""

from typing import Literal, NamedTuple

from sslvit import tasks
from sslvit.run.monitoring.checks import knn_title, paired
from sslvit.run.monitoring.health import Health, Line
from sslvit.runtime.run_folder import Best
from sslvit.tasks.significance import NEARLY_PERFECT, Evidence, has_room, judge


class Verdict(NamedTuple):
    mood: Literal["good", "unclear", "bad"]
    headline: str
    detail: str


def verdict_of(health: Health, best: Best | None = None) -> Verdict:
    if not health.finite:
        detail = "Its latest steps were skipped. Try a lower optim.lr, or set optim.clip_norm."
        return Verdict("bad", "The loss or its gradient is NaN or infinite.", detail)
    if health.pretrained and len(health.scores) > 1:
        return _against_the_start(*health.scores)
    if best and health.objective.supervised and not best.step:
        headline = "Fine-tuning has not beaten the linear probe, so the probe is kept."
        return Verdict("unclear", headline, _of_a_classifier(best).headline)
    if health.warnings.keys() - {"loader"}:
        return Verdict("bad", "This run is in trouble.", "Its warnings say what to try.")
    if best and health.objective.supervised:
        return _of_a_classifier(best)
    if len(health.scores) > 1:
        verdict = _from_scratch(health.scores)
        if verdict.mood == "good" or health.objective.knn_should_rise:
            return verdict
        why = "Its last block draws pixels, so k-NN may sink in a sound run."
        return Verdict("unclear", "Judge it by fine-tuning.", f"{verdict.detail} {why}")
    if health.first_loss is None:
        return Verdict("unclear", "Too early to tell.", "No step has been logged yet.")
    return _without_a_score(health.first_loss, health.recent[-1], health.objective.supervised)


def _of_a_classifier(best: Best) -> Verdict:
    task, detail = tasks.of_score(best.score), f"That is checkpoints/best, step {best.step:,}."
    if task.beats_chance(best.score):
        return Verdict("good", task.headline(best.score), detail)
    return Verdict("unclear", task.headline(best.score), f"Guessing might do as well. {detail}")


def _from_scratch(checks: list[Line]) -> Verdict:
    *earlier, last = checks
    if "worse" in judge([paired(last, check) for check in earlier]):
        peak = max(earlier, key=lambda check: check["knn"])
        return Verdict("unclear", "It has lost ground.", _change(peak, last))
    if judge([paired(last, earlier[0])]) == ["better"]:
        return Verdict("good", "It is learning.", _change(earlier[0], last))
    return Verdict("unclear", "No clear gain so far.", _change(earlier[0], last))


def _against_the_start(start: Line, *later: Line) -> Verdict:
    best = max(later, key=lambda check: check["knn"])

    def beats(reference: Line) -> bool:  # the best of many checks is judged with all of them
        return judge([paired(check, reference) for check in later])[later.index(best)] == "better"

    as_given = start.get("as_given")
    detail = f"{_change(start, best)} That step is checkpoints/best."
    if best["knn"] <= start["knn"]:
        detail = f"{_change(start, later[-1])} checkpoints/best holds the start."
    if as_given and as_given["view"]:
        detail += f" Untouched, {as_given['view']}, the start scores {as_given['knn']:.1f}%."

    reference = max(start, as_given or start, key=lambda check: check["knn"])
    if _is_full(reference, len(later)) and judge([paired(best, reference)]) != ["worse"]:
        advice = (
            "Even a perfect model would not clearly win. "
            "Give more labels, from more groups if they have any, or harder ones."
        )
        why = "There is no room to improve on these labels."
        if reference["knn"] < NEARLY_PERFECT:
            why = "These labels are too few to tell."
        return Verdict("unclear", why, f"{detail} {advice}")
    if best["knn"] <= start["knn"]:
        return Verdict("bad", "Nothing beat the starting weights.", detail)
    if as_given and best["knn"] <= as_given["knn"]:
        return Verdict("bad", "Nothing beat the starting weights as they were given.", detail)
    if not (beats(start) and beats(as_given or start)):
        return Verdict("unclear", "Nothing clearly beat the starting weights.", detail)
    if as_given is None:
        detail += " The start was not scored at its own image size: sslvit compare does that."
        return Verdict("unclear", "It gained on its starting weights at this image size.", detail)
    return Verdict("good", "It beat its starting weights.", detail)


def _is_full(check: Line, tests: int) -> bool:
    return "evidence" in check and not has_room(Evidence(**check["evidence"]), tests)


def _without_a_score(first: Line, last: Line, supervised: bool) -> Verdict:
    loss = f"The loss went from {first['loss']:.3g} to {last['loss']:.3g}."
    if first is last:
        loss = f"The mean loss up to step {last['step']:,} is {last['loss']:.3g}."
    advice = f"For a score, give labelled images as data.{'val' if supervised else 'labelled'}."
    return Verdict("unclear", "No fault seen, and no score yet.", f"{loss} {advice}")


def _change(start: Line, end: Line) -> str:
    sample = f"{start['images']:,} labelled images"
    if "classes" in start:
        sample += f" of {start['classes']:,} classes, where guessing scores {start['chance']:.0f}%,"
    text = (
        f"{knn_title(start)} among {sample} went from {start['knn']:.1f}% at step "
        f"{start['step']:,} to {end['knn']:.1f}% at step {end['step']:,}"
    )
    test = paired(end, start)
    if "evidence" not in start or "evidence" not in end or test.won is None:
        return f"{text}."
    return f"{text}: {test.won:,} images became right and {test.lost:,} wrong."
