"""Scores what unlabelled images add to frozen features, on other training images.

    python benchmarks/unlabelled.py ROOT OUT eurosat 112x112 POOL ["RECIPE OVERRIDE..."]...

The first rows train nothing: they spread labels over graphs of DINOv2-S's features of POOL images.
Each quoted variant then trains that recipe on the same images. Give variants the `train.steps` that
take equally long. Scores are balanced, and means over seeded draws of 4 and of 20 labels per class.
`label_draws.py` describes ROOT.
"""

import shutil
import sys
import time
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from label_draws import draw
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.neighbors import KNeighborsClassifier
from torch import Tensor

import sslvit
from sslvit.api.opening import open_model, start_ranks
from sslvit.backbones.spec import height_and_width
from sslvit.data.sources.opening import open_data
from sslvit.features import graph
from sslvit.runtime.console import quiet

START, SHOTS, DRAWS, CANDIDATES = "facebook/dinov2-small", (4, 20), 6, 60


def embed(model: str | Path, size: str, folders: list[Path]) -> tuple[Tensor, int]:
    """Return the middle and last features of the folders' images, and the last ones' width."""
    with start_ranks("auto", None) as extractor:
        net = open_model(model, size, None)
    rows = []
    for source in map(open_data, folders):
        work = extractor.build_pass(net, source, lambda x: net.with_middle(x)[0], whole=True)
        rows.append(torch.empty(len(source), work.width))
        extractor.run(work, source, rows[-1].__setitem__)
    return torch.cat(rows), net.dim


def classes_in(folder: Path) -> np.ndarray:
    table = pd.read_csv(folder.with_suffix(".csv"), index_col="file")
    return table.loc[open_data(folder).keys(), "label"].to_numpy(str)


def cells(features: Tensor, known: np.ndarray, tuning: np.ndarray) -> str:
    """Score features [N, D] of the `known` images, then those of `tuning`, then any others."""
    names, x = np.unique(known), F.normalize(features).numpy()
    links, scored = graph.link(features), slice(len(known), len(known) + len(tuning))
    found: dict[tuple[int, str], list[float]] = {}
    for shots in SHOTS:
        for rng in map(np.random.default_rng, range(DRAWS)):
            few = np.concatenate(
                [rng.permutation(np.flatnonzero(known == c))[:shots] for c in names]
            )
            sources = torch.zeros(len(x), len(names))
            sources[few, np.searchsorted(names, known[few])] = 1
            arrived = graph.spread(links, sources, 0.98)
            knn = KNeighborsClassifier(10, weights=lambda d: np.exp(-d / 0.07), metric="cosine")
            answers = {
                "k-NN": knn.fit(x[few], known[few]).predict(x[scored]),
                "probe": LogisticRegression(C=30).fit(x[few], known[few]).predict(x[scored]),
                "spreading": names[(arrived / arrived.sum(dim=0))[scored].argmax(dim=1)],
            }
            for method, its in answers.items():
                found.setdefault((shots, method), []).append(balanced_accuracy_score(tuning, its))
    return " | ".join(f"{m} at {k}: {100 * fmean(each):.1f}" for (k, m), each in found.items())


def main(root: str, out: str, dataset: str, size: str, count: str, *variants: str) -> None:
    labels = draw(Path(root), f"{dataset}-{CANDIDATES}", 0, Path(out))
    pool, run = labels.pool.with_name(f"pool-{count}"), labels.pool.with_name("run")
    if not pool.exists():
        pool.mkdir()
        table = pd.read_csv(labels.pool.with_suffix(".csv"))  # which is shuffled
        for file in table["file"][-int(count) :]:
            (pool / file).symlink_to((labels.pool / file).resolve())
    scored = [labels.labelled, labels.tuning]
    known, tuning = map(classes_in, scored)

    features, last = embed(START, size, [*scored, pool])
    middle = features[:, :-last]
    for name, rows in {
        "The last block": features[:, -last:],
        "The middle blocks": (middle - middle.mean(dim=0)) / middle.std(dim=0),
        "The clearest blend, projected": graph.fit_projection(features, last)(features),
    }.items():
        print(f"| {dataset} | {name} | {cells(rows, known, tuning)} |", flush=True)

    sides = list(height_and_width(size))
    for variant in variants:
        recipe, *overrides = variant.split()
        overrides += [f"data.train={pool}", f"output_dir={run}", f"backbone.image_size={sides}"]
        shutil.rmtree(run, ignore_errors=True)
        began = time.perf_counter()
        with quiet():
            sslvit.train(recipe, [*overrides, "train.report=false", "train.monitor_images=0"])
        seconds, rows = time.perf_counter() - began, embed(run, size, scored)[0][:, -last:]
        print(
            f"| {dataset} | {variant} | {seconds:.0f} s | {cells(rows, known, tuning)} |",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
