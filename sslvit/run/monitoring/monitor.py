"""Monitors a run: logs its steps, evaluates its features, validates a classifier, and warns."""

import math
import time
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import create, with_spec
from sslvit.data.loading.loader import Batch
from sslvit.errors import require
from sslvit.evaluation import pictures, predicted_masks, predictions
from sslvit.evaluation.labels import Labelled
from sslvit.evaluation.leaks import group_duplicates
from sslvit.interchange.load import load_backbone
from sslvit.objectives.base import Supervised
from sslvit.run.assembly import load_pretrained
from sslvit.run.monitoring import online_eval
from sslvit.run.monitoring.health import Health
from sslvit.run.monitoring.meters import Meters
from sslvit.run.monitoring.tracking import Tracker
from sslvit.run.setup import Run
from sslvit.runtime import distributed, storage
from sslvit.runtime.console import say, warn
from sslvit.runtime.run_folder import read_state
from sslvit.runtime.schedules import Step
from sslvit.runtime.storage import Json
from sslvit.tasks.score import Score
from sslvit.training import sharding
from sslvit.training.plan import Plan
from sslvit.training.trainer import Outcome

_SHARE = 0.03  # of the run's arithmetic goes into online evaluation
_MOST_IMAGES = 2000  # in one evaluation
_LEAST_IMAGES = {"unlabelled": 16, "labelled": 40, "to choose the best": 300}
_MIN_EVALS, _MAX_EVALS = 4, 20  # after the first. The sample shrinks to allow the fewest.


def images_in_online_eval(run: Run, plan: Plan) -> int:
    """Count the images that online evaluation embeds over the whole run."""
    size = min(_sample_size(run, plan), len(_online_labels(run) or run.data.train))
    before = 2 if _online_labels(run) else 1  # step 0, and the search for duplicates
    return size and size * (before + math.ceil(plan.steps / _eval_every(run, plan, size)))


def _online_labels(run: Run) -> Labelled | None:
    return None if run.config.supervised else run.data.labelled


def _affordable_images(plan: Plan) -> int:
    return int(_SHARE * plan.steps * plan.split.batch_size * plan.passes)


