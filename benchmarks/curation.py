"""Measures `audit` and `select` on faults that are planted, and on labels that are looked up.

    python benchmarks/curation.py ROOT labels copies outliers eurosat solar

ROOT holds `eurosat` and `solar`, each with `train` and `test` in a folder per class; `knees`,
`cifar10` and `ucmerced` with images anywhere below; and `photos`. `labels` needs cleanlab.
"""

import csv
import io
import random
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import sslvit
from sslvit.api.opening import start_ranks
from sslvit.curation import audit
from sslvit.curation.features import Embedder
from sslvit.data.sources.opening import open_data
from sslvit.features import duplicates
from sslvit.runtime.console import quiet

MODEL, POOL, PLANTED = "facebook/dinov2-small", 6000, 200
CHANCE = random.Random(0)


def images_in(folder: Path, most: int | None = None) -> list[Path]:
    files = sorted(
        (path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg")), key=str
    )
    return [files[i] for i in np.random.default_rng(0).permutation(len(files))[:most]]


def linked(folder: Path, files: list[Path], classes: list[str] | None = None) -> Path:
    for i, file in enumerate(files):
        link = folder / (classes[i] if classes else "") / f"{i:05d}.jpg"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file.resolve())
    return folder


def audited(folder: Path) -> tuple[audit.Audit, np.ndarray]:
    """Return the audit, and the features that it saw."""
    with start_ranks("auto", None) as extractor:
        source = open_data(folder)
        embedder = Embedder.open(MODEL, source, None, None, extractor)
    return audit.run(source, None, embedder), embedder(source).values.numpy()


