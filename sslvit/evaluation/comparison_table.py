"""The result of a comparison as text."""

from collections.abc import Iterable
from typing import Any

from sslvit.evaluation.comparison import FRACTIONS, METHODS


def table(result: dict[str, Any]) -> str:
    def cell(score: dict[str, Any]) -> str:
        low, high = score["top1_interval"]
        mark = {"better": "+", "worse": "-", "cannot tell": "?"}.get(score.get("verdict", ""), " ")
        return f"{score['top1']:.1f} ({low:.1f}-{high:.1f}) {mark}"

    def line(name: str, view: str, cells: Iterable[str]) -> str:
        return f"{name:{width}}  {view:13}" + "".join(each.rjust(23) for each in cells)

    rows, lines = result["models"], []
    width = max(len(row["model"]) for row in rows)
    shares = [
        "{label_fraction:.0%}: {train_samples:,} labels  ".format(**score)
        for score in rows[0]["scores"][: len(FRACTIONS)]
    ]
    for method, title in METHODS.items():
        lines += ["", line(title, "", shares)]
        for row in rows:
            view = "{}x{} {}".format(*row["image_size"], row["pool"] or "")
            cells = (cell(score) for score in row["scores"] if score["method"] == method)
            lines.append(line(row["model"], view, cells))
    lines += [
        "",
        "Top-1 in percent (95% interval) on {samples:,} images, in {precision}.".format(**result),
        f"Against {rows[0]['model']}, by a paired test (+ better, - worse, ? cannot tell):",
        *(f"  {row['model']}: {row['verdict']}" for row in rows[1:]),
    ]
    return "\n".join(each.rstrip() for each in lines)