def _sample_size(run: Run, plan: Plan) -> int:
    if run.config.train.monitor_images is not None:
        return run.config.train.monitor_images
    use = "to choose the best" if run.config.backbone.weights else "labelled"
    least = _LEAST_IMAGES[use if _online_labels(run) else "unlabelled"]
    return min(max(_affordable_images(plan) // (_MIN_EVALS + 1), least), _MOST_IMAGES)


def _eval_every(run: Run, plan: Plan, sample_size: int) -> int:
    count = min(max(_affordable_images(plan) // sample_size - 1, 1), _MAX_EVALS)
    return run.config.train.monitor_every or math.ceil(plan.steps / count)


def save_mistakes(run: Run, score: Score, val: Labelled, saved: Path | None = None) -> None:
    """Keep a score with the pictures of its worst mistakes, from which the report shows them.

    Every rank must call it. The score is of the `saved` checkpoint, or else of the run's model.
    """
    if not run.config.train.report:
        return
    model, shown = run.objective.encoder(), dict[str, object]()
    if val.task.dense:
        worst = [each["key"] for each in score.mistakes or ()][: pictures.MASKS_SHOWN]
        if len(samples := np.flatnonzero(np.isin(val.source.unique_keys(), worst))):
            model, extractor = (
                load_backbone(saved) if saved else model,
                replace(run.extractor, quiet=True),
            )
            found = predicted_masks.compare(model, val.subset(samples), extractor)
            shown["masks"] = found.picture(str(score))
    elif run.world.is_main_process:
        shown["pictures"] = pictures.of_mistakes(score, val.source, model)
    if run.world.is_main_process:
        storage.write_json(run.folder.mistakes, {"score": score.to_json()} | shown)


class Monitor:
    """The trainer's `Observer`, which logs, evaluates online and validates."""

    def __init__(self, run: Run, plan: Plan, tracker: Tracker) -> None:
        self.run, self.plan, self.tracker = run, plan, tracker
        self.extractor = replace(run.extractor, quiet=True)
        train, pretrained = run.config.train, bool(run.config.backbone.weights)
        self.status, self._lr = "", 0.0

        self.sample = self._choose_sample(_sample_size(run, plan))
        self.eval_every = _eval_every(run, plan, len(self.sample.source) if self.sample else 1)
        self.validate_every = train.steps_between_validations(len(run.data.train))

        # The identity of the images whose score ranks the checkpoints.
        self.scored_identity = run.val_identity
        if pretrained and self.sample and self.sample.labelled:
            self.scored_identity = run.data.identify(self.sample.source)
        if run.resumed and not run.config.supervised:
            require(
                read_state(run.resumed)["val_data"] == self.scored_identity,
                "This run compares its steps with its starting weights, so it must score the same "
                "images throughout. Put data.labelled, data.val, data.label_fraction and "
                "train.monitor_images back as in its config.yaml, or choose another output_dir.",
            )

        self.health = Health(run.config.objective_class, pretrained, train.batch_size)
        self.health.read_logs(tracker.earlier_metrics, tracker.earlier_evals)  # without warning
        self.meters = Meters(train.batch_size, plan.steps, run.config.data.max_unreadable)

    def _choose_sample(self, size: int) -> online_eval.EvalSample | None:
        config, data, labelled = self.run.config, self.run.data, _online_labels(self.run)
        if not size:
            return None
        pool = data.train.preview()
        identity = data.identify(labelled.source if labelled else pool)
        store = self.run.folder.sample
        choose = partial(online_eval.choose, pool, labelled, identity, size, config.seed, store)
        sample = online_eval.sample_of(pool, labelled, distributed.on_main(self.run.world, choose))
        if sample.labelled and not data.legacy:  # an image is held out together with its copies
            groups = group_duplicates(sample.source, sample.labelled.groups, self.extractor)[0]
            sample = replace(sample, labelled=replace(sample.labelled, groups=groups))
        if labelled:
            images = f"{len(sample.source):,} images of {labelled.source.name}"
            say(f"Online k-NN scores {images}, whose labels are never trained on.")
        return sample

    @property
    def diverging(self) -> bool:
        return self.meters.skipped_in_a_row >= 2

    def timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        self.meters.reset()  # its clock starts with the training
        return self.meters.timed(batches)

    def record(self, outcome: Outcome, lr: float) -> None:
        self.meters.add(outcome)
        self._lr = lr

    def score(self, done: int, total: int) -> Score | None:
        """Run any evaluation that is due after `done` steps. The score ranks the checkpoints."""

        def is_due(every: int) -> bool:
            return done % every == 0 or done == total

        score, val = None, self.run.data.val
        with self.meters.paused():
            if self.sample and is_due(self.eval_every):
                score = self._evaluate(self.sample, done, total)
            if self.run.config.supervised and val and is_due(self.validate_every):
                competes = done or self.run.objective.starts_from_probe
                score = self._validate(val, done) if competes else None
            elif done == total and self.run.data.calibration:
                held_out = self._validate(
                    self.run.data.calibration, done
                )  # too few to choose the best
                say(held_out.describe())
                save_mistakes(self.run, held_out, self.run.data.calibration)
        return score

    def log(self, done: int, total: int, score: Score | None = None) -> None:
        if not self.meters.steps:
            return
        values = self.meters.read() | {"lr": self._lr, "progress": done / total}
        if sides := self.run.config.train.resolutions:
            values["resolution"] = Step(done - 1, total).pick(sides)
        if score and self.run.config.supervised:
            values |= {f"val_{key}": x for key, x in score.figures.items() if x is not None}
        self.tracker.log(done, values)
        for warning in self.health.read_metrics({"step": done, **values}):
            warn(warning)
        self.meters.check_limits(done, last=done == total)
        if skipped := values.get("skipped_steps"):
            warn(
                f"Up to step {done:,}, {skipped} skipped: the loss or gradient was NaN or infinite."
            )
        loss = math.nan if values["loss"] is None else values["loss"]
        self.status = f"  loss {loss:.4f}  {values['images_per_second']:,.1f} images/s"

    def _validate(self, val: Labelled, done: int) -> Score:
        backbone, objective = self._encoder(), cast(Supervised, self.run.objective)
        logits: predictions.Logits = backbone.logits if self.plan.sharded else objective.logits
        score = predictions.score(backbone, logits, val, self.extractor)
        self.run.objective.train().encoder().temperature = score.temperature or 1.0
        stage = f"Step {done:,}" if done else "The probe"
        say(f"{stage}: validation {score}")
        return score

    def _evaluate(self, sample: online_eval.EvalSample, done: int, total: int) -> Score | None:
        began = time.perf_counter()
        values = online_eval.measure(self._encoder(), sample, self.extractor)
        self.run.objective.train()
        competes = self.health.pretrained and "knn" in values
        if competes and not done:
            values["as_given"] = self._evaluate_as_given(sample, values)
        values |= {"progress": done / total, "seconds": time.perf_counter() - began}
        values["sample"] = zlib.crc32(self.run.data.identify(sample.source).encode())
        self.tracker.log_eval(done, values)

        text, score = "", None
        if "knn" in values:
            knn = online_eval.OnlineKnn.from_json({"step": done, **values})
            among = f" among {knn.classes} classes" if knn.classes else ""
            text = f"{online_eval.knn_title(knn.metric)} {knn}{among}, "
            score = Score((knn.metric,), {knn.metric.name: knn.value})
        say(f"Step {done:,}: {text}effective rank {values['effective_rank']:.1f}")
        for warning in self.health.read_eval({"step": done, **values}):
            warn(warning)
        return score if competes else None

    def _evaluate_as_given(self, sample: online_eval.EvalSample, values: Json) -> Json:
        """Score the pretrained weights at their own size and pooling: resizing can fake a gain."""
        ours = self.run.objective.encoder().spec
        given = load_pretrained(self.run.config.backbone)
        if given.spec.channels != ours.channels:  # widened, which leaves its features as they were
            given = with_spec(given, replace(given.spec, mean=ours.mean, std=ours.std))
        given.spec = given.spec.with_scale_of(ours)
        view = ""
        if (given.spec.preprocessing(), given.spec.pool) != (ours.preprocessing(), ours.pool):
            view = "at {}x{} pixels with {} pooling".format(*given.image_size, given.spec.pool)
            say(f"Scoring the starting weights as they were given, {view}.")
            values = online_eval.measure(given, sample, self.extractor)
        return {key: values[key] for key in ("knn", "images", "evidence")} | {"view": view}

    def _encoder(self) -> Backbone:
        backbone = self.run.objective.encoder()
        if not self.plan.sharded:
            return backbone
        # Ranks score unequal parts, so they cannot gather the slices in step.
        return create(backbone.spec, sharding.gather_full(backbone.net.state_dict()))
