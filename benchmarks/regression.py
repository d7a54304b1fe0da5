"""The regression probe beside scikit-learn's RidgeCV and beside a classifier, on graded images.

    python benchmarks/regression.py FOLDER [MODEL] [IMAGE_SIZE]

FOLDER holds train/ and test/, and train.csv and test.csv with a whole-number grade for each image.
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.linear_model import RidgeCV
from sklearn.metrics import cohen_kappa_score, root_mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import sslvit
from sslvit.api.scoring import Evaluation, score_probe


def report(name: str, truth: np.ndarray, predicted: np.ndarray) -> None:
    grades = predicted.round().clip(truth.min(), truth.max())
    kappa = cohen_kappa_score(truth.astype(int), grades.astype(int), weights="quadratic")
    print(f"| {name} | {root_mean_squared_error(truth, predicted):.4f} | {kappa:.3f} |")


def main(folder: str, model: str = "facebook/dinov2-small", size: str = "224") -> None:
    train, test = Path(folder, "train"), Path(folder, "test")
    tables: list[str | Path] = [train.with_suffix(".csv"), test.with_suffix(".csv")]

    def probe(task: str, pool: str | None) -> Evaluation:
        # `embed` gives the model's centre crop, so every side sees that.
        options = {"image_size": size, "crop": True, "pool": pool, "labels": tables, "task": task}
        return score_probe(model, train, test, **options)

    same, default = probe("regression", "cls"), probe("regression", None)
    classifier = probe("class", None).result.score
    x, y = (
        sslvit.embed(model, side, image_size=size, labels=table, task="regression")
        for side, table in zip((train, test), tables, strict=True)
    )
    print("| | RMSE | QWK |\n|---|---|---|")
    for name, result in (("Probe, class token", same), ("Probe, its own choice", default)):
        figures = result.result.score.figures
        print(f"| {name} | {figures['rmse']:.4f} | {figures['qwk']:.3f} |")
    tuned = RidgeCV(np.logspace(-2, 6, 33))
    for name, ridge in {
        "RidgeCV": RidgeCV(),
        "RidgeCV, 33 strengths": tuned,
        "RidgeCV, 33 strengths, standardised": make_pipeline(StandardScaler(), tuned),
    }.items():
        ridge.fit(x["features"], x["labels"][:, 0])
        report(name, y["labels"][:, 0], ridge.predict(y["features"]))
    confusion = (classifier.confusion or {}).items()
    pairs = [(t, p) for t, row in confusion for p, count in row.items() for _ in range(count)]
    report(f"Classifier, by {classifier.metric.title}", *np.array(pairs, float).T)


if __name__ == "__main__":
    main(*sys.argv[1:])
