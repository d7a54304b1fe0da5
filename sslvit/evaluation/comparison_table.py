"""The result of a comparison as text."""

from collections.abc import Iterable
from typing import Any

from sslvit import tasks
from sslvit.evaluation.comparison import METHODS, name_of
from sslvit.evaluation.scores import images_scored
from sslvit.tasks.significance import NEARLY_PERFECT

_MARKS = {"better": "+", "worse": "-", "cannot tell": "?", None: " "}


def table(result: dict[str, Any]) -> str:
    rows, lines = result["models"], []
    width = max(len(row["model"]) for row in rows)

    def line(name: str, view: str, cells: Iterable[str]) -> str:
        return f"{name:{width}}  {view:13}" + "".join(cell.rjust(25) for cell in cells)

    first_scores = [score for score in rows[0]["scores"] if score["method"] == "knn"]
    titles = list(map(_title, first_scores))
    for method, title in METHODS.items():
        lines += ["", line(title, "", titles)]
        for row in rows:
            view = "{}x{} {}".format(*row["image_size"], row["pool"] or "")
            cells = (_cell(score) for score in row["scores"] if score["method"] == method)
            lines.append(line(row["model"], view, cells))
    metric = tasks.of_score(first_scores[0]).title
    lines += [
        "",
        f"Scores are {metric} in percent (95% interval) on {images_scored(result)}, "
        f"in {result['precision']}.",
        f"Against {rows[0]['model']}, by a paired test (+ better, - worse, ? cannot tell):",
        *map(_verdict, rows[1:]),
    ]
    if full := [score for score in rows[0]["scores"] if not score["room"]]:
        lines.append(_without_room(full, every=len(full) == len(rows[0]["scores"])))
    return "\n".join(text.rstrip() for text in lines)


def _without_room(scores: list[dict[str, Any]], every: bool) -> str:
    tests = map(name_of, scores)
    which = "any of these tests" if every else f"the test of {', or '.join(tests)}"
    if min(score["score"] for score in scores) < NEARLY_PERFECT:
        return f"Even a perfect model would not pass {which}. Score more images, in more groups."
    return f"Even a perfect model would not pass {which}: there is no room to improve."


def _title(score: dict[str, Any]) -> str:
    amount = f"{score['shots']}-shot" if score["shots"] else f"{score['label_fraction']:.0%}"
    return f"{amount}: {score['train_samples']:,} labels  "


def _cell(score: dict[str, Any]) -> str:
    low, high = score[f"{score['metric']}_interval"]
    return f"{score['score']:.1f} ({low:.1f}-{high:.1f}) {_MARKS[score.get('verdict')]}"


def _verdict(row: dict[str, Any]) -> str:
    text = f"  {row['model']}: {row['verdict']}"
    if "verdict_at_own_size" in row:
        text += f" at this size; against it at its own size: {row['verdict_at_own_size']}"
    if row["verdict"] == "split":
        text += f"\n    won: {'; '.join(row['won'])}\n    lost: {'; '.join(row['lost'])}"
    return text
