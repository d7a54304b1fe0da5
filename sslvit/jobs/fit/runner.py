"""Runs `sslvit fit`: the probes, a run for each fold and one on all labels, and any student."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, cast

import numpy as np

from sslvit import tasks
from sslvit.backbones.base import Backbone
from sslvit.data.sources.source import Subset
from sslvit.data.sources.streamed import StreamedTars
from sslvit.errors import require
from sslvit.evaluation import leaks, pictures
from sslvit.evaluation.eval_split import EvalSplit
from sslvit.evaluation.labels import Labelled
from sslvit.interchange import tensors, timm_folder
from sslvit.interchange.load import load_weights
from sslvit.interchange.provenance import provenance_of, store_provenance
from sslvit.jobs import planning
from sslvit.jobs.distill import DistillPlan
from sslvit.jobs.fit import heads, probes
from sslvit.jobs.fit.comparison import Answers, judge, of_student
from sslvit.jobs.fit.job import FINE_TUNED, student_recipe
from sslvit.jobs.fit.labels import FoldedLabels, check_classes, divide
from sslvit.jobs.fit.plan import TEACHER_SHARE, FitPlan, Folding, plan_probes
from sslvit.jobs.folder import ADAPTATION, JobFolder, StoredPlan
from sslvit.jobs.held_out import for_selection, subsample
from sslvit.jobs.planning import JobPlan, Measurements, ModelCost, ScoringPlan
from sslvit.jobs.result import JobResult, best_of
from sslvit.jobs.runner import OVERTIME, JobRunner
from sslvit.jobs.summary import Summary
from sslvit.report.scores import ScoreSection
from sslvit.run import runner
from sslvit.run.budget import Limits
from sslvit.run.config import RunConfig
from sslvit.run.datasets import Datasets
from sslvit.runtime import clock, distributed, storage
from sslvit.runtime.console import quiet, say
from sslvit.runtime.run_folder import RunFolder, read_state

_SIZE_LABELS = 500  # that choose the probe's size, where the budget cannot embed all at every size
_LAST_RUN_SECONDS = 6  # for its report, and to average and save the models
_TRIAL_SECONDS = 5  # which only the first run spends
_LEAST_DISTILLED = 4  # images
_UNWATCHED = {"train.report": False, "train.monitor_images": 0, "train.trackers": []}


class FitFolder(JobFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.folds = path / "folds"  # their runs, until `finetuned` is written
        self.finetuned = path / "finetuned"  # a MODEL
        self.held_out = self.finetuned / "held_out.safetensors"  # the folds' logits
        self.student = path / "student"  # its run
        self.parts += [self.folds, self.finetuned, self.student]

    def has_checkpoints(self) -> bool:
        return self.folds.exists() or self.finetuned.exists() or super().has_checkpoints()

    def remove_folds(self) -> None:
        if self.folds.exists():
            storage.remove_folder(self.folds)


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

    def _finished(self) -> storage.Json | None:
        folder = self.folder
        is_whole = folder.result.exists() and folder.report.exists() and self._has_model()
        return ADAPTATION.read(folder.result) if is_whole else None

    def _plan_scoring(self, plan: JobPlan, measured: Measurements) -> ScoringPlan:
        """Probe at every size or, if the labels are too many for that, at the best on a few."""
        assert isinstance(plan, FitPlan)
        costs, seconds = planning.baselines_with(measured, plan.trained), self.seconds
        seconds *= TEACHER_SHARE if plan.student else 1
        scored = self._on_main(lambda: plan_probes(measured, costs, plan, seconds))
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
        return self._on_main(lambda: plan_probes(measured, [best], plan, 0.75 * seconds))

    def _hold_out(self, plan: JobPlan, scored: ScoringPlan) -> FoldedLabels:
        assert isinstance(plan, FitPlan)
        extractor, keep = self.extractor, self.settings.keep_leaks
        labels = divide(self.split, plan.labels, plan.folding, scored.val, extractor, keep)
        check_classes(labels.train)
        return labels

    def _selection(self, labels: FoldedLabels) -> Labelled | None:
        return for_selection(labels.train)

    def _carry_out(self, stored: StoredPlan, labels: FoldedLabels) -> JobResult:
        plan, costs = cast(FitPlan, stored.plan), stored.scoring.baselines
        pairs = [self._probe(cost, labels, stored.scoring.train) for cost in costs]
        baselines = [answers for _, answers in pairs]
        model, provenance, trained = self._train(stored, labels)

        outcome, rows = judge(trained, baselines, labels)
        winner = len(rows) - 1
        if not self.job.keeps_trained(outcome):
            metric = labels.scored.task.metric.name
            winner = best_of([row.scores for row in rows[: len(baselines)]], metric)
            model, provenance = self._with_probe(*pairs[winner])
        rows[winner] = replace(rows[winner], winner=True)

        scored, predictions = labels.scored, [*baselines, *trained][winner].predictions
        score = scored.diagnosed(scored.score(predictions), predictions)
        test_set = labels.describe(probed=len(pairs[0][0].train.labelled))
        result = self._result(plan, self._last_checkpoint(self.folder.run), outcome, rows, test_set)
        result = replace(result, score=score.to_json())
        if plan.student:
            result = replace(result, choices=result.choices | self._describe_student())

        def write() -> None:
            self._hand_over(model, provenance, result.verdict)
            section = ScoreSection(score, pictures.of_mistakes(score, scored.source, model))
            Summary(self.job, result).write_report(self.folder.report, section)

        self._on_main(write)
        return result

    def _train(
        self, stored: StoredPlan, labels: FoldedLabels
    ) -> tuple[Backbone, list[str], list[Answers]]:
        """Return the last model that is trained, its provenance, and the answers of them all."""
        plan, folder = cast(FitPlan, stored.plan), self.folder
        if not self._on_main(folder.finetuned.exists):
            self._fine_tune(plan, labels)
        self._on_main(folder.remove_folds)
        model = load_weights(folder.finetuned)
        if labels.val:
            say(f"Scoring the {FINE_TUNED.title}.")
            logits = heads.logits_of(model, labels.val, self.extractor)
        else:
            logits = tensors.read_tensors(folder.held_out)["logits"]
        answers = Answers(FINE_TUNED.key, plan.trained, labels.scored.task.predict(logits))
        if not plan.student:
            return model, provenance_of(folder.finetuned), [answers]
        checkpoint = self._distil(stored, plan.student, labels)
        student, its_logits = heads.student_of(model, checkpoint, labels, self.extractor)
        parameters = sum(tensor.numel() for tensor in student.parameters())
        cost = replace(plan.student.trained, parameters=parameters)
        its_answers = of_student(self.job.trained.key, cost, its_logits, logits, labels)
        return student, provenance_of(checkpoint), [answers, its_answers]

    def _describe_student(self) -> dict[str, str]:
        checkpoint = self._last_checkpoint(self.folder.student)
        state = self._on_main(lambda: read_state(checkpoint))
        return {"Its training": f"{state['step']:,} steps on {state['data_samples']:,} images."}

    def _probe(
        self, cost: ModelCost, labels: FoldedLabels, count: int
    ) -> tuple[probes.Probe, Answers]:
        model = self.profiler.pretrained.at(cost.image_size, cost.bands)
        probe, predictions = probes.fit_and_predict(model, labels, count, self.extractor)
        say(f"The probe at {cost.describe_input()} scores {labels.scored.score(predictions)}.")
        return probe, Answers(self.job.baseline.key, cost, predictions)

    def _with_probe(self, probe: probes.Probe, answers: Answers) -> tuple[Backbone, list[str]]:
        pretrained, cost = self.profiler.pretrained, answers.cost
        model = probe.on_all.attach_to(pretrained.at(cost.image_size, cost.bands))
        stage = f"Given a head by a linear probe, from {len(probe.train.labelled):,} labels."
        return model, [*provenance_of(pretrained.model), stage]

    def _fine_tune(self, plan: FitPlan, labels: FoldedLabels) -> None:
        """Take all runs, and write their calibrated model to `finetuned`."""
        checkpoints = self._take_runs(plan, labels)
        logits = heads.held_out_logits(checkpoints, labels, self.extractor)
        temperature = labels.train.task.temperature(logits, labels.held_out.labels)

        def write() -> None:
            model, provenance = heads.averaged(checkpoints)
            model.temperature = heads.temperature_after(temperature, labels)
            with storage.new_folder(self.folder.finetuned) as folder:
                timm_folder.write(model, folder)
                store_provenance(folder, provenance)
                calibrated = {"logits": logits / temperature}
                tensors.write_tensors(folder / self.folder.held_out.name, calibrated)

        self._on_main(write)

    def _take_runs(self, plan: FitPlan, labels: FoldedLabels) -> list[Path]:
        """Return each run's last checkpoint. The first is timed, and sets the epochs of all."""
        parts = [labels.without(fold) for fold in labels.folds]
        parts += [labels.train] * labels.trains_on_all
        shares = [len(part) / len(labels.train) for part in parts]
        recipes = [*map(self._recipe, range(len(parts) - 1)), self._recipe(None)]
        end = self._end(self._scoring_seconds(plan.trained, labels) + _LAST_RUN_SECONDS)
        end -= self.seconds * (1 - TEACHER_SHARE) if plan.student else 0

        @contextmanager
        def announced(run: int) -> Iterator[Datasets]:
            part = parts[run]
            say(f"Run {run + 1} of {len(parts)}: fine-tuning on {len(part):,} labels.")
            with quiet(keep_progress=True):
                yield Datasets(part.source, part, None, listing=self.data.listing)

        now = distributed.max_seconds(clock.elapsed()) + _TRIAL_SECONDS
        first_end, most = now + max(end - now, 1) * shares[0] / sum(shares), plan.most_steps or 0
        with announced(0) as data:
            shorter = replace(plan, most_steps=math.ceil(shares[0] * most))
            self._train_until(first_end, shorter, recipes[0], data)
        first = read_state(self._last_checkpoint(recipes[0].folder.path))
        steps = min(round(first["settings"]["train.steps"] / shares[0]), most)
        limits = Limits(plan.least_steps, deadline=end + OVERTIME * self.seconds)
        for run in range(1, len(parts)):
            recipe = recipes[run].with_settings({"train.steps": math.ceil(shares[run] * steps)})
            with announced(run) as data:
                runner.run(plan.applied_to(recipe, None), data, limits=limits)
        return [self._last_checkpoint(recipe.folder.path) for recipe in recipes]

    def _recipe(self, fold: int | None) -> RunConfig:
        """Return the recipe of a fold's run, or of the last run, which alone has a report."""
        settings = {"data.train": self.split.train.source.name, "train.keep_checkpoints": 1}
        recipe = self.profiler.recipe.with_settings(settings)
        if fold is None:
            return recipe
        folder = self.folder.folds / str(fold + 1)
        return replace(recipe.with_settings(_UNWATCHED), output_dir=str(folder))

    def _scoring_seconds(self, cost: ModelCost, labels: FoldedLabels) -> float:
        """Return the time that a trained model takes to see the held-out images and val."""
        images = len(labels.held_out) + len(labels.val or ())
        return distributed.max_seconds(images * self._seconds_per_image(cost, labels.scored.source))

    def _distil(self, stored: StoredPlan, plan: DistillPlan, labels: FoldedLabels) -> Path:
        """Train the student on all but the held-out images, and return its last checkpoint."""
        began = self._on_main(RunFolder(self.folder.student).latest_checkpoint)
        if not (began and stored.is_trained):
            images = plan.training_set(self.data.train)
            if not isinstance(images, StreamedTars):
                grouped = plan.training_set(self._grouped())
                is_held_out = leaks.find_leaks(labels.held_out.source, grouped, self.extractor)[0]
                require(
                    (~is_held_out).sum() >= _LEAST_DISTILLED,
                    f"Nearly all of {images.name} is held out to score the student, with its "
                    f"groups. Give other images as DATA, or use {self.folder.finetuned}.",
                )
                images = Subset(images, np.flatnonzero(~is_held_out))
            say("Distilling the fine-tuned model into a student.")
            recipe = student_recipe(self.profiler.recipe, str(self.folder.finetuned))
            end = self._end(self._scoring_seconds(plan.trained, labels))
            self._train_until(end, plan, recipe, replace(self.data, train=images))
            self._on_main(lambda: self.folder.write_plan(replace(stored, is_trained=True)))
        return self._last_checkpoint(self.folder.student)
