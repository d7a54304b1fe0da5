"""Seeded draws of a few labels from public datasets, as folders and tables that any tool can read.

ROOT holds eurosat/, solar/ and cifar10/ with train/CLASS and test/CLASS; ucmerced/ with images/ and
tags.txt; and knees/ with train/, test/ and their tables of file, patient and grade.
"""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from sslvit.api.inference import predict
from sslvit.runtime.console import quiet
from sslvit.tasks.score import Score

TUNING_IMAGES = 1000


class Draw(NamedTuple):
    """Folders of links to images. Each has its table beside it, such as labelled.csv."""

    labelled: Path
    tuning: Path  # other training images, which settings may be chosen on
    test: Path
    pool: Path  # all training images but those for tuning
    task: str
    metric: str | None


def draw(root: Path, name: str, seed: int, out: Path) -> Draw:
    """Make the draw `DATASET-N`: N labels per class, N images for knees and tags, or `all`."""
    dataset, count = name.split("-")
    train, test = _tables(root, dataset)
    train = train.sample(frac=1, random_state=seed)
    task = {"knees": "regression", "tags": "tags"}.get(dataset, "class")
    if count == "all":
        labelled, rest = train[TUNING_IMAGES:], train[:TUNING_IMAGES]
    else:
        if dataset == "knees":  # both knees of a patient stay together
            train = train.set_index("patient", drop=False).loc[train["patient"].unique()]
            train = train.reset_index(drop=True)
        labelled = (train.groupby("label") if task == "class" else train).head(int(count))
        rest = train.drop(labelled.index)
        if task == "class":
            rest = rest.groupby("label").head(TUNING_IMAGES // rest["label"].nunique())
    tuning = rest[:TUNING_IMAGES]
    parts = {"labelled": labelled, "tuning": tuning, "test": test, "pool": train.drop(tuning.index)}
    folder = out / f"{name}-{seed}"
    folders = [_link(table, folder / part) for part, table in parts.items()]
    return Draw(*folders, task, "balanced" if dataset == "solar" else None)


def score(model: Path, images: Path, labels: Draw) -> Score:
    """Score a model as it is, on one of a draw's folders."""
    table = images.with_suffix(".csv")
    with quiet():
        found = predict(model, images, labels=table, task=labels.task, metric=labels.metric)
        found.predictor.run()
        section = found.predictor.report(with_pictures=False)
    assert section
    return section.score


def _tables(root: Path, dataset: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training and test images, each with its `path` and `label`."""

    def side(name: str) -> pd.DataFrame:
        if dataset == "knees":
            table = pd.read_csv(root / dataset / f"{name}.csv").rename(columns={"grade": "label"})
            return table.assign(path=[root / dataset / name / file for file in table.pop("file")])
        paths = sorted((root / dataset / name).glob("*/*"))
        return pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths]})

    if dataset not in ("ucmerced", "tags"):
        return side("train"), side("test")
    marks = pd.read_csv(root / "ucmerced/tags.txt", sep="\t", index_col=0).sort_index()
    tags = ["|".join(marks.columns[row == 1]) for row in marks.to_numpy()]
    table = pd.DataFrame({
        "path": [root / f"ucmerced/images/{name}.jpg" for name in marks.index],
        "label": tags if dataset == "tags" else [name[:-2] for name in marks.index],
    })  # fmt: skip
    return table[::2], table[1::2]  # it has no split of its own


def _link(table: pd.DataFrame, folder: Path) -> Path:
    if not folder.with_suffix(".csv").exists():
        folder.mkdir(parents=True, exist_ok=True)
        files = [f"{path.parent.name}-{path.name}" for path in table["path"]]
        for file, path in zip(files, table["path"], strict=True):
            (folder / file).unlink(missing_ok=True)
            (folder / file).symlink_to(path.resolve())
        table = table.assign(file=files).drop(columns="path")
        table.to_csv(folder.with_suffix(".csv"), index=False)
    return folder
