"""Times what a user waits for apart from the model: starting up, `compare` and a wide probe.

python benchmarks/first_answer.py PHOTOS EUROSAT_TRAIN start_up compare probe
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale
from timm.models._hub import save_for_hf

import sslvit
from curation import MODEL, images_in, linked
from sslvit.data.sources.opening import open_data
from sslvit.data.sources.source import Subset
from sslvit.data.targets import Targets
from sslvit.evaluation import linear_probe
from sslvit.evaluation.examples import Examples
from sslvit.evaluation.labels import Labelled
from sslvit.runtime.clock import seconds_each
from sslvit.runtime.console import quiet
from sslvit.tasks.classification import Classification

ROUNDS = 5
CLASSES, EACH, WIDTH = 1000, 10, 384


def start_up(photos: Path, eurosat: Path, scratch: Path) -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled
    dozen, tiny = linked(scratch / "dozen", images_in(photos, 12)), {"depth": 1, "num_classes": 0}
    model = timm.create_model("vit_tiny_patch16_224", **tiny)
    save_for_hf(model, scratch / "model", model_args=tiny, safe_serialization=True)

    def seconds(*words: object) -> float:
        shutil.rmtree(scratch / "out", ignore_errors=True)
        command = [sys.executable, *map(str, words)]
        return seconds_each(lambda: subprocess.check_output(command), warm_up=False)

    for library, words in {
        "torch": ["pack", dozen, scratch / "out"],
        "timm": ["embed", scratch / "model", dozen / "00000.jpg", scratch / "one.npz"],
    }.items():
        ratios = [
            seconds("-m", "sslvit", *words) / seconds("-c", f"import {library}")
            for _ in range(1 + ROUNDS)
        ]
        print(f"{words[0]}: {statistics.median(ratios[1:]):.2f} times as long as import {library}")


def compare(photos: Path, eurosat: Path, scratch: Path) -> None:
    files = images_in(eurosat, 1000)
    data = linked(scratch / "images", files, [file.parent.name for file in files])
    sslvit.score_probe(MODEL, data, image_size=56, save=scratch / "model")
    seconds = seconds_each(lambda: sslvit.compare([scratch / "model"], data))
    print(f"compare, from the cache: {seconds:.1f} s")


def probe(photos: Path, eurosat: Path, scratch: Path) -> None:
    """The features are drawn, with variances that fall off as those of a model do."""
    rng, count = np.random.default_rng(0), CLASSES * EACH
    y = np.arange(2 * count) % CLASSES
    x = 0.35 * rng.normal(size=(CLASSES, WIDTH))[y] + rng.normal(size=(len(y), WIDTH))
    rotation = np.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))[0]
    x = scale(x / np.arange(1, WIDTH + 1) ** 0.5 @ rotation).astype(np.float32)

    names, order = list(map(str, range(CLASSES))), rng.permutation(count)
    source = Subset(open_data(photos), np.zeros(count, np.int64))  # which a fit never reads
    targets = Targets.from_labels("drawn", names, y[:count])
    labelled = Labelled(source, targets, Classification(names), order, order.astype(np.uint64))
    train, cpu, fits = Examples(labelled, torch.from_numpy(x[:count])), torch.device("cpu"), []
    theirs = seconds_each(
        lambda: fits.append(LogisticRegression().fit(x[:count], y[:count])), warm_up=False
    )
    ours = seconds_each(
        lambda: fits.append(linear_probe.fit(train, {"all": slice(None)}, cpu)), warm_up=False
    )
    answers = fits[1].linear.logits(torch.from_numpy(x[count:])).argmax(dim=1).numpy()
    print(
        f"probe: {ours:.0f} s, or {ours / theirs:.1f} fits by scikit-learn; top-1 "
        f"{np.mean(answers == y[count:]):.1%} against {fits[0].score(x[count:], y[count:]):.1%}"
    )


if __name__ == "__main__":
    parts = {each.__name__: each for each in (start_up, compare, probe)}
    for part in sys.argv[3:]:
        with tempfile.TemporaryDirectory() as folder, quiet():
            parts[part](Path(sys.argv[1]), Path(sys.argv[2]), Path(folder))
