"""A result in words, for the terminal and the report alike."""

from typing import Any

from sslvit import tasks
from sslvit.evaluation.comparison import METHODS

Result = dict[str, Any]

HEADLINES = {
    "better": "Better: the adapted model beats the start at its best size.",
    "cannot tell": "Cannot tell whether adapting helped, so the start is the model.",
    "worse": "Worse: adapting did not help, so the start is the model.",
    "not scored": "Not scored: without labels, nothing shows whether adapting helped.",
}


def findings(result: Result) -> list[str]:
    """What backs the verdict."""
    if result["verdict"] == "not scored":
        return [
            "The adapted model is the model, and it may be worse than the start. To find out, "
            "give a few labelled images as --labelled, or use sslvit compare."
        ]
    gains = [
        f"{METHODS[method]} {test['start']:.1f}% to {test['adapted']:.1f}% (p = {test['p']:.2g})"
        for method, test in result["tests"].items()
    ]
    lines = [f"From the start's best to the adapted model: {', '.join(gains)}."]
    if needed := result["needed"]:
        lines.append(
            f"{result['proof']['samples']:,} scored images are too few to tell. A difference of "
            f"{needed['points']:.1f} points would take about {needed['images']:,}."
        )
    elif result["verdict"] == "cannot tell":
        gained = any(test["adapted"] > test["start"] for test in result["tests"].values())
        lines.append("The two methods disagree." if gained else "There is no room to improve.")
    return lines


def method(result: Result) -> list[str]:
    """How it was scored."""
    if not (proof := result["proof"]):
        return []
    groups = f" in {proof['groups']:,} groups" if "groups" in proof else ""
    scored = f"{tasks.of_score(result).title} on {proof['samples']:,} images{groups}"
    if proof["cross_validated"]:
        lines = [f"Scores are {scored}, by cross-validation of {proof['labelled']:,} labels."]
    else:
        lines = [f"Scores are {scored} of --val, learned from {proof['labelled']:,} labels."]
    if proof["choosing"]:
        lines.append(
            f"The {proof['choosing']:,} labelled images that chose settings are not scored."
        )
    if proof["not_afforded"]:
        lines.append(f"The budget left {proof['not_afforded']:,} labelled images unused.")
    if proof["left_out"]:
        lines.append(
            f"{proof['left_out']:,} val images share a picture or a group with --labelled, and "
            "were left out."
        )
    return [*lines, _overlap(proof["in_pretraining_data"])]


def _overlap(seen: dict[str, Any]) -> str:
    searched = "" if seen["whole"] else f", going by the first {seen['searched']:,} of that"
    text = (
        f"{seen['images']:,} of the {seen['of']:,} held-out images are also in the pretraining "
        f"data{searched}."
    )
    if seen["in_its_groups"]:
        text += f" {seen['in_its_groups']:,} are of groups that it has too."
    if seen["images"] or seen["in_its_groups"]:
        text += " No label was trained on, but the gain on new images may be smaller."
    return text


def name_of(row: dict[str, Any]) -> str:
    return "{} at {}x{}".format(row["model"], *row["image_size"])


def cell(score: dict[str, Any] | None) -> str:
    return "{:.1f} ({:.1f}-{:.1f})".format(score["score"], *score["interval"]) if score else "-"


def text(result: Result) -> str:
    def line(name: str, *cells: str) -> str:
        return f"  {name:24}" + "".join(each.rjust(20) for each in cells)

    rows = [
        line(
            name_of(row) + (" *" if row["winner"] else ""),
            *(cell(row.get(method)) for method in METHODS),
            f"{row['images_per_second']:,.1f}",
        )
        for row in result["models"]
    ]
    table = ["", line("", *METHODS.values(), "images/s"), *rows, ""]
    return "\n".join([*table, *method(result), "", HEADLINES[result["verdict"]], *findings(result)])
