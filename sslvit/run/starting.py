"""What a new run takes from its data before the first step. Every rank finds the same."""

import numpy as np
import torch

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import check_head
from sslvit.backbones.preprocessing import evaluation_view
from sslvit.backbones.whitening import whiten_stem
from sslvit.data.loading.batches import EvaluationBatches, TrainingBatches
from sslvit.data.loading.loader import Piece
from sslvit.data.sources.subset import Subset
from sslvit.evaluation import linear_probe
from sslvit.evaluation.examples import examples_of
from sslvit.evaluation.features import decoder_for
from sslvit.run.setup import Run
from sslvit.runtime import hardware, seeds
from sslvit.runtime.console import say

_WHITENED_ON, _MOST_FOR_A_PROBE = 64, 20_000  # images


def initialise(run: Run, first: TrainingBatches) -> None:
    """`first` has batches of the objective's `initial_images`."""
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
        _start_from_probe(run)


def _whiten(run: Run) -> None:
    backbone, pool = run.objective.backbone, run.data.train.at_hand()
    if backbone.pretrained or not backbone.pretrains:
        return
    some = Subset(pool, np.sort(pool.spread(_WHITENED_ON)))
    decoder, view = decoder_for(backbone, pool), evaluation_view(backbone.spec)
    batch = EvaluationBatches(some, decoder, view, len(some)).make(Piece(0))
    for module in run.objective.modules():
        if isinstance(module, Backbone):  # an EMA teacher begins as its student does
            seeds.seed_all(run.config.seed, "whitening")
            whiten_stem(module, backbone.normalize(batch["images"][~batch["unreadable"]]))


def _start_from_probe(run: Run) -> None:
    """A fresh head's first gradients would distort the features (Kumar et al., 2022)."""
    train, backbone = run.data.labelled, run.objective.encoder()
    assert train
    check_head(backbone, on_patches=False)
    linear_probe.check_classes(train.task)
    say("Fitting a linear probe to start the head from.")
    some = train.fraction(min(1, _MOST_FOR_A_PROBE / len(train)))
    examples = examples_of(backbone, some, run.extractor)
    probe = linear_probe.fit(examples, {"pooled": slice(None)}, run.world.device)
    backbone.set_head(*probe.weight_and_bias())
    run.objective.train()
