"""Adapted or distilled models beside their start, on all test images, over three draws of labels.

    python benchmarks/adapt.py LABELLED TEST LABELS_PER_CLASS MODEL,MODEL... START START_SIZE...

They are scored and judged as in `sslvit adapt`, whose training never sees a label.
"""

import sys
from dataclasses import replace
from statistics import fmean

from sslvit.api.opening import open_model, start_ranks
from sslvit.backbones.build import with_spec
from sslvit.data.sources.opening import open_data
from sslvit.evaluation import labels
from sslvit.evaluation.eval_split import EvalSplit
from sslvit.features import speed
from sslvit.jobs import scoring
from sslvit.jobs.held_out import HeldOut
from sslvit.runtime import hardware

DRAWS = 3
TIMINGS = 5  # of each model in turn, of which the best counts


def main(labelled: str, test: str, per_class: str, trained: str, start: str, *sizes: str) -> None:
    hardware.keep_freed_memory()
    with start_ranks("auto", None) as extractor:
        models = {f"start at {size} px": open_model(start, size, None) for size in sizes}
        models |= {name: open_model(name, None, None) for name in trained.split(",")}
    models = {name: with_spec(model, model.spec.seen_whole()) for name, model in models.items()}
    quiet, draws = replace(extractor, quiet=True), []
    for seed in range(DRAWS):
        train, val = labels.match(open_data(labelled), open_data(test), seed)
        few = train.subset(train.stratified_samples(labels.LabelBudget(shots=int(per_class))))
        held = HeldOut(EvalSplit(few, val).without_leaks(quiet))
        draws.append([scoring.score(model, held, quiet) for model in models.values()])
    rates = [
        [speed.images_per_second(model, val.source, quiet) for model in models.values()]
        for _ in range(TIMINGS)
    ]
    for i, name in enumerate(models):
        knn, probe = (fmean(d[i].scores[key].score for d in draws) for key in ("knn", "probe"))
        line = f"{name}: k-NN {knn:.1f}, probe {probe:.1f}, {max(r[i] for r in rates):.1f} images/s"
        if i >= len(sizes):
            line += f", {[scoring.judge(d[i], d[: len(sizes)]).verdict for d in draws]}"
        print(line)


if __name__ == "__main__":
    main(*sys.argv[1:])
