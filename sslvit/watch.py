"""Watches a run: checks its features at intervals, validates a classifier, and gives warnings."""

import math
import time
from dataclasses import replace

from sslvit.assembly import Data
from sslvit.backbones.base import Backbone
from sslvit.backbones.build import create
from sslvit.console import say, warn
from sslvit.evaluation import classifier, monitor
from sslvit.evaluation.features import Extractor
from sslvit.health import Health, Line
from sslvit.objectives.parts.supervised import Supervised
from sslvit.run_config import RunConfig
from sslvit.training import sharding
from sslvit.training.checkpoint import Score
from sslvit.training.tracking import Tracker
from sslvit.training.trainer import Trainer

_SHARE = 0.03  # of the run's arithmetic goes into the checks
_IMAGES = 16, 2000  # in a check: the least and the most
_INTERVALS = 4, 20  # checks after the first: what the images give way to, and the most


class Watch:
    def __init__(
        self, config: RunConfig, data: Data, trainer: Trainer, extractor: Extractor, log: Tracker
    ) -> None:
        self.data, self.trainer, self.log = data, trainer, log
        self.extractor, self.total = replace(extractor, quiet=True), trainer.plan.steps
        self.supervised = isinstance(trainer.objective, Supervised)
        self.validate_every = config.train.steps_between_validations(len(data.train))

        budget = int(_SHARE * self.total * config.train.batch_size * trainer.plan.passes)
        size = config.train.monitor_images
        if size is None:
            size = min(max(budget // (_INTERVALS[0] + 1), _IMAGES[0]), _IMAGES[1])
        labelled = None if self.supervised else data.labelled
        self.sample = monitor.choose(data.train, labelled, size, config.seed) if size else None
        affordable = budget // len(self.sample.source) - 1 if self.sample else 1
        intervals = min(max(affordable, 1), _INTERVALS[1])
        self.check_every = config.train.monitor_every or math.ceil(self.total / intervals)

        self.health = Health(pretrained=bool(config.backbone.weights))
        for line in log.earlier:  # their warnings have been given
            self.health.read(line)

    def scored_data(self) -> str | None:
        """The fingerprint of what `score` is taken on."""
        scored = self.data.val if self.supervised else self.health.pretrained and self.sample
        return scored.source.fingerprint() if scored else None

    def score(self, done: int) -> Score | None:
        """Does what is due after that many steps. Checkpoints compete by what it returns."""
        objective, score, last = self.trainer.objective, None, done == self.total
        if self.sample and (done % self.check_every == 0 or last):
            score = self._check(self.sample, done)
        due = done and (done % self.validate_every == 0 or last)
        if due and self.data.val and isinstance(objective, Supervised):
            backbone = self._encoder()
            logits = backbone.logits if self.trainer.plan.sharded else objective.logits
            score = classifier.score(backbone, logits, self.data.val, self.extractor)
            objective.train()
        return score

    def read(self, line: Line) -> None:
        for warning in self.health.read(line):
            warn(warning)

    def _check(self, sample: monitor.Sample, done: int) -> Score | None:
        began = time.perf_counter()
        values = monitor.measure(self._encoder(), sample, self.extractor)
        self.trainer.objective.train()
        values |= {"progress": done / self.total, "seconds": time.perf_counter() - began}
        self.log.log_check(done, values)
        knn = f"k-NN {values['knn']:.1f}%, " if "knn" in values else ""
        say(f"Step {done:,}: {knn}effective rank {values['effective_rank']:.1f}")
        self.read({"step": done, **values})
        return {"top1": values["knn"]} if knn and self.health.pretrained else None

    def _encoder(self) -> Backbone:
        backbone = self.trainer.objective.encoder()
        if not self.trainer.plan.sharded:
            return backbone
        # Ranks score unequal shares, so they cannot gather the slices in step.
        return create(backbone.spec, sharding.whole(backbone.net.state_dict()))
