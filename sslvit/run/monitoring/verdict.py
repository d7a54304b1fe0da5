"""Sums up a run in a headline and a detail, claiming no more than its logs show."""

from typing import Literal, NamedTuple

from sslvit import tasks
from sslvit.run.monitoring.health import Health
from sslvit.run.monitoring.online_eval import OnlineKnn, knn_title
from sslvit.runtime.run_folder import Best
from sslvit.runtime.storage import Json
from sslvit.tasks.significance import has_room, judge


class Verdict(NamedTuple):
    mood: Literal["good", "unclear", "bad"]
    headline: str
    detail: str


def verdict_of(health: Health, best: Best | None = None) -> Verdict:
    if not health.finite:
        detail = "Its latest steps were skipped. Try a lower optim.lr, or set optim.clip_norm."
        return Verdict("bad", "The loss or its gradient is NaN or infinite.", detail)
    if health.pretrained and len(health.scores) > 1:
        return _against_pretrained(*health.scores)
    if best and health.objective.supervised and not best.step:
        headline = "Fine-tuning has not beaten the linear probe, so the probe is kept."
        return Verdict("unclear", headline, _of_classifier(best).headline)
    if health.warnings.keys() - {"loader"}:
        return Verdict("bad", "This run is in trouble.", "Its warnings say what to try.")
    if best and health.objective.supervised:
        return _of_classifier(best)
    if len(health.scores) > 1:
        verdict = _from_scratch(health.scores)
        if verdict.mood == "good" or health.objective.knn_should_rise:
            return verdict
        why = "Its last block reconstructs pixels, so k-NN may fall in a healthy run."
        return Verdict("unclear", "Judge it by fine-tuning.", f"{verdict.detail} {why}")
    if health.first_loss is None:
        return Verdict("unclear", "Too early to tell.", "No step has been logged yet.")
    return _without_a_score(health.first_loss, health.recent[-1], health.objective.supervised)


def _of_classifier(best: Best) -> Verdict:
    score, detail = tasks.read_score(best.score), f"That is checkpoints/best, step {best.step:,}."
    metric = score.metric
    headline = f"The model's {metric.title} on the val images is {metric.format(score.value)}."
    if tasks.by_metric(metric.name).beats_chance(score):
        return Verdict("good", headline, detail)
    return Verdict("unclear", headline, f"Guessing might do as well. {detail}")


def _from_scratch(scores: list[OnlineKnn]) -> Verdict:
    *earlier, last = scores
    if "worse" in judge([last.against(knn) for knn in earlier]):
        peak = max(earlier, key=lambda knn: knn.merit)
        return Verdict("unclear", "It has lost ground.", _knn_change(peak, last))
    if judge([last.against(earlier[0])]) == ["better"]:
        return Verdict("good", "It is learning.", _knn_change(earlier[0], last))
    return Verdict("unclear", "No clear gain so far.", _knn_change(earlier[0], last))


def _against_pretrained(start: OnlineKnn, *later: OnlineKnn) -> Verdict:
    best = max(later, key=lambda knn: knn.merit)

    def beats(reference: OnlineKnn) -> bool:  # the best of many scores is judged with all of them
        return judge([knn.against(reference) for knn in later])[later.index(best)] == "better"

    as_given = start.as_given
    detail = f"{_knn_change(start, best)} That step is checkpoints/best."
    if best.merit <= start.merit:
        detail = f"{_knn_change(start, later[-1])} checkpoints/best holds the starting weights."
    if as_given and as_given.view:
        detail += f" Untouched, {as_given.view}, they score {as_given}."

    reference = max(start, as_given or start, key=lambda knn: knn.merit)
    saturated = reference.errors is not None and not has_room(reference.errors, len(later))
    if saturated and judge([best.against(reference)]) != ["worse"]:
        advice = (
            "Even a perfect model would not clearly win. "
            "Give more labels, from more groups if they have any, or harder ones."
        )
        why = "There is no room to improve on these labels."
        if not reference.metric.is_nearly_perfect(reference.value):
            why = "These labels are too few to tell."
        return Verdict("unclear", why, f"{detail} {advice}")
    if best.merit <= start.merit:
        return Verdict("bad", "Nothing beat the starting weights.", detail)
    if as_given and best.merit <= as_given.merit:
        return Verdict("bad", "Nothing beat the starting weights as they were given.", detail)
    if not (beats(start) and beats(as_given or start)):
        return Verdict("unclear", "Nothing clearly beat the starting weights.", detail)
    if as_given is None:
        detail += " They were not scored at their own image size: sslvit compare does that."
        return Verdict("unclear", "It gained on its starting weights at this image size.", detail)
    return Verdict("good", "It beat its starting weights.", detail)


def _without_a_score(first: Json, last: Json, supervised: bool) -> Verdict:
    loss = f"The loss went from {first['loss']:.3g} to {last['loss']:.3g}."
    if first is last:
        loss = f"The mean loss up to step {last['step']:,} is {last['loss']:.3g}."
    advice = f"For a score, give labelled images as data.{'val' if supervised else 'labelled'}."
    return Verdict("unclear", "No fault seen, and no score yet.", f"{loss} {advice}")


def _knn_change(start: OnlineKnn, end: OnlineKnn) -> str:
    sample = f"{start.images:,} labelled images"
    if start.classes and start.chance is not None:
        chance = start.metric.format(start.chance, 0)
        sample += f" of {start.classes:,} classes, where guessing scores {chance},"
    text = (
        f"{knn_title(start.metric)} among {sample} went from {start} at step "
        f"{start.step:,} to {end} at step {end.step:,}"
    )
    test = end.against(start)
    if not (start.errors and end.errors) or test.won is None:
        return f"{text}."
    return f"{text}: {test.won:,} images became right and {test.lost:,} wrong."
