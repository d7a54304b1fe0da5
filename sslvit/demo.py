"""`sslvit demo`: packs, pretrains, scores and exports, on the digits that scikit-learn ships.

Each image is a sheet with one digit written four times, faintly, each on its own shade of paper.
The shades swamp the pixels, so a good score takes features that have learned to see the strokes.
"""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

from sslvit.api import public
from sslvit.data.images.decoder import Decoder
from sslvit.data.packing.pack import pack
from sslvit.data.sources.opening import open_data
from sslvit.evaluation import labels, weighted_knn
from sslvit.evaluation.eval_split import EvalSplit
from sslvit.features.extraction import Extractor
from sslvit.interchange.export import export
from sslvit.run import assembly, runner
from sslvit.run.config import load_config
from sslvit.runtime import distributed, storage, yaml_config
from sslvit.runtime.console import say

DEMO = storage.Format("sslvit-demo", 1)
INK = 0.12  # of the range from black to white
TRAIN_DIGITS = 1400  # the other 397 are seen only when scoring
SHEETS = {"train": 3000, "val": 1000}


def run_demo(out: Path) -> None:
    marker, train, val, exported = (out / name for name in ("demo.json", "train", "val", "export"))
    if not marker.exists():  # the demo may go on in its own folder, and in no other
        storage.check_unused(out)
        DEMO.write(marker, {})

    say("1/4 Packing sheets of handwritten digits")
    for name in SHEETS:
        if not (out / name).exists():
            with tempfile.TemporaryDirectory() as images:
                _draw_sheets(name, Path(images))
                pack(Path(images), out / name)

    say("2/4 Pretraining a small ViT with MAE, without the labels")
    recipe = yaml_config.recipes()["demo"]  # not a file named `demo` in the user's folder
    config = load_config(recipe, [f"data.train={train}", f"output_dir={out / 'run'}"])
    trained = runner.run(config)

    say("3/4 Scoring by k-NN")
    sets = labels.match(open_data(train), open_data(val))
    untrained = assembly.build_objective(config).encoder()
    extractor = Extractor(distributed.start(), "fp32")
    split = EvalSplit(*sets)
    scores = {
        "raw pixels": _score_pixels(*sets),
        "before pretraining": weighted_knn.score(untrained, split, extractor).score.value,
        "after pretraining": public.score_knn(trained, train, val, precision="fp32")["top1"],
    }

    say("4/4 Exporting")
    if exported.exists():
        storage.remove_folder(exported)
    export(trained, exported)

    say(f"\nk-NN top-1 on {SHEETS['val']:,} sheets of unseen digits:")
    for name, top1 in scores.items():
        say(f"  {name:<20}{top1:5.1f}%")
    say(f"\nLoad the backbone:   timm.create_model({f'local-dir:{exported}'!r}, pretrained=True)")
    say(f"See what it learned: open {trained / 'report.html'} in a browser")


def _draw_sheets(split: str, folder: Path) -> None:
    digits = load_digits()
    part = slice(TRAIN_DIGITS) if split == "train" else slice(TRAIN_DIGITS, None)
    strokes, classes = digits.images[part] / 16, digits.target[part]  # [N, 8, 8] from 0 to 1
    rng = np.random.default_rng(len(classes))
    for number in range(SHEETS[split]):
        digit = number % 10
        paper = rng.uniform(INK, 1, (4, 1, 1))
        a, b, c, d = paper - INK * rng.choice(strokes[classes == digit], 4)
        sheet = (255 * np.block([[a, b], [c, d]])).astype(np.uint8)
        (folder / str(digit)).mkdir(exist_ok=True)
        Image.fromarray(sheet).save(folder / str(digit) / f"{number}.png")


def _score_pixels(train: labels.Labelled, val: labels.Labelled) -> float:
    def pixels(part: labels.Labelled) -> np.ndarray:
        sheets = [Decoder()(data) for data in part.source.iterate(range(len(part.source)))]
        return np.array(sheets).reshape(len(sheets), -1) / 255 - 0.5

    vote = KNeighborsClassifier(
        20, metric="cosine", weights=lambda distance: np.exp(-distance / weighted_knn.TEMPERATURE)
    )
    return 100 * vote.fit(pixels(train), train.labels).score(pixels(val), val.labels)
