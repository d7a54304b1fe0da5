"""Runs `sslvit fit` on a draw of labels, and scores its model on test images that it never saw.

    python benchmarks/fit.py ROOT OUT eurosat-20 SEED [--alone] [--probe] [--tuning] [FIT'S FLAGS]

`--alone` leaves out the unlabelled images. `--probe` adds `sslvit probe` at whichever size does
best on the scored images, and `--tuning` scores other training images in place of the test set.
`label_draws.py` describes ROOT.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from label_draws import Draw, draw, score

from sslvit.api.scoring import score_probe
from sslvit.runtime.console import quiet
from sslvit.tasks.score import Score


def fit(labels: Draw, seed: int, flags: list[str], out: Path) -> dict:
    command = [sys.executable, "-m", "sslvit", "fit", labels.pool, "--out", out, "--seed", seed]
    command += ["--labels", labels.labelled.with_suffix(".csv"), "--task", labels.task, *flags]
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
    return json.loads((out / "result.json").read_text())


def best_probe(labels: Draw, images: Path, sizes: list[tuple[int, int]]) -> Score:
    tables = [folder.with_suffix(".csv") for folder in (labels.labelled, images)]
    options = {"labels": tables, "task": labels.task, "metric": labels.metric, "keep_leaks": True}
    with quiet():
        probes = [
            score_probe(
                "facebook/dinov2-small", labels.labelled, images, image_size=size, **options
            )
            for size in sizes
        ]
    return max((each.result.score for each in probes), key=lambda score: score.merit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for name, kind in {"root": Path, "out": Path, "draw": str, "seed": int}.items():
        parser.add_argument(name, type=kind)
    for name in ("--alone", "--probe", "--tuning"):
        parser.add_argument(name, action="store_true")
    args, flags = parser.parse_known_args()

    labels = draw(args.root, args.draw, args.seed, args.out)
    labels = labels._replace(pool=labels.labelled) if args.alone else labels
    out = labels.pool.with_name("".join(["alone" if args.alone else "fit", *flags]))
    result = fit(labels, args.seed, flags, out)
    images = labels.tuning if args.tuning else labels.test
    ours = score(out / "model", images, labels)
    cells = [args.draw, args.seed, " ".join(flags), f"{result['minutes']:.1f} min"]
    cells += [f"{result['winner']} ({result['verdict']}, {result['score']['score']:.3g})", ours]
    cells += [f"ECE {ours.ece:.3f}"] if ours.ece is not None else []
    if "pool" in result:
        cells.append(f"before self-training: {score(out / 'finetuned', images, labels)}")
    if args.probe:
        sizes = [tuple(row["image_size"]) for row in result["models"] if row["model"] == "probe"]
        cells.append(f"probe: {best_probe(labels, images, sizes)}")
    print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
