"""Watches a run: checks its features at intervals, validates a classifier, and gives warnings."""

import math
import time
import zlib
from dataclasses import replace
from functools import partial

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import create
from sslvit.errors import require
from sslvit.evaluation import classifier
from sslvit.evaluation.features import Extractor
from sslvit.objectives.parts.supervised import Supervised
from sslvit.run.assembly import Data
from sslvit.run.config import RunConfig
from sslvit.run.monitoring import checks
from sslvit.run.monitoring.health import Health, Line
from sslvit.run.monitoring.tracking import Tracker
from sslvit.runtime import distributed
from sslvit.runtime.console import say, warn
from sslvit.training import sharding
from sslvit.training.checkpoint import Score
from sslvit.training.trainer import Trainer

_SHARE = 0.03  # of the run's arithmetic goes into the checks
_MOST_IMAGES = 2000  # in a check
_LEAST_IMAGES = {"unlabelled": 16, "labelled": 40, "to choose the best": 300}
_INTERVALS = 4, 20  # checks after the first: what the images give way to, and the most


class Watch:
    def __init__(
        self, config: RunConfig, data: Data, trainer: Trainer, extractor: Extractor, log: Tracker
    ) -> None:
        self.data, self.trainer, self.log = data, trainer, log
        self.extractor, total = replace(extractor, quiet=True), trainer.plan.steps
        self.supervised = isinstance(trainer.objective, Supervised)
        self.validate_every = config.train.steps_between_validations(len(data.train))

        budget = int(_SHARE * total * config.train.batch_size * trainer.plan.passes)
        labelled, size = None if self.supervised else data.labelled, config.train.monitor_images
        if size is None:
            use = "to choose the best" if config.backbone.weights else "labelled"
            least = _LEAST_IMAGES[use if labelled else "unlabelled"]
            size = min(max(budget // (_INTERVALS[0] + 1), least), _MOST_IMAGES)
        self.sample = None
        if size:
            pool = data.train.at_hand()
            choice = partial(checks.choose, pool, labelled, size, config.seed, log.run.sample)
            chosen = distributed.on_main(extractor.world, choice)
            self.sample = checks.sample_of(pool, labelled, chosen)
        affordable = budget // len(self.sample.source) - 1 if self.sample else 1
        intervals = min(max(affordable, 1), _INTERVALS[1])
        self.check_every = config.train.monitor_every or math.ceil(total / intervals)
        if self.sample and labelled:
            count, name = len(self.sample.source), labelled.source.name
            say(f"Checks score {count:,} images of {name}. Their labels are never trained on.")

        self.health = Health(bool(config.backbone.weights), config.train.batch_size)
        for line in log.earlier:  # their warnings have been given
            self.health.read(line)

    def scored_data(self) -> str | None:
        """The fingerprint of what `score` is taken on."""
        competing = self.health.pretrained and self.sample and self.sample.labels is not None
        scored = self.data.val if self.supervised else self.sample if competing else None
        return scored.source.fingerprint() if scored else None

    def check_same_sample(self, was: str | None) -> None:
        require(
            self.supervised or was == self.scored_data(),
            "This run compares its steps with its starting weights, so it must score the same "
            "images throughout. Put data.labelled, data.val, data.label_fraction and "
            "train.monitor_images back as in its config.yaml, or choose another output_dir.",
        )

    def score(self, done: int, total: int) -> Score | None:
        """Does what is due after that many steps. Checkpoints compete by what it returns."""
        objective, score, last = self.trainer.objective, None, done == total
        if self.sample and (done % self.check_every == 0 or last):
            score = self._check(self.sample, done, total)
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

    def _check(self, sample: checks.Sample, done: int, total: int) -> Score | None:
        began = time.perf_counter()
        values = checks.measure(self._encoder(), sample, self.extractor)
        self.trainer.objective.train()
        values |= {"progress": done / total, "seconds": time.perf_counter() - began}
        values["sample"] = zlib.crc32(sample.source.fingerprint().encode())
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
