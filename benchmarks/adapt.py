"""Adapted or distilled models beside their start, on all test images, over three draws of labels.

    python benchmarks/adapt.py LABELLED TEST LABELS_PER_CLASS MODEL,MODEL... START START_SIZE...

They are scored and judged as in `sslvit adapt`, whose training never sees a label.
"""

import sys
from dataclasses import replace
from statistics import fmean

from sslvit.api.opening import backbone_of, preparing
from sslvit.backbones.build import with_spec
from sslvit.data.sources.opening import open_data
from sslvit.evaluation import labels, speed
from sslvit.evaluation.protocol import Protocol
from sslvit.jobs import scoring
from sslvit.jobs.held_out import HeldOut
from sslvit.runtime import hardware

DRAWS = 3
TIMINGS = 5  # of each model in turn, of which the best counts


def main(labelled: str, test: str, per_class: str, trained: str, start: str, *sizes: str) -> None:
    hardware.keep_freed_memory()
    with preparing("auto", None) as extractor:
        models = {f"start at {size} px": backbone_of(start, size, None) for size in sizes}
        models |= {name: backbone_of(name, None, None) for name in trained.split(",")}
    models = {name: with_spec(model, model.spec.seen_whole()) for name, model in models.items()}
    quiet, draws = replace(extractor, quiet=True), []
    for seed in range(DRAWS):
        train, val = labels.match(open_data(labelled), open_data(test), seed)
        few = train.part(train.chosen(labels.Few(shots=int(per_class))))
        held = HeldOut(Protocol(few, val).without_leaks(quiet))
        draws.append([scoring.score(model, held, quiet) for model in models.values()])
    rates = [
        [speed.images_per_second(model, val.source, quiet) for model in models.values()]
        for _ in range(TIMINGS)
    ]
    for i, name in enumerate(models):
        knn, probe = (fmean(d[i].scores[key]["score"] for d in draws) for key in ("knn", "probe"))
        line = f"{name}: k-NN {knn:.1f}, probe {probe:.1f}, {max(r[i] for r in rates):.1f} images/s"
        if i >= len(sizes):
            line += f", {[scoring.judge(d[i], d[: len(sizes)])['verdict'] for d in draws]}"
        print(line)


if __name__ == "__main__":
    main(*sys.argv[1:])
