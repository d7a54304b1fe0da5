"""Data-dependent initialisation of a new run. Every rank computes the same weights."""

import numpy as np
import torch

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import check_head, whiten_stem
from sslvit.backbones.preprocessing import evaluation_view
from sslvit.data.loading.batches import EvaluationBatches, TrainingBatches
from sslvit.data.loading.loader import Piece
from sslvit.data.sources.source import Subset
from sslvit.evaluation import linear_probe
from sslvit.evaluation.examples import examples_of
from sslvit.features.extraction import decoder_for
from sslvit.objectives.base import Supervised
from sslvit.run.setup import Run
from sslvit.runtime import hardware, seeds
from sslvit.runtime.console import say

_WHITENING_IMAGES = 64
_PROBE_IMAGES, PROBE_IMAGES_IN_A_JOB = 20_000, 2000  # at most


def initialise(run: Run, first: TrainingBatches, in_a_job: bool = False) -> None:
    """Initialise from the data. `first` yields batches of the objective's `initial_images`."""
    objective, device = run.objective, run.world.device
    if run.config.backbone.whitened_stem:
        _whiten(run)
    if objective.initial_images:
        for module in (objective, *objective.frozen_backbones()):
            module.to(device)
        with torch.no_grad():
            batch = {name: hardware.to_device(each, device) for name, each in first[0].items()}
            objective.initialise(batch)
    if objective.starts_from_probe:
        _start_from_probe(run, PROBE_IMAGES_IN_A_JOB if in_a_job else _PROBE_IMAGES)


def _whiten(run: Run) -> None:
    backbone, pool = run.objective.backbone, run.data.train.preview()
    if backbone.pretrained or not backbone.pretrains:
        return
    subset = Subset(pool, np.sort(pool.spread(_WHITENING_IMAGES)))
    decoder, view = decoder_for(backbone, pool), evaluation_view(backbone.spec)
    batch = EvaluationBatches(subset, decoder, view, len(subset)).make(Piece(0))
    for module in run.objective.modules():
        if isinstance(module, Backbone):  # an EMA teacher begins as its student does
            seeds.seed_all(run.config.seed, "whitening")
            whiten_stem(module, backbone.normalize(batch["images"][~batch["unreadable"]]))


def _start_from_probe(run: Run, most: int) -> None:
    """Start the head as a linear probe: a fresh one distorts features (Kumar et al., 2022)."""
    train, backbone = run.data.labelled, run.objective.encoder()
    assert train
    check_head(backbone, on_patches=False)
    linear_probe.check_classes(train.task)
    say("Fitting a linear probe to start the head from.")
    subset = train.fraction(min(1, most / len(train)))
    examples = examples_of(backbone, subset, run.extractor)
    probe = linear_probe.fit(examples, {"pooled": slice(None)}, run.world.device)
    assert isinstance(run.objective, Supervised)
    run.objective.set_head(*probe.weight_and_bias())
    run.objective.train()
