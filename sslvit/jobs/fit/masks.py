"""Runs `sslvit fit` on masks: a probe, a run without the held-out images, and then one on all."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar, cast

import numpy as np
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import Size
from sslvit.data.sources.source import Source
from sslvit.errors import InputError
from sslvit.evaluation import predicted_masks, splits
from sslvit.evaluation.labels import Labelled, check_mask_classes
from sslvit.features import speed
from sslvit.interchange.load import load_weights
from sslvit.interchange.provenance import provenance_of
from sslvit.jobs.fit import mask_plan, pseudo_masks
from sslvit.jobs.fit.comparison import Answers, judge, row_of
from sslvit.jobs.fit.job import FINE_TUNED, FitJob, training_of
from sslvit.jobs.fit.labels import FoldedLabels, divide
from sslvit.jobs.fit.mask_plan import MaskPlan
from sslvit.jobs.fit.mask_survey import MaskSurvey, in_turns
from sslvit.jobs.fit.plan import LEAST_LEFT, POOL, Folding
from sslvit.jobs.fit.runner import FitRunner
from sslvit.jobs.folder import StoredPlan
from sslvit.jobs.planning import JobPlan, Measurements, ModelCost, Planner, ScoringPlan
from sslvit.jobs.profiling import Profiler
from sslvit.jobs.result import JobResult, best_of
from sslvit.jobs.summary import Summary
from sslvit.report.scores import ScoreSection
from sslvit.run.config import RunConfig
from sslvit.run.datasets import Datasets
from sslvit.runtime import clock, distributed
from sslvit.runtime.console import quiet, say, warn
from sslvit.tasks.score import Score

_WINDOWS = 1, 0.75, 0.625, 0.5, 0.375, 0.25  # as shares of the pretrained model's own size
_SECOND_RATE = 0.5  # of the first run's learning rate
_CLOSING_SECONDS = 8  # to load the models and draw the worst images


class MaskFitJob(FitJob):
    Plan, recipe_name = MaskPlan, "finetune/segment"
    headlines: ClassVar = FitJob.headlines | {
        "better": "Better: fine-tuning beats a linear probe of the pretrained model."
    }

    def load(self, model: str | Path) -> Backbone:
        return load_weights(model)

    def measure(self, profiler: Profiler, size: Size | None) -> tuple[Measurements, Planner]:
        assert profiler.split
        pretrained, train = profiler.pretrained, profiler.split.train
        sizes = [size] if size else [pretrained.scaled(share) for share in _WINDOWS]
        training = training_of(profiler, "as asked" if size else "")
        if training.blocks:
            why = f"the last {training.blocks} blocks, which leaves time for more steps."
            training = training._replace(why=why)
        return profiler.measure(*sizes), partial(mask_plan.plan, MaskSurvey.of(train), training)


@dataclass(frozen=True)
class MaskFitRunner(FitRunner):
    def _plan_scoring(self, plan: JobPlan, measured: Measurements) -> ScoringPlan:
        return self.on_main(
            lambda: mask_plan.plan_probe(measured, cast(MaskPlan, plan), self.seconds)
        )

    def _hold_out(self, plan: JobPlan, scored: ScoringPlan) -> FoldedLabels:
        """Hold out some of each rare class, but never all of it."""
        assert isinstance(plan, MaskPlan)
        extractor, keep = self.extractor, self.settings.keep_leaks
        given = self.split.train
        afforded = given.subset(np.sort(in_turns(given)[: plan.labels]))
        split = replace(self.split, train=afforded)
        labels = divide(split, len(afforded), Folding(5, 1), scored.val, extractor, keep)
        train = labels.train
        check_mask_classes(train, labels.val)
        share = min(mask_plan.HELD_OUT, mask_plan.MOST_HELD_OUT / len(train))
        held = splits.held_out(train.strata, train.groups, share)
        fold_of = np.where(held, 0, splits.NEVER) if held.any() else labels.fold_of
        unused = labels.not_afforded + len(given) - len(afforded)
        labels = replace(labels, fold_of=fold_of, trains_on_all=True, not_afforded=unused)
        return labels if keep else self._training.without_pool_leaks(labels)

    def _carry_out(self, stored: StoredPlan, labels: FoldedLabels) -> JobResult:
        plan, costs = cast(MaskPlan, stored.plan), stored.scoring.baselines
        pairs = [self._probe(cost, labels, stored.scoring.train) for cost in costs]
        if not stored.is_trained:
            self._fine_tune(plan, labels)
            self.on_main(lambda: self.folder.write_plan(replace(stored, is_trained=True)))
        first = self.last_checkpoint(self._training.recipe(1).folder.path)
        last = self.last_checkpoint(self.folder.run)

        say(f"Scoring the {FINE_TUNED.title}.")
        model, provenance = load_weights(last), provenance_of(last)
        scored = model if labels.val else load_weights(first)
        found = predicted_masks.compare(scored, labels.scored, self.extractor)
        ours = Answers(FINE_TUNED.key, self._cost_of(model, labels.scored), found.counts)
        baselines = [answers for _, answers in pairs]
        outcome = judge(ours, baselines, labels)
        rows, winner = [row_of(each, labels) for each in (*baselines, ours)], len(baselines)
        section = self.on_main(found.section)

        best = best_of([row.scores for row in rows[:-1]], section.score.metric.name)
        its_score = labels.scored.score(baselines[best].predictions)
        if not self.job.keeps_trained(outcome) and _finds_as_much(its_score, section.score):
            with suppress(InputError):  # a few architectures cannot hold a probe of their patches
                probe = self._with_probe(*pairs[best])
                model, provenance, winner = probe.model, probe.provenance, best
                section = self._section_of(model, its_score, labels)
        if outcome.verdict == "worse" and winner != best:
            outcome = replace(outcome, verdict="cannot tell", lost=[])
        rows[winner] = replace(rows[winner], winner=True)

        test_set = labels.describe(probed=len(pairs[0][0].train.labelled))
        earlier, result = (
            self._result(plan, run, outcome, rows, test_set) for run in (first, last)
        )
        result = _of_both_runs(earlier, replace(result, score=section.score.to_json()), plan)
        images = self.on_main(self._pool_size) + len(labels.train)  # which the run has repeated
        result = replace(result, images=images)
        if plan.pool and images == len(labels.train):
            why = "not used, since nearly all are of --val or of its groups, or have a mask."
            result = replace(result, choices=result.choices | {POOL: why})

        def write() -> None:
            self._hand_over(model, provenance, result.verdict)
            Summary(self.job, result).write_report(self.folder.report, section)

        self.on_main(write)
        return result

    def _pool_size(self) -> int:
        exists = self.folder.pool_file("masks").exists()
        return len(self._training.samples("masks")) if exists else 0

    def _section_of(self, probe: Backbone, score: Score, labels: FoldedLabels) -> ScoreSection:
        """Return a probe's score, with its worst images unless it has since learned those."""
        if not labels.val:
            return ScoreSection(score)
        found = predicted_masks.compare(probe, labels.val, self.extractor)
        return ScoreSection(score, masks=self.on_main(lambda: found.picture(str(score))))

    def _fine_tune(self, plan: MaskPlan, labels: FoldedLabels) -> None:
        """Train without the held-out images, and go on from there with all."""
        training = self._training
        end = self.end(len(labels.scored) * plan.image_seconds + _CLOSING_SECONDS)
        now = distributed.max_seconds(clock.elapsed())
        first, last = training.recipe(1), training.recipe(None)

        rest, everything = labels.parts

        def train(recipe: RunConfig, data: Datasets, share: float, until: float) -> None:
            shorter = replace(plan, most_steps=math.ceil(share * (plan.most_steps or 0)))
            with quiet(keep_progress=True):
                self.train_until(until, shorter, recipe, replace(data, listing=self.data.listing))

        say(f"Run 1 of 2: fine-tuning on {len(rest):,} masks.")
        share = plan.first_share
        train(first, Datasets(rest.source, rest, None), share, now + share * max(end - now, 1))

        teacher = self.last_checkpoint(first.folder.path)
        images = self._with_pool(teacher, plan.pool, labels) if plan.pool else everything.source
        say(f"Run 2 of 2: fine-tuning on {len(everything):,} masks.")
        last = training.starting_from(teacher, last)
        last = last.with_settings({"optim.lr": _SECOND_RATE * last.optim.lr})
        train(last, Datasets(images, everything, None), 1 - share, end)

    def _with_pool(self, teacher: Path, count: int, labels: FoldedLabels) -> Source:
        """Return the labelled images, and up to `count` others with the teacher's masks."""
        samples, data = self._training.choose_pool(count, labels), self.data.train
        if len(samples) < LEAST_LEFT:
            return labels.train.source

        def predict() -> dict[str, Tensor]:
            say(f"Predicting the masks of {len(samples):,} unlabelled images, to learn those too.")
            model = load_weights(teacher)
            return pseudo_masks.predict(model, data, samples, self.extractor)._asdict()

        pseudo = pseudo_masks.PseudoMasks(**self._training.stored("masks", predict))
        return pseudo_masks.training_set(labels.train, data, pseudo)

    def _cost_of(self, model: Backbone, images: Labelled) -> ModelCost:
        """Return a decoder's cost for a whole image, as a probe's is."""
        cost, windows = (
            self.profiler.cost_of(model, with_head=True),
            speed.passes_per_image(model.spec, images.source),
        )
        rate = cost.images_per_second / windows
        return replace(cost, images_per_second=rate, latency_ms=1000 / rate)


def _finds_as_much(probe: Score, ours: Score) -> bool:
    """Return whether a probe finds as many regions. By finding none, it could win the mIoU."""
    assert probe.regions and ours.regions
    if not ours.regions["regions"]:
        warn("The scored masks show only background, so they cannot tell what a model finds.")
    return bool(probe.regions["found"]) and probe.regions["found"] >= ours.regions["found"]


def _of_both_runs(first: JobResult, last: JobResult, plan: MaskPlan) -> JobResult:
    return replace(
        last,
        steps=first.steps + last.steps,
        planned_steps=first.planned_steps + last.planned_steps,
        views=(first.views or 0) + (last.views or 0),
        at_epoch_limit=first.steps + last.steps >= (plan.most_steps or 0),
    )
