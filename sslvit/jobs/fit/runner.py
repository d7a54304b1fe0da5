"""Runs `sslvit fit`: the probes, the fine-tuning, and then any self-training or student."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, cast

import numpy as np
from torch import Tensor

from sslvit import tasks
from sslvit.backbones.base import Backbone
from sslvit.data.sources.source import Subset
from sslvit.data.sources.streamed import StreamedTars
from sslvit.errors import require
from sslvit.evaluation import leaks, pictures
from sslvit.evaluation.eval_split import EvalSplit
from sslvit.evaluation.labels import Labelled
from sslvit.interchange.load import load_weights
from sslvit.interchange.provenance import provenance_of
from sslvit.jobs import planning
from sslvit.jobs.base import Role
from sslvit.jobs.distill import DistillPlan
from sslvit.jobs.fit import heads, probes
from sslvit.jobs.fit.comparison import Answers, judge, of_student, row_of
from sslvit.jobs.fit.folder import FitFolder, read_held_out
from sslvit.jobs.fit.job import FINE_TUNED, SELF_TRAINED, student_recipe
from sslvit.jobs.fit.labels import FoldedLabels, check_classes, divide
from sslvit.jobs.fit.plan import POOL, FitPlan, Folding, plan_probes
from sslvit.jobs.fit.training import FoldedTraining
from sslvit.jobs.folder import ADAPTATION, StoredPlan
from sslvit.jobs.held_out import for_selection, subsample
from sslvit.jobs.planning import JobPlan, Measurements, ModelCost, ScoringPlan
from sslvit.jobs.result import JobResult, best_of
from sslvit.jobs.runner import JobRunner
from sslvit.jobs.summary import Summary
from sslvit.report.scores import ScoreSection
from sslvit.runtime import storage
from sslvit.runtime.console import quiet, say
from sslvit.runtime.run_folder import RunFolder, read_state

_SIZE_LABELS = 500  # that choose the probe's size, where the budget cannot embed all at every size
_LEAST_DISTILLED = 4  # images


@dataclass(frozen=True, eq=False)
class _Candidate:
    """A model that may be handed over."""

    model: Backbone
    provenance: list[str]
    answers: Answers


@dataclass(frozen=True)
class FitRunner(JobRunner[FoldedLabels]):
    folder: FitFolder
    scoring_flags: ClassVar = {"--val", "--keep-leaks"}

    @cached_property
    def split(self) -> EvalSplit:
        """The labels. Rare classes in val may change how it is scored, but not what is learned."""
        split = self.profiler.split
        assert split
        task = tasks.create(split.train.targets, metric=self.settings.metric)
        return replace(split, train=replace(split.train, task=task))

    @property
    def _training(self) -> FoldedTraining:
        return FoldedTraining(self, self.folder)

    def _finished(self) -> storage.Json | None:
        folder = self.folder
        is_whole = folder.result.exists() and folder.report.exists() and self._has_model()
        return ADAPTATION.read(folder.result) if is_whole else None

    def _plan_scoring(self, plan: JobPlan, measured: Measurements) -> ScoringPlan:
        """Probe at every size or, if the labels are too many for that, at the best on a few."""
        assert isinstance(plan, FitPlan)
        costs, seconds = planning.baselines_with(measured, plan.trained), plan.seconds
        scored = self.on_main(lambda: plan_probes(measured, costs, plan, seconds))
        if scored.train == plan.labels or len(costs) == 1:
            return scored
        say("Choosing the probe's size on a part of the labels.")
        train = self.split.train
        count = max(min(scored.train // 2, _SIZE_LABELS), 3 * len(train.task.outputs))
        few = subsample(train, count)
        with quiet():
            only = EvalSplit(few, None)
            labels = divide(only, len(few), Folding.of(len(few)), 0, self.extractor, False)
            found = [self._probe(cost, labels, len(few))[1] for cost in costs]
        best = max(found, key=lambda each: labels.scored.score(each.predictions).merit).cost
        return self.on_main(lambda: plan_probes(measured, [best], plan, 0.75 * seconds))

    def _hold_out(self, plan: JobPlan, scored: ScoringPlan) -> FoldedLabels:
        assert isinstance(plan, FitPlan)
        extractor, keep = self.extractor, self.settings.keep_leaks
        labels = divide(self.split, plan.labels, plan.folding, scored.val, extractor, keep)
        check_classes(labels.train)
        return labels if keep else self._training.without_pool_leaks(labels)

    def _selection(self, labels: FoldedLabels) -> Labelled | None:
        return for_selection(labels.train)

    def _carry_out(self, stored: StoredPlan, labels: FoldedLabels) -> JobResult:
        plan, costs = cast(FitPlan, stored.plan), stored.scoring.baselines
        pairs = [self._probe(cost, labels, stored.scoring.train) for cost in costs]
        baselines = [answers for _, answers in pairs]
        models = self._train(stored, labels)

        trained, gain = [each.answers for each in models], None
        ours = models[-1]
        if ours.answers.role == SELF_TRAINED.key:
            gain = self._training.gain(trained[0], trained[1], labels)
            ours = ours if gain.kept else models[0]
        outcome = judge(ours.answers, baselines, labels)
        rows = [row_of(each, labels) for each in (*baselines, *trained)]
        winner = len(baselines) + models.index(ours)
        # With a part of the labels and of the pool, the folds understate self-training most.
        is_understated = ours.answers.role == SELF_TRAINED.key and not labels.val
        if not (self.job.keeps_trained(outcome) or (is_understated and outcome.verdict != "worse")):
            metric = labels.scored.task.metric.name
            winner = best_of([row.scores for row in rows[: len(baselines)]], metric)
            ours = self._with_probe(*pairs[winner])
        rows[winner] = replace(rows[winner], winner=True)

        scored, predictions = labels.scored, ours.answers.predictions
        score = scored.diagnosed(scored.score(predictions), predictions)
        test_set = labels.describe(probed=len(pairs[0][0].train.labelled))
        result = self._result(plan, self.last_checkpoint(self.folder.run), outcome, rows, test_set)
        result = replace(result, score=score.to_json(), pool=gain)
        result = replace(result, by_chance=labels.score_by_chance(predictions))
        if plan.student:
            result = replace(result, choices=result.choices | self._describe_student())
        if plan.pool and not gain:
            why = "not used, since nearly all are of --val or of its groups, or have a label."
            result = replace(result, choices=result.choices | {POOL: why})

        def write() -> None:
            self._hand_over(ours.model, ours.provenance, result.verdict)
            section = ScoreSection(score, pictures.of_mistakes(score, scored.source, ours.model))
            Summary(self.job, result).write_report(self.folder.report, section)

        self.on_main(write)
        return result

    def _train(self, stored: StoredPlan, labels: FoldedLabels) -> list[_Candidate]:
        """Return the fine-tuned model, and then any self-trained one or student."""
        plan, folder = cast(FitPlan, stored.plan), self.folder
        if not self.on_main(folder.finetuned.exists):
            self._training.fine_tune(plan, labels)
        if plan.pool and not self.on_main(folder.selftrained.exists):
            self._training.self_train(plan.pool, labels)
        self.on_main(folder.remove_folds)

        teacher, logits = self._answered(FINE_TUNED, folder.finetuned, plan.trained, labels)
        if self.on_main(folder.selftrained.exists):
            taught, _ = self._answered(SELF_TRAINED, folder.selftrained, plan.trained, labels)
            return [teacher, taught]
        if not plan.student:
            return [teacher]
        checkpoint = self._distil(stored, plan.student, labels)
        student, its_logits = heads.student_of(teacher.model, checkpoint, labels, self.extractor)
        parameters = sum(tensor.numel() for tensor in student.parameters())
        cost = replace(plan.student.trained, parameters=parameters)
        answers = of_student(self.job.trained.key, cost, its_logits, logits, labels)
        return [teacher, _Candidate(student, provenance_of(checkpoint), answers)]

    def _answered(
        self, role: Role, path: Path, cost: ModelCost, labels: FoldedLabels
    ) -> tuple[_Candidate, Tensor]:
        """Return a stored model, and its logits for the scored images or those of its folds."""
        model = load_weights(path)
        if labels.val:
            say(f"Scoring the {role.title}.")
            logits = heads.logits_of(model, labels.val, self.extractor)
        else:
            logits = read_held_out(path)
        answers = Answers(role.key, cost, labels.scored.task.predict(logits))
        return _Candidate(model, provenance_of(path), answers), logits

    def _describe_student(self) -> dict[str, str]:
        checkpoint = self.last_checkpoint(self.folder.student)
        state = self.on_main(lambda: read_state(checkpoint))
        return {"Its training": f"{state['step']:,} steps on {state['data_samples']:,} images."}

    def _probe(
        self, cost: ModelCost, labels: FoldedLabels, count: int
    ) -> tuple[probes.Probe, Answers]:
        model = self.profiler.pretrained.at(cost.image_size, cost.bands)
        probe, predictions = probes.fit_and_predict(model, labels, count, self.extractor)
        say(f"The probe at {cost.describe_input()} scores {labels.scored.score(predictions)}.")
        return probe, Answers(self.job.baseline.key, cost, predictions)

    def _with_probe(self, probe: probes.Probe, answers: Answers) -> _Candidate:
        pretrained, cost = self.profiler.pretrained, answers.cost
        model = probe.on_all.attach_to(pretrained.at(cost.image_size, cost.bands))
        stage = f"Given a head by a linear probe, from {len(probe.train.labelled):,} labels."
        return _Candidate(model, [*provenance_of(pretrained.model), stage], answers)

    def _distil(self, stored: StoredPlan, plan: DistillPlan, labels: FoldedLabels) -> Path:
        """Train the student on all but the held-out images, and return its last checkpoint."""
        began = self.on_main(RunFolder(self.folder.student).latest_checkpoint)
        if not (began and stored.is_trained):
            images = plan.training_set(self.data.train)
            if not isinstance(images, StreamedTars):
                grouped = plan.training_set(self.grouped())
                is_held_out = leaks.find_leaks(labels.held_out.source, grouped, self.extractor)[0]
                require(
                    (~is_held_out).sum() >= _LEAST_DISTILLED,
                    f"Nearly all of {images.name} is held out to score the student, with its "
                    f"groups. Give other images as DATA, or use {self.folder.finetuned}.",
                )
                images = Subset(images, np.flatnonzero(~is_held_out))
            say("Distilling the fine-tuned model into a student.")
            recipe = student_recipe(self.profiler.recipe, str(self.folder.finetuned))
            end = self.end(self._training.scoring_seconds(plan.trained, labels))
            self.train_until(end, plan, recipe, replace(self.data, train=images))
            self.on_main(lambda: self.folder.write_plan(replace(stored, is_trained=True)))
        return self.last_checkpoint(self.folder.student)
