"""Runs `adapt` and `distill`, which train on no label and are scored by k-NN and a probe."""

from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from sslvit.evaluation.labels import Labelled
from sslvit.interchange.provenance import provenance_of
from sslvit.jobs import planning, scoring
from sslvit.jobs.folder import ADAPTATION, StoredPlan
from sslvit.jobs.held_out import HeldOut, hold_out
from sslvit.jobs.planning import JobPlan, Measurements, ModelCost, ScoringPlan
from sslvit.jobs.result import JobResult, ModelRow, Outcome, best_of
from sslvit.jobs.runner import JobRunner, trained_model
from sslvit.jobs.summary import Summary
from sslvit.runtime import distributed, storage
from sslvit.runtime.console import say
from sslvit.runtime.run_folder import RunFolder


class LabelFreeRunner(JobRunner[HeldOut | None]):
    scoring_flags: ClassVar = {"--labels", "--labelled", "--val", "--metric", "--keep-leaks"}

    def _finished(self) -> storage.Json | None:
        """Return a finished job's result, once any missing model or report is written again."""
        folder = self.folder
        if not folder.result.exists():
            return None
        stored = ADAPTATION.read(folder.result)
        result = JobResult.from_json(stored)
        if not self._has_model():
            if result.models[-1].winner and not folder.has_checkpoints():
                folder.result.unlink()
                return None
            self._write_model(result)
        if not folder.report.exists():
            Summary(self.job, result).write_report(folder.report)
        return stored

    def _plan_scoring(self, plan: JobPlan, measured: Measurements) -> ScoringPlan:
        models = plan.pretrained, plan.trained
        return self.on_main(lambda: planning.plan_scoring(measured, *models, self.seconds))

    def _hold_out(self, plan: JobPlan, scored: ScoringPlan) -> HeldOut | None:
        split = self.profiler.split
        return hold_out(split, scored, self.extractor, self.settings.keep_leaks) if split else None

    def _selection(self, labels: HeldOut | None) -> Labelled | None:
        return labels.selection if labels else None

    def _carry_out(self, stored: StoredPlan, labels: HeldOut | None) -> JobResult:
        result = self._train_and_compare(stored, labels)
        self.on_main(lambda: self._write_model(result))
        self.on_main(lambda: Summary(self.job, result).write_report(self.folder.report))
        return result

    def _train_and_compare(self, stored: StoredPlan, labels: HeldOut | None) -> JobResult:
        job, plan, costs = self.job, stored.plan, stored.scoring.baselines
        rows = [ModelRow(job.baseline.key, cost, {}) for cost in costs]
        rows.append(ModelRow(job.trained.key, plan.trained, {}))
        outcome, test_set, metric = Outcome(), None, None
        if labels:
            overlap = labels.overlap_with(self.grouped(), stored.scoring.searched, self.extractor)
            baselines = [self._score_baseline(cost, labels) for cost in costs]
            checkpoint = self._train(stored, self._scoring_seconds(plan, labels, baselines))
            say(f"Scoring the {job.trained.title}.")
            ours = scoring.score(trained_model(checkpoint), labels, self.extractor)
            outcome, metric = scoring.judge(ours, baselines), labels.scored.task.metric.name
            test_set = labels.describe(ours.samples, ours.groups, overlap)
            scores = (each.scores for each in (*baselines, ours))
            rows = [replace(row, scores=its) for row, its in zip(rows, scores, strict=True)]
        else:
            checkpoint = self._train(stored, 0)
        best_baseline = best_of([row.scores for row in rows[:-1]], metric)
        winner = -1 if job.keeps_trained(outcome) else best_baseline
        rows[winner] = replace(rows[winner], winner=True)
        return self._result(plan, checkpoint, outcome, rows, test_set)

    def _score_baseline(self, cost: ModelCost, labels: HeldOut) -> scoring.Scored:
        say(f"Scoring the {self.job.baseline.title} at {cost.describe_input()}.")
        model = self.profiler.pretrained.at(cost.image_size, cost.bands)
        return scoring.score(model, labels, self.extractor)

    def _scoring_seconds(
        self, plan: JobPlan, labels: HeldOut, baselines: list[scoring.Scored]
    ) -> float:
        """Return what the trained model's score will take, if it fits as long as the baselines."""
        embedding = labels.images * self.seconds_per_image(plan.trained, labels.scored.source)
        return distributed.max_seconds(embedding + max(each.seconds for each in baselines))

    def _train(self, stored: StoredPlan, reserve: float) -> Path:
        """Train until `reserve` seconds of the budget are left, and return the last checkpoint."""
        began = self.on_main(RunFolder(self.folder.run).latest_checkpoint)
        if not (began and stored.is_trained):
            data = replace(self.data, train=stored.plan.training_set(self.data.train))
            self.train_until(self.end(reserve), stored.plan, self.profiler.recipe, data)
            self.on_main(lambda: self.folder.write_plan(replace(stored, is_trained=True)))
        return self.last_checkpoint(self.folder.run)

    def _write_model(self, result: JobResult) -> None:
        pretrained = self.profiler.pretrained
        if result.models[-1].winner:
            checkpoint = RunFolder(self.folder.run).saved_checkpoints()[-1]
            model, provenance = trained_model(checkpoint), provenance_of(checkpoint)
        else:
            model = pretrained.at(result.winner.cost.image_size, result.winner.cost.bands)
            provenance = provenance_of(pretrained.model)
        self._hand_over(model, provenance, result.verdict)
