"""Trains the CIFAR recipes, and scores each beside its own starting weights.

Scores are scikit-learn's, on `sslvit.embed`'s features. A run that is finished is only scored.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import peers
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import sslvit
from sslvit.assembly import build_objective
from sslvit.interchange import timm_folder
from sslvit.run_config import load_config

RECIPES = ["mae_vit", "simmim_vit", "simmim_swin", "dino_vit", "dino_swin", "dinov2_vit"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides")
    parser.add_argument("--out", type=Path, default=Path("runs/results"))
    args = parser.parse_args()

    rows = ["| Recipe | k-NN | Untrained | Linear | Untrained | Minutes |"]
    for name in args.only:
        recipe = f"cifar/{name}"
        overrides = [f"data.train={args.train}", f"output_dir={args.out / name}", *args.set]
        run, config = sslvit.train(recipe, overrides), load_config(recipe, overrides)
        with tempfile.TemporaryDirectory() as scratch:
            start = Path(scratch) / "start"
            timm_folder.write(build_objective(config).encoder(), start)
            after, before = (scores(model, args.train, args.test) for model in (run, start))
        figures = after[0], before[0], after[1], before[1], minutes(run, config.train.batch_size)
        rows.append(f"| `{recipe}` |" + "".join(f" {each:.1f} |" for each in figures))
        print(*rows, sep="\n", flush=True)


def scores(model: Path, train: str, test: str) -> tuple[float, float]:
    known, unseen = (sslvit.embed(model, data) for data in (train, test))
    problem = known["features"], known["labels"], unseen["features"]
    voted = peers.neighbours(*map(torch.from_numpy, problem)).numpy()
    linear = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    fitted = linear.fit(*problem[:2]).predict(problem[2])
    return 100 * np.mean(voted == unseen["labels"]), 100 * np.mean(fitted == unseen["labels"])


def minutes(run: Path, batch_size: int) -> float:
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    images = batch_size * np.diff([0, *(line["step"] for line in lines)])
    return (images / [line["images_per_second"] for line in lines]).sum() / 60


if __name__ == "__main__":
    main()