def labels(root: Path, scratch: Path) -> None:
    from cleanlab.rank import get_label_quality_scores

    files = images_in(root / "eurosat/train", POOL)
    truth = [file.parent.name for file in files]
    print("Clean EuroSAT:", audited(linked(scratch / "clean", files, truth))[0].counts())
    changed, given = set(CHANCE.sample(range(POOL), POOL // 20)), list(truth)
    for i in changed:
        given[i] = CHANCE.choice(sorted(set(truth) - {truth[i]}))
    found, features = audited(linked(scratch / "changed", files, given))
    numbers = np.array([int(Path(key).stem) for key in found.data.keys()])
    suspects = [issue for issue in found.issues if issue.kind == "label"][: len(changed)]
    hits = [issue for issue in suspects if numbers[issue.sample] in changed]
    mended = np.mean([issue.suggestion == truth[numbers[issue.sample]] for issue in hits])
    print(f"Changed labels found: {len(hits) / len(changed):.1%}, mended rightly: {mended:.1%}")
    for name, columns in (("class token", features[:, -384:]), ("all features", features)):
        head = LogisticRegressionCV(Cs=[1e-3, 1e-2, 1e-1], cv=2, scoring="neg_log_loss")
        classes, model = found.data.labels(), make_pipeline(StandardScaler(), head)
        chances = cross_val_predict(model, columns, classes, method="predict_proba")
        worst = get_label_quality_scores(classes, chances).argsort()[: len(changed)]
        print(f"cleanlab on the {name}: {np.isin(numbers[worst], [*changed]).mean():.1%}")


def as_jpeg(image: Image.Image, quality: int) -> Image.Image:
    stream = io.BytesIO()
    image.save(stream, "jpeg", quality=quality)
    return Image.open(stream)


def resized(image: Image.Image) -> Image.Image:
    factor = CHANCE.choice([0.5, 0.75, 1.5])
    return as_jpeg(image.resize([round(factor * side) for side in image.size]), 90)


def cropped(image: Image.Image) -> Image.Image:
    """Cut up to a tenth from each side, and half of the time enlarge the rest again."""
    cuts = tuple(round(CHANCE.uniform(0, 0.1) * side) for side in 2 * image.size)
    rest = ImageOps.crop(image, cuts)
    return as_jpeg(rest.resize(image.size) if CHANCE.random() < 0.5 else rest, 90)


COPIES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "exact": lambda image: image,
    "resized": resized,
    "JPEG 90": lambda image: as_jpeg(image, 90),
    "JPEG 70": lambda image: as_jpeg(image, 70),
    "mirrored": lambda image: as_jpeg(CHANCE.choice([ImageOps.mirror, ImageOps.flip])(image), 90),
    "cropped": cropped,
}


def copies(root: Path, scratch: Path) -> None:
    for name in ("solar/train", "knees/train", "photos", "eurosat/train"):
        files = images_in(root / name)
        folder, each = linked(scratch / name, files), min(PLANTED, len(files) // len(COPIES))
        planted = {kind: range(i * each, (i + 1) * each) for i, kind in enumerate(COPIES)}
        for kind, numbers in planted.items():
            for i in numbers:
                COPIES[kind](Image.open(files[i]).convert("RGB")).save(folder / f"{i:05d}c.png")
        with start_ranks("auto", None) as extractor:
            source = open_data(folder)
        originals = np.array([int(key[:5]) for key in source.keys()])
        one, other = originals[duplicates.find(source, extractor)].T
        found = {kind: np.isin(numbers, one[one == other]) for kind, numbers in planted.items()}
        shares = ", ".join(f"{kind} {hits.mean():.1%}" for kind, hits in found.items())
        false = len(
            {(min(pair), max(pair)) for pair in zip(one, other, strict=True) if pair[0] != pair[1]}
        )
        print(f"{name}: {shares}; {false} other pairs among {len(files):,} images")


def outliers(root: Path, scratch: Path) -> None:
    files = images_in(root / "eurosat/train", POOL)
    for name in ("cifar10", "photos", "knees", "solar", "ucmerced"):
        folder = linked(scratch / name, files + images_in(root / name, POOL // 100))
        found = audited(folder)[0]
        is_foreign = found.samples >= POOL
        listed = np.array([each.sample for each in found.issues if each.kind == "outlier"]) >= POOL
        print(
            f"1% of {name}: AUROC {roc_auc_score(is_foreign, found.outlier_scores):.3f}; listed "
            f"{listed.sum()} of {is_foreign.sum()}, and {(~listed).sum()} others"
        )


def labelling(data: Path, test: Path, count: int, rounds: int, size: str, scratch: Path) -> None:
    """Probe the labels that `select` asks for, and as many random ones, with five seeds."""
    keys, scores = open_data(data).keys(), []

    def answered(chosen: list[str], name: str) -> Path:
        with (scratch / name).open("w", newline="") as stream:
            rows = [(key, key.partition("/")[0]) for key in chosen]
            csv.writer(stream).writerows([("file", "label"), *rows])
        return scratch / name

    def probe(chosen: list[str]) -> tuple[float, int]:
        """Return the balanced accuracy, in which a class that was never found scores 0."""
        names = [key.partition("/")[0] for key in chosen]
        folder = Path(tempfile.mkdtemp(dir=scratch))
        train = linked(folder / "train", [data / key for key in chosen], names)
        val = [file for file in images_in(test) if file.parent.name in names]
        val = linked(folder / "val", val, [file.parent.name for file in val])
        result = sslvit.score_probe(MODEL, train, val, image_size=size, metric="balanced")
        return result["score"] * len(set(names)) / len(list(test.iterdir())), len(set(names))

    for seed in range(5):
        chosen: list[str] = []
        for _ in range(rounds):
            so_far = answered(chosen, "so-far.csv") if chosen else None
            chosen += sslvit.select(data, count, seed=seed, labels=so_far, out=scratch / "round")
        scores.append([*probe(chosen), *probe(random.Random(seed).sample(keys, len(chosen)))])
        print("Chosen {:.1f} with {} classes, random {:.1f} with {}".format(*scores[-1]))
    print("Mean: chosen {:.1f} with {}, random {:.1f} with {}".format(*np.mean(scores, axis=0)))


def eurosat(root: Path, scratch: Path) -> None:
    files = images_in(root / "eurosat/train", POOL)
    pool = linked(scratch / "pool", files, [file.parent.name for file in files])
    labelling(pool, root / "eurosat/test", 50, 1, "112", scratch)


def solar(root: Path, scratch: Path) -> None:
    labelling(root / "solar/train", root / "solar/test", 60, 4, "140x84", scratch)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    warnings.filterwarnings("ignore", module="sklearn")
    parts = {each.__name__: each for each in (labels, copies, outliers, eurosat, solar)}
    for part in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as folder, quiet():
            parts[part](Path(sys.argv[1]), Path(folder))
