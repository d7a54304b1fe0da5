"""Scores a backbone by a head on its frozen features, and makes a model of the two."""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.errors import require
from sslvit.evaluation import attentive_probe, linear_probe
from sslvit.evaluation.examples import Examples, examples_of, patches_of
from sslvit.evaluation.features import Extractor
from sslvit.evaluation.protocol import Protocol
from sslvit.tasks.base import Score

HEADS = ("linear", "attentive")
Probe = linear_probe.LinearProbe | attentive_probe.AttentiveProbe


class Probed(NamedTuple):
    score: Score
    probe: Probe  # fitted to all the labels that teach
    labels_used: int
    last_round: tuple[Any, Any]  # a head, and images that it has not seen

    def model(self, backbone: Backbone) -> Backbone:
        task = self.probe.task
        return self.probe.on(backbone.cpu(), classes=tuple(task.outputs), task=task.name)


def check(protocol: Protocol, head: str) -> None:
    require(head in HEADS, f"Unknown head {head}. Use {' or '.join(HEADS)}.")
    require(
        head == "linear" or not protocol.train.task.dense,
        "An attentive head gives one answer for an image, so masks need --head linear.",
    )
    linear_probe.check_classes(protocol.train.task)


def score(
    backbone: Backbone,
    protocol: Protocol,
    extractor: Extractor,
    head: str,
    other_poolings: bool,
    to_save: bool,
) -> Probed:
    device = extractor.world.device
    fit: Any
    if head == "attentive":
        rounds = protocol.rounds(partial(patches_of, backbone, extractor=extractor))
        fit = partial(attentive_probe.fit, device=device)
    else:
        embed = partial(examples_of, backbone, extractor=extractor, with_mean=other_poolings)
        rounds = protocol.rounds(embed)
        heads = linear_probe.heads_of(backbone, rounds.train, to_save)
        fit = partial(linear_probe.fit, heads=heads, device=device)
    fitted: list[tuple[Any, Examples]] = []

    def method(train: Examples, val: Examples) -> Tensor:
        fitted[:] = [(fit(train), val)]
        return fitted[0][0].answers(val)

    (answers,), val = rounds.answers(method), rounds.val.labelled
    used = rounds.train.labelled.chosen(rounds.few)
    probe = fitted[0][0] if rounds.folds is None else fit(rounds.train.part(used))
    figures = val.score(answers) | val.task.of_a_head(answers, val.labels)
    return Probed(figures | probe.facts | rounds.facts(), probe, len(used), fitted[0])
