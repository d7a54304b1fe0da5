"""Scores variants of `finetune/few_labels` on training images that it did not learn from.

    python benchmarks/few_labels.py ROOT OUT eurosat-20 SEED "" "optim.lr=1e-4 train.steps=200" ...

Each quoted variant is a list of overrides. `label_draws.py` describes ROOT and the draws.
"""

import shutil
import sys
import time
from pathlib import Path

from label_draws import Draw, draw, score

import sslvit
from sslvit.runtime.console import quiet


def score_variant(labels: Draw, seed: int, variant: str, run: Path) -> str:
    settings = {
        "output_dir": run,
        "seed": seed,
        "backbone.weights": "facebook/dinov2-small",
        "data.train": labels.labelled,
        "data.labels": labels.labelled.with_suffix(".csv"),
        "data.task": labels.task,
        "data.calibration_fraction": 0,
        "train.report": False,
        "train.monitor_images": 0,
        "train.trackers": [],
    }
    overrides = [f"{key}={value}" for key, value in settings.items()] + variant.split()
    shutil.rmtree(run, ignore_errors=True)
    began = time.perf_counter()
    with quiet():
        sslvit.train("finetune/few_labels", overrides)
        seconds = time.perf_counter() - began
    return f"{score(run, labels.tuning, labels)}, in {seconds:.0f} s"


def main(root: str, out: str, name: str, seed: str, *variants: str) -> None:
    labels = draw(Path(root), name, int(seed), Path(out))
    for variant in variants:
        result = score_variant(labels, int(seed), variant, labels.labelled.parent / "run")
        print(f"| {name} | {seed} | {variant} | {result} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
