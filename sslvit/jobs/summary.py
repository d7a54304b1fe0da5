"""A result in words, for the terminal and the report alike."""

from typing import Any

from sslvit import tasks
from sslvit.evaluation.comparison import METHODS

Result = dict[str, Any]

NAMES = {"adapt": ("start", "adapted"), "distill": ("teacher", "student")}  # given, and trained
TITLES = {"adapted": "the adapted model", "student": "the student"}
_ADAPTED = {
    "better": "Better: the adapted model beats the start at its best size.",
    "cannot tell": "Cannot tell whether adapting helped, so the start is the model.",
    "worse": "Worse: adapting did not help, so the start is the model.",
    "split": "Split: adapting won by one method and lost by the other, so the start is the model.",
    "not scored": "Not scored: without labels, nothing shows whether adapting helped.",
}
_DISTILLED = {
    "better": "Better: the student beats its teacher at the teacher's best size.",
    "cannot tell": "Cannot tell whether the student or its teacher is more accurate.",
    "worse": "Worse: the student is less accurate than its teacher.",
    "split": "Split: the student wins by one method, and its teacher by the other.",
    "not scored": "Not scored: without labels, nothing shows how good the student is.",
}
_COSTS = {  # a column's title, the key that it shows, and how
    "parameters": ("parameters", lambda count: f"{count / 1e6:,.2f}M"),
    "MB": ("megabytes", "{:,.1f}".format),
    "latency, ms": ("latency_ms", "{:,.1f}".format),
    "images/s": ("images_per_second", "{:,.1f}".format),
}


def headline(result: Result) -> str:
    return (_ADAPTED if result["command"] == "adapt" else _DISTILLED)[result["verdict"]]


def findings(result: Result) -> list[str]:
    """What backs the verdict."""
    given, trained = NAMES[result["command"]]
    smaller = [_how_small(result["models"])] if trained == "student" else []
    if result["verdict"] == "not scored":
        outcome = f"{TITLES[trained].capitalize()} is the model, and may be worse than the {given}."
        if result["winner"] == given:
            outcome = "Adapting can do harm, so the start is the model. The adapted one is in run/."
        advice = "For a verdict, repeat the command with a few labelled images as --labelled."
        return [outcome, f"{advice} That trains nothing again.", *smaller]
    gains = [
        f"{METHODS[method]} {test['start']:.1f}% to {test['trained']:.1f}% (p = {test['p']:.2g})"
        for method, test in result["tests"].items()
    ]
    lines = [f"From the {given}'s best to {TITLES[trained]}: {', '.join(gains)}."]
    if needed := result["needed"]:
        lines.append(
            f"{result['proof']['samples']:,} scored images are too few to tell. A difference of "
            f"{needed['points']:.1f} points would take about {needed['images']:,}."
        )
    elif result["verdict"] == "split":
        won, lost = (" and ".join(map(METHODS.__getitem__, result[key])) for key in ("won", "lost"))
        lines.append(f"Won: {won}. Lost: {lost}.")
    elif result["verdict"] == "cannot tell":
        lines.append("These labels leave no room to tell the two apart.")
    return [*lines, *smaller]


def work_done(result: Result) -> str:
    """Say how much was trained, and in what time."""
    text = f"{result['steps']:,} steps"
    if result["steps"] < result["planned_steps"]:
        text += f" of {result['planned_steps']:,}, when the time was up"
    if "views" in result:
        text += f", which saw {result['views']:,} views of {result['images']:,} images"
    time = f"{result['minutes']:.1f} of {result['budget_minutes']:g} minutes"
    limit = " More passes over so few images would only learn them by heart."
    return f"It trained for {text}, and took {time}.{limit if result.get('at_epoch_limit') else ''}"


def _how_small(rows: list[dict[str, Any]]) -> str:
    *teachers, student = rows
    best = max(teachers, key=lambda row: sum(row[key]["score"] for key in METHODS if key in row))
    speed = student["images_per_second"] / best["images_per_second"]
    text = f"The student has {speed:,.1f} times the speed of the {name_of(best)}"
    if best["parameters"]:
        text += f", and {student['parameters'] / best['parameters']:.0%} of its parameters"
    return f"{text}."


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
    if proof["choosing"] and proof["cross_validated"]:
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
    bands = f", bands {','.join(map(str, row['bands']))}" if row.get("bands") else ""
    return "{} at {}x{}".format(row["model"], *row["image_size"]) + bands


def table(result: Result) -> dict[str, list[str]]:
    """Each column by its title, with a cell for each model."""
    rows = result["models"]
    scores = {
        title: [_cell(row[key]) for row in rows] for key, title in METHODS.items() if key in rows[0]
    }
    costs = {
        title: [shown(row[key]) if row[key] else "-" for row in rows]
        for title, (key, shown) in _COSTS.items()
    }
    return scores | costs


def _cell(score: dict[str, Any]) -> str:
    return "{:.1f} ({:.1f}-{:.1f})".format(score["score"], *score["interval"])


def text(result: Result) -> str:
    lines = ["", *(f"  {name_of(row)}{' *' * row['winner']}" for row in result["models"])]
    for title, cells in table(result).items():
        left, width = max(map(len, lines)), 2 + max(map(len, [title, *cells]))
        pairs = zip(lines, [title, *cells], strict=True)
        lines = [line.ljust(left) + cell.rjust(width) for line, cell in pairs]
    details = [work_done(result), *method(result)]
    return "\n".join(["", *lines, "", *details, "", headline(result), *findings(result)])
