"""The probe beside `finetune/few_labels`, from the same labels, on the same test images.

    python benchmarks/few_labels.py MODEL TRAIN TEST LABEL_FRACTION OUT

The fine-tuning gets no val images, so the test images choose and calibrate nothing.
"""

import sys

import numpy as np

import sslvit
from sslvit.data.sources.opening import open_data
from sslvit.tasks.base import calibration_error


def main(model: str, train: str, test: str, fraction: str, out: str) -> None:
    probe = sslvit.score_probe(model, train, test, label_fraction=float(fraction))
    print(f"Probe, from {probe['train_samples']} labels: top-1 {probe['top1']:.1f}", end=", ")
    print(f"ECE {probe['ece']:.3f}", flush=True)

    settings = {"backbone.weights": model, "data.train": train, "data.label_fraction": fraction}
    overrides = [f"{key}={value}" for key, value in settings.items()]
    run = sslvit.train("finetune/few_labels", [*overrides, f"output_dir={out}"])
    _, answers, confidences = map(np.array, zip(*sslvit.predict(run, test), strict=True))
    source = open_data(test)
    hits = answers == np.array(source.classes)[source.labels()]
    ece = calibration_error(confidences, hits)
    print(f"Fine-tuned, on {len(hits)} images: top-1 {100 * hits.mean():.1f}, ECE {ece:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
