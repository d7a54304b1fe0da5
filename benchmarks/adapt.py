"""An adapted model beside its start, on all test images, over three draws of the labels.

    python benchmarks/adapt.py LABELLED TEST LABELS_PER_CLASS ADAPTED START START_SIZE...

They are scored and judged as in `sslvit adapt`, whose training never sees a label.
"""

import sys
from dataclasses import replace
from statistics import fmean

from sslvit.adapting import verdict
from sslvit.adapting.held_out import HeldOut
from sslvit.api.opening import backbone_of, preparing
from sslvit.data.sources.opening import open_data
from sslvit.evaluation import labels
from sslvit.evaluation.protocol import Protocol
from sslvit.runtime import hardware

DRAWS = 3


def main(labelled: str, test: str, per_class: str, adapted: str, start: str, *sizes: str) -> None:
    hardware.keep_freed_memory()
    with preparing("auto", None) as extractor:
        models = {f"start at {size} px": backbone_of(start, size, None) for size in sizes}
        models["adapted"] = backbone_of(adapted, None, None)
    quiet, draws = replace(extractor, quiet=True), []
    for seed in range(DRAWS):
        train, val = labels.match(open_data(labelled), open_data(test), seed)
        few = train.part(train.chosen(labels.Few(shots=int(per_class))))
        held = HeldOut(Protocol(few, val), None)
        draws.append([verdict.score(model, held, quiet) for model in models.values()])
        print(f"Draw {seed}: {verdict.judge(draws[-1][-1], draws[-1][:-1])}", flush=True)
    for name, own in zip(models, zip(*draws, strict=True), strict=True):
        knn, probe = (fmean(each.scores[key]["score"] for each in own) for key in ("knn", "probe"))
        print(f"{name}: k-NN {knn:.1f}, probe {probe:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
