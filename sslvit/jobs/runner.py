"""What every job does alike: hold its folder, plan or resume, train within the budget, and end."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import with_spec
from sslvit.backbones.spec import Size, height_and_width
from sslvit.data.sources.source import Relabelled, Source
from sslvit.errors import InputError, require, some_of
from sslvit.evaluation.labels import Labelled
from sslvit.features import speed
from sslvit.features.extraction import Extractor
from sslvit.interchange import saving, tensors, timm_folder
from sslvit.interchange.load import load_weights
from sslvit.interchange.locate import checksum_of
from sslvit.interchange.provenance import public_name
from sslvit.jobs import planning, symmetries
from sslvit.jobs.base import Job
from sslvit.jobs.folder import ADAPTATION, JobFolder, StoredPlan
from sslvit.jobs.planning import JobPlan, Measurements, ModelCost, Planner, ScoringPlan
from sslvit.jobs.profiling import Profiler
from sslvit.jobs.result import JobResult, ModelRow, Outcome, TestSet
from sslvit.run import runner
from sslvit.run.budget import Limits
from sslvit.run.config import RunConfig
from sslvit.run.datasets import Datasets
from sslvit.runtime import clock, distributed, hardware, storage
from sslvit.runtime.console import say
from sslvit.runtime.run_folder import RunFolder, read_state

T = TypeVar("T")
L = TypeVar("L")  # the labels, once they are divided

# Shares of the budget. A run that is late can be cut short, so it aims a little past the end.
_AIM, OVERTIME = 1.01, 0.05
_CLOSING_SECONDS = 3  # to write the model and the report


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
class JobRunner(ABC, Generic[L]):
    """Owns a job's folder and budget. A subclass says how its models are trained and scored."""

    # With other values of these, a model that has been trained is scored again.
    scoring_flags: ClassVar[set[str]]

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
            self.on_main(lambda: held.enter_context(folder.claim(job.name)))
            stored = self.on_main(lambda: folder.read_plan(job.name, job.Plan))
            if not stored:
                stored, labels = self._plan()
            elif self._has_other_labels(stored):
                stored, labels = self._plan_for_other_labels(stored)
            elif result := self.on_main(self._finished):
                say(f"The job in {folder.path} is finished.")
                return result
            else:
                if stored.version < ADAPTATION.version:
                    stored = StoredPlan(self.on_main(self._request), stored.plan, stored.scoring)
                labels = self._hold_out(stored.plan, stored.scoring)
            reasons = stored.plan.reasons.items()
            say("\n".join(["Chose:", *(f"  {what}: {why}" for what, why in reasons)]))
            content = self._carry_out(stored, labels).to_json()
            self.on_main(lambda: ADAPTATION.write(folder.result, content))
            return self.on_main(lambda: ADAPTATION.read(folder.result))

    def on_main(self, action: Callable[[], T]) -> T:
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
        """Compare the job with the stored one, and refuse any difference but in the scoring."""
        request = self.on_main(lambda: self._request(stored.version))
        changed = [flag for flag, value in request.items() if stored.request.get(flag) != value]
        require(
            not changed or (self.profiler.split and set(changed) <= self.scoring_flags),
            f"{self.folder.path} holds a job that differs in {some_of(changed)}. Undo that to "
            "resume it, or choose another --out.",
        )
        return bool(changed)

    @abstractmethod
    def _finished(self) -> storage.Json | None:
        """Return the result if the job is finished. Only the main process calls it."""

    @abstractmethod
    def _plan_scoring(self, plan: JobPlan, measured: Measurements) -> ScoringPlan:
        """Choose the baselines, and how many labels they are scored on."""

    @abstractmethod
    def _hold_out(self, plan: JobPlan, scored: ScoringPlan) -> L:
        """Divide the labels into those that are learned from and those that are scored."""

    @abstractmethod
    def _selection(self, labels: L) -> Labelled | None:
        """Return the labels that decide on turns and flips."""

    @abstractmethod
    def _carry_out(self, stored: StoredPlan, labels: L) -> JobResult:
        """Train what is not yet trained, score it, and write the model and the report."""

    def _plan(self) -> tuple[StoredPlan, L]:
        say("Looking at the images and timing the machine.")
        profiler = self.profiler
        measured, planner = self.job.measure(profiler, self.settings.size)
        self._affordable_plan(planner, measured)  # before a large folder is read for its digest
        request = self.on_main(self._request)
        measured = replace(measured, spent=distributed.max_seconds(clock.elapsed()))
        plan = self._affordable_plan(planner, measured)
        scored = self._plan_scoring(plan, measured)

        labels, images = self._hold_out(plan, scored), profiler.data.preview()
        selection = self._selection(labels)
        turns, flip, why = symmetries.find(
            profiler.pretrained, images, selection, profiler.extractor
        )
        plan = plan.with_symmetries(turns, flip, why)
        stored = StoredPlan(request, plan, scored)
        self.on_main(lambda: self.folder.write_plan(stored))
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

        return self.on_main(plan)  # ranks on unlike machines might differ

    def _plan_for_other_labels(self, stored: StoredPlan) -> tuple[StoredPlan, L]:
        """Plan the scoring anew, and keep any training: that never depended on those labels."""
        if not self.on_main(self.folder.has_checkpoints):
            return self._plan()
        say("The labels have changed, so the training is kept and the models are scored again.")
        plan = stored.plan
        scored = self._plan_scoring(plan, self.profiler.measure(plan.pretrained.image_size))
        stored = StoredPlan(self.on_main(self._request), plan, scored, stored.is_trained)
        labels = self._hold_out(plan, scored)
        self.on_main(lambda: self.folder.write_plan(stored))
        return stored, labels

    def grouped(self) -> Source:
        """Return DATA with the groups that a table gives it, unlabelled images included."""
        data, whole = self.data.train, self.profiler.split and self.profiler.split.whole
        return whole if isinstance(whole, Relabelled) and whole.whole is data else data

    def train_until(self, end: float, plan: JobPlan, recipe: RunConfig, data: Datasets) -> None:
        """Start or resume a run that takes as many steps as fit before the second `end`."""
        began = self.on_main(recipe.folder.latest_checkpoint)
        minutes = read_state(began)["settings"]["train.minutes"] if began else end / 60
        limits = Limits(plan.least_steps, plan.most_steps, end + OVERTIME * self.seconds)
        runner.run(plan.applied_to(recipe, minutes), data, limits=limits)

    def end(self, reserve: float) -> float:
        """Return the second by which training should end, to leave `reserve` for scoring."""
        return max(_AIM * self.seconds - reserve - _CLOSING_SECONDS, 1)

    def seconds_per_image(self, model: ModelCost, images: Source) -> float:
        """Return the time in which all ranks load and embed one more of those images."""
        decoding = speed.decoding_seconds(self.profiler.pretrained.own, images, self.extractor)
        machine = speed.Machine.of(self.extractor.world)
        return machine.seconds_per_image(1 / model.images_per_second, decoding, None)

    def last_checkpoint(self, run: Path) -> Path:
        saved = self.on_main(RunFolder(run).saved_checkpoints)
        require(saved, f"The checkpoints of {run} are gone. Restore them, or choose another --out.")
        return saved[-1]

    def _result(
        self,
        plan: JobPlan,
        checkpoint: Path,
        outcome: Outcome,
        models: list[ModelRow],
        test_set: TestSet | None,
    ) -> JobResult:
        state = self.on_main(lambda: read_state(checkpoint))  # it may have done less than planned
        split = self.profiler.split
        return JobResult(
            **vars(outcome),
            command=self.job.name,
            metric=split.train.task.metric.name if split else None,
            test_set=test_set,
            models=models,
            pretrained=public_name(self.profiler.pretrained.model),
            choices=plan.reasons,
            images=state["data_samples"],
            views=state["step"] * state["settings"]["train.batch_size"],
            steps=state["step"],
            planned_steps=state["settings"]["train.steps"],
            at_epoch_limit=state["step"] == plan.most_steps,
            device=self.extractor.world.device.type,
            precision=self.extractor.precision,
            budget_minutes=self.settings.minutes,
            minutes=clock.elapsed() / 60,
        )

    def _has_model(self) -> bool:
        files = timm_folder.CONFIG, tensors.WEIGHTS
        return all((self.folder.model / name).exists() for name in files)

    def _hand_over(self, model: Backbone, provenance: list[str], verdict: str) -> None:
        if self.folder.model.exists():  # of other labels, or of an attempt that was killed
            storage.remove_folder(self.folder.model)
        stage = f"The verdict of `sslvit {self.job.name}`: {self.job.headlines[verdict]}"
        saving.save(model, self.folder.model, [*provenance, stage])


def trained_model(checkpoint: Path) -> Backbone:
    model = load_weights(checkpoint)
    return with_spec(model, model.spec.seen_whole())
