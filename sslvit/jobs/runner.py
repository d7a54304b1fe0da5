"""Runs any job: plan, score the baselines, train, score the result, and hand one model over."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import with_spec
from sslvit.backbones.spec import Size, height_and_width
from sslvit.data.sources.source import Relabelled, Source
from sslvit.errors import InputError, require, some_of
from sslvit.features import speed
from sslvit.features.extraction import Extractor
from sslvit.interchange import saving, tensors, timm_folder
from sslvit.interchange.load import load_weights
from sslvit.interchange.locate import checksum_of
from sslvit.interchange.provenance import provenance_of, public_name
from sslvit.jobs import planning, scoring, symmetries
from sslvit.jobs.base import Job
from sslvit.jobs.folder import ADAPTATION, JobFolder, StoredPlan
from sslvit.jobs.held_out import HeldOut, hold_out
from sslvit.jobs.planning import JobPlan, Measurements, ModelCost, Planner, ScoringPlan
from sslvit.jobs.profiling import Profiler
from sslvit.jobs.result import JobResult, ModelRow, Outcome, best_of
from sslvit.jobs.summary import Summary
from sslvit.run import runner
from sslvit.run.budget import Limits
from sslvit.run.datasets import Datasets
from sslvit.runtime import clock, distributed, hardware, storage
from sslvit.runtime.console import say
from sslvit.runtime.run_folder import RunFolder, read_state

T = TypeVar("T")

# Shares of the budget. A run that is late can be cut short, so it aims a little past the end.
_AIM, _OVERTIME = 1.01, 0.05
_CLOSING_SECONDS = 3  # to write the model and the report
# With other values of these, a model that has been trained is scored again.
_LABEL_FLAGS = {"--labels", "--labelled", "--val", "--metric", "--keep-leaks"}


@dataclass
class JobSettings:
    minutes: float
    image_size: int | str | Size | None = None
    metric: str | None = None
    keep_leaks: bool = False
    has_label_flags: bool = False

    def __post_init__(self) -> None:
        require(0 < self.minutes < math.inf, f"--minutes must be above 0, not {self.minutes:g}.")
        self.size = None if self.image_size is None else height_and_width(self.image_size)


@dataclass(frozen=True)
class JobRunner:
    """Owns a job's folder, budget, test split, comparison and report."""

    job: Job
    profiler: Profiler  # with the recipe, the pretrained model and the labels
    data: Datasets
    folder: JobFolder
    settings: JobSettings

    @property
    def seconds(self) -> float:
        return 60 * self.settings.minutes

    @property
    def extractor(self) -> Extractor:
        return replace(self.profiler.extractor, quiet=False)

    def run(self) -> storage.Json:
        """Carry out the job, or whatever of it the folder lacks, and return its `result.json`."""
        folder, job = self.folder, self.job
        if self.extractor.world.device.type == "cpu":  # as training will, to be timed alike
            hardware.keep_freed_memory()
        with ExitStack() as held:
            self._on_main(lambda: held.enter_context(folder.claim(job.name)))
            stored = self._on_main(lambda: folder.read_plan(job.name, job.Plan))
            if not stored:
                stored, labels = self._plan()
            elif self._has_other_labels(stored):
                stored, labels = self._plan_for_other_labels(stored)
            elif result := self._on_main(self._finished):
                say(f"The job in {folder.path} is finished.")
                return result
            else:
                if stored.version < ADAPTATION.version:
                    stored = StoredPlan(self._on_main(self._request), stored.plan, stored.scoring)
                labels = self._hold_out(stored.scoring)
            reasons = stored.plan.reasons.items()
            say("\n".join(["Chose:", *(f"  {what}: {why}" for what, why in reasons)]))
            outcome = self._train_and_compare(stored, labels)
            return self._on_main(lambda: self._finish(outcome))

    def _on_main(self, action: Callable[[], T]) -> T:
        return distributed.on_main(self.profiler.given.world, action, reads_data=True)

    def _request(self, version: int = ADAPTATION.version) -> storage.Json:
        """Return what the job was given, by flag, as a plan of that format version stores it."""

        def identity(source: Source, is_data: bool = False) -> str:
            if version == 1:
                return source.fingerprint() + ("" if is_data else source.checksum())
            return source.identity()

        split, recipe = self.profiler.split, self.profiler.recipe
        return {
            "the command": self.job.name,
            "DATA": identity(self.data.train, is_data=True),
            "--labelled": split and identity(split.train.source),
            "--val": split and split.val and identity(split.val.source),
            "--labels": self.settings.has_label_flags or None,  # which version 1 would overlook
            "--metric": self.settings.metric,
            "--keep-leaks": self.settings.keep_leaks or None,
            "--from": checksum_of(self.profiler.pretrained.model),
            **self.job.flags(),
            "--minutes": self.settings.minutes,
            "--image-size": self.settings.size and list(self.settings.size),
            "--bands": recipe.data.bands,
            "--seed": recipe.seed,
        }

    def _has_other_labels(self, stored: StoredPlan) -> bool:
        """Compare the job with the stored one, and refuse any difference but in the labels."""
        request = self._on_main(lambda: self._request(stored.version))
        changed = [flag for flag, value in request.items() if stored.request.get(flag) != value]
        require(
            not changed or (self.profiler.split and set(changed) <= _LABEL_FLAGS),
            f"{self.folder.path} holds a job that differs in {some_of(changed)}. Undo that to "
            "resume it, or choose another --out.",
        )
        return bool(changed)

    def _finished(self) -> storage.Json | None:
        """Return a finished job's result, once any missing model or report is written again."""
        folder = self.folder
        if not folder.result.exists():
            return None
        stored = ADAPTATION.read(folder.result)
        result = JobResult.from_json(stored)
        if not all(
            (folder.model / name).exists() for name in (timm_folder.CONFIG, tensors.WEIGHTS)
        ):
            if result.models[-1].winner and not RunFolder(folder.run).saved_checkpoints():
                folder.result.unlink()
                return None
            self._write_model(result)
        if not folder.report.exists():
            Summary(self.job, result).write_report(folder.report)
        return stored

    def _plan(self) -> tuple[StoredPlan, HeldOut | None]:
        say("Looking at the images and timing the machine.")
        profiler = self.profiler
        measured, planner = self.job.measure(profiler, self.settings.size)
        self._affordable_plan(planner, measured)  # before a large folder is read for its digest
        request = self._on_main(self._request)
        measured = replace(measured, spent=distributed.max_seconds(clock.elapsed()))
        plan = self._affordable_plan(planner, measured)
        scored = self._plan_scoring(plan, measured)

        labels, images = self._hold_out(scored), profiler.data.preview()
        selection = labels.selection if labels else None
        turns, flip, why = symmetries.find(
            profiler.pretrained, images, selection, profiler.extractor
        )
        plan = replace(plan, turns=turns, flip=flip, reasons=plan.reasons | why)
        stored = StoredPlan(request, plan, scored)
        self._on_main(lambda: self.folder.write_plan(stored))
        return stored, labels

    def _affordable_plan(self, planner: Planner, measured: Measurements) -> JobPlan:
        def plan() -> JobPlan:
            if (found := planner(measured, self.seconds)).is_long_enough:
                return found
            least = planning.least_minutes(planner, measured, self.seconds)
            raise InputError(
                f"--minutes {self.settings.minutes:g} leaves no time to train on this machine, "
                f"once the models are loaded and scored. Give --minutes {least:g} or more."
            )

        return self._on_main(plan)  # ranks on unlike machines might differ

    def _plan_scoring(self, plan: JobPlan, measured: Measurements) -> ScoringPlan:
        models = plan.pretrained, plan.trained
        return self._on_main(lambda: planning.plan_scoring(measured, *models, self.seconds))

    def _plan_for_other_labels(self, stored: StoredPlan) -> tuple[StoredPlan, HeldOut | None]:
        """Plan the scoring anew, and keep any training: that never depended on a label."""
        if not self._on_main(RunFolder(self.folder.run).saved_checkpoints):
            return self._plan()
        say("The labels have changed, so the training is kept and the models are scored again.")
        plan = stored.plan
        scored = self._plan_scoring(plan, self.profiler.measure(plan.pretrained.image_size))
        stored = StoredPlan(self._on_main(self._request), plan, scored, stored.is_trained)
        labels = self._hold_out(scored)
        self._on_main(lambda: self.folder.write_plan(stored))
        return stored, labels

    def _hold_out(self, scored: ScoringPlan) -> HeldOut | None:
        split = self.profiler.split
        return hold_out(split, scored, self.extractor, self.settings.keep_leaks) if split else None

    def _train_and_compare(self, stored: StoredPlan, labels: HeldOut | None) -> JobResult:
        job, plan, costs = self.job, stored.plan, stored.scoring.baselines
        rows = [ModelRow(job.baseline.key, cost, {}) for cost in costs]
        rows.append(ModelRow(job.trained.key, plan.trained, {}))
        outcome, test_set, metric = Outcome(), None, None
        if labels:
            overlap = labels.overlap_with(self._grouped(), stored.scoring.searched, self.extractor)
            baselines = [self._score_baseline(cost, labels) for cost in costs]
            checkpoint = self._train(stored, self._scoring_seconds(plan, labels, baselines))
            say(f"Scoring the {job.trained.title}.")
            ours = scoring.score(_trained_model(checkpoint), labels, self.extractor)
            outcome, metric = scoring.judge(ours, baselines), labels.scored.task.metric.name
            test_set = labels.describe(ours.samples, ours.groups, overlap)
            scores = (each.scores for each in (*baselines, ours))
            rows = [replace(row, scores=its) for row, its in zip(rows, scores, strict=True)]
        else:
            checkpoint = self._train(stored, 0)
        best_baseline = best_of([row.scores for row in rows[:-1]], metric)
        winner = -1 if job.keeps_trained(outcome.verdict) else best_baseline
        rows[winner] = replace(rows[winner], winner=True)
        state = self._on_main(lambda: read_state(checkpoint))  # it may have done less than planned
        return JobResult(
            **vars(outcome),
            command=job.name,
            metric=metric,
            test_set=test_set,
            models=rows,
            pretrained=public_name(self.profiler.pretrained.model),
            choices=plan.reasons,
            images=state["data_samples"],
            views=state["step"] * plan.batch_size,
            steps=state["step"],
            planned_steps=state["settings"]["train.steps"],
            at_epoch_limit=state["step"] == plan.most_steps,
            device=self.extractor.world.device.type,
            precision=self.extractor.precision,
            budget_minutes=self.settings.minutes,
            minutes=clock.elapsed() / 60,
        )

    def _grouped(self) -> Source:
        """Return DATA with the groups that a table gives it, unlabelled images included."""
        data, whole = self.data.train, self.profiler.split and self.profiler.split.whole
        return whole if isinstance(whole, Relabelled) and whole.whole is data else data

    def _score_baseline(self, cost: ModelCost, labels: HeldOut) -> scoring.Scored:
        say(f"Scoring the {self.job.baseline.title} at {cost.describe_input()}.")
        model = self.profiler.pretrained.at(cost.image_size, cost.bands)
        return scoring.score(model, labels, self.extractor)

    def _scoring_seconds(
        self, plan: JobPlan, labels: HeldOut, baselines: list[scoring.Scored]
    ) -> float:
        """Return what the trained model's score will take, if it fits as long as the baselines."""
        model, extractor = self.profiler.pretrained.own, self.extractor
        decoding = speed.decoding_seconds(model, labels.scored.source, extractor)
        machine, network = speed.Machine.of(extractor.world), 1 / plan.trained.images_per_second
        embedding = labels.images * machine.seconds_per_image(network, decoding, None)
        return distributed.max_seconds(embedding + max(each.seconds for each in baselines))

    def _train(self, stored: StoredPlan, reserve: float) -> Path:
        """Train until `reserve` seconds of the budget are left, and return the last checkpoint."""
        run, plan = RunFolder(self.folder.run), stored.plan
        began = self._on_main(run.latest_checkpoint)
        if not (began and stored.is_trained):
            end = max(_AIM * self.seconds - reserve - _CLOSING_SECONDS, 1)
            minutes = read_state(began)["settings"]["train.minutes"] if began else end / 60
            limits = Limits(plan.least_steps, plan.most_steps, end + _OVERTIME * self.seconds)
            data = replace(self.data, train=plan.training_set(self.data.train))
            runner.run(plan.applied_to(self.profiler.recipe, minutes), data, limits=limits)
            self._on_main(lambda: self.folder.write_plan(replace(stored, is_trained=True)))
        return self._on_main(run.saved_checkpoints)[-1]

    def _finish(self, result: JobResult) -> storage.Json:
        self._write_model(result)
        Summary(self.job, result).write_report(self.folder.report)
        ADAPTATION.write(self.folder.result, result.to_json())
        return ADAPTATION.read(self.folder.result)

    def _write_model(self, result: JobResult) -> None:
        pretrained, folder = self.profiler.pretrained, self.folder
        if result.models[-1].winner:
            checkpoint = RunFolder(folder.run).saved_checkpoints()[-1]
            model, provenance = _trained_model(checkpoint), provenance_of(checkpoint)
        else:
            model = pretrained.at(result.winner.cost.image_size, result.winner.cost.bands)
            provenance = provenance_of(pretrained.model)
        if folder.model.exists():  # of other labels, or of an attempt that was killed
            storage.remove_folder(folder.model)
        stage = f"The verdict of `sslvit {self.job.name}`: {self.job.headlines[result.verdict]}"
        saving.save(model, folder.model, [*provenance, stage])


def _trained_model(checkpoint: Path) -> Backbone:
    model = load_weights(checkpoint)
    return with_spec(model, model.spec.seen_whole())
