"""The whole of a job: plan, score the start, train, score the result, and hand one model over.

The start is the model that `--from` names: the weights that are adapted, or the teacher.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import with_spec
from sslvit.backbones.spec import Size
from sslvit.data.sources.source import Source
from sslvit.errors import InputError, require, some_of
from sslvit.evaluation import speed
from sslvit.evaluation.features import Extractor
from sslvit.interchange import saving, tensors, timm_folder
from sslvit.interchange.checksum import checksum_of
from sslvit.interchange.descent import descent_of, public_name
from sslvit.interchange.load import load_weights
from sslvit.jobs import planning, scoring, summary, symmetries
from sslvit.jobs.command import Command
from sslvit.jobs.folder import ADAPTATION, JobFolder, Request, StoredPlan
from sslvit.jobs.held_out import HeldOut, hold_out
from sslvit.jobs.measuring import Bench
from sslvit.jobs.planning import Measurements, Plan, Planner, ScoringPlan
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
_OF_THE_LABELS = {"--labelled", "--val", "--metric", "--keep-leaks"}


@dataclass(frozen=True)
class Job:
    command: Command
    bench: Bench  # the recipe, the start, the data and the labels
    data: Datasets
    folder: JobFolder
    minutes: float
    image_size: Size | None = None
    metric: str | None = None
    keep_leaks: bool = False

    @property
    def seconds(self) -> float:
        return 60 * self.minutes

    @property
    def extractor(self) -> Extractor:
        return replace(self.bench.extractor, quiet=False)

    def on_main(self, action: Callable[[], T]) -> T:
        return distributed.on_main(self.bench.given.world, action, reads_data=True)

    def request(self, version: int = ADAPTATION.version) -> Request:
        """Return what the job was given, as a plan of that format version stores it."""

        def identity(source: Source, is_data: bool = False) -> str:
            if version == 1:
                return source.fingerprint() + ("" if is_data else source.checksum())
            return source.identity()

        protocol, recipe = self.bench.protocol, self.bench.recipe
        return {
            "the command": self.command.name,
            "DATA": identity(self.data.train, is_data=True),
            "--labelled": protocol and identity(protocol.train.source),
            "--val": protocol and protocol.val and identity(protocol.val.source),
            "--metric": self.metric,
            "--keep-leaks": self.keep_leaks or None,
            "--from": checksum_of(self.bench.start.model),
            "--student": self.command.student,
            "--minutes": self.minutes,
            "--image-size": self.image_size and list(self.image_size),
            "--bands": recipe.data.bands,
            "--seed": recipe.seed,
        }


def run(job: Job) -> summary.Result:
    """Carry out a job, or whatever of it the folder still lacks."""
    folder = job.folder
    if job.extractor.world.device.type == "cpu":  # as training will, so that all are timed alike
        hardware.keep_freed_memory()
    with ExitStack() as held:
        job.on_main(lambda: held.enter_context(folder.claim(job.command.name)))
        stored = job.on_main(lambda: folder.read_plan(job.command.name, job.command.Plan))
        if stored and _has_other_labels(job, stored):
            stored, labels = _for_other_labels(job, stored)
        elif stored:
            if result := job.on_main(lambda: _finished(job)):
                say(f"The job in {folder.path} is finished.")
                return result
            if stored.version < ADAPTATION.version:
                stored = StoredPlan(job.on_main(job.request), stored.plan, stored.scoring)
            labels = _hold_out(job, stored.scoring)
        else:
            stored, labels = _plan(job)
        reasons = stored.plan.reasons.items()
        say("\n".join(["Chose:", *(f"  {what}: {why}" for what, why in reasons)]))
        return _carry_out(job, stored, labels)


def _has_other_labels(job: Job, stored: StoredPlan) -> bool:
    """Compare the job with the stored one, and refuse any difference but in the labels."""
    request = job.on_main(lambda: job.request(stored.version))
    changed = [flag for flag, value in request.items() if stored.request.get(flag) != value]
    require(
        not changed or (job.bench.protocol and set(changed) <= _OF_THE_LABELS),
        f"{job.folder.path} holds a job that differs in {some_of(changed)}. Undo that to "
        "resume it, or choose another --out.",
    )
    return bool(changed)


def _finished(job: Job) -> summary.Result | None:
    """Return the result of a finished job, once any missing model or report is written again."""
    folder = job.folder
    if not folder.result.exists():
        return None
    result = ADAPTATION.read(folder.result)
    if not all((folder.model / name).exists() for name in (timm_folder.CONFIG, tensors.WEIGHTS)):
        if result["winner"] != "start" and not RunFolder(folder.run).saved_checkpoints():
            folder.result.unlink()
            return None
        _write_model(job, result)
    if not folder.report.exists():
        _write_report(job, result)
    return result


def _plan(job: Job) -> tuple[StoredPlan, HeldOut | None]:
    say("Looking at the images and timing the machine.")
    measured, planner = job.command.measure(job.bench, job.image_size)
    _affordable_plan(job, planner, measured)  # before a large folder is read for its identity
    request = job.on_main(job.request)
    measured = replace(measured, spent=distributed.slowest(clock.elapsed()))
    plan = _affordable_plan(job, planner, measured)
    scored = planning.plan_scoring(measured, plan.start, plan.trained, job.seconds)
    scored = job.on_main(lambda: scored)  # ranks on unlike machines might differ

    labels, bench = _hold_out(job, scored), job.bench
    selection = labels.selection if labels else None
    turns, flip, why = symmetries.find(
        bench.start, bench.data.at_hand(), selection, bench.extractor
    )
    plan = replace(plan, turns=turns, flip=flip, reasons=plan.reasons | why)
    stored = StoredPlan(request, plan, scored)
    job.on_main(lambda: job.folder.write_plan(stored))
    return stored, labels


def _affordable_plan(job: Job, planner: Planner, measured: Measurements) -> Plan:
    def plan() -> Plan:
        if (found := planner(measured, job.seconds)).is_long_enough:
            return found
        least = planning.least_minutes(planner, measured, job.seconds)
        raise InputError(
            f"--minutes {job.minutes:g} leaves no time to train on this machine, once the models "
            f"are loaded and scored. Give --minutes {least:g} or more."
        )

    return job.on_main(plan)


def _for_other_labels(job: Job, stored: StoredPlan) -> tuple[StoredPlan, HeldOut | None]:
    """Plan the scoring anew, and keep any training: that never depended on a label."""
    if not job.on_main(RunFolder(job.folder.run).saved_checkpoints):
        return _plan(job)
    say("The labels have changed, so the training is kept and the models are scored again.")
    plan = stored.plan
    measured = job.bench.measure(plan.start.image_size)
    scored = planning.plan_scoring(measured, plan.start, plan.trained, job.seconds)
    stored = job.on_main(lambda: StoredPlan(job.request(), plan, scored, stored.is_trained))
    labels = _hold_out(job, stored.scoring)
    job.on_main(lambda: job.folder.write_plan(stored))
    return stored, labels


def _hold_out(job: Job, scored: ScoringPlan) -> HeldOut | None:
    protocol = job.bench.protocol
    return hold_out(protocol, scored, job.extractor, job.keep_leaks) if protocol else None


def _carry_out(job: Job, stored: StoredPlan, labels: HeldOut | None) -> summary.Result:
    given, trained = summary.NAMES[job.command.name]
    rows = [{"model": given, **asdict(cost)} for cost in stored.scoring.baselines]
    rows.append({"model": trained, **asdict(stored.plan.trained)})
    result: summary.Result = {"command": job.command.name, "verdict": "not scored", "tests": {}}
    result |= {"won": [], "lost": []} | dict.fromkeys(("metric", "needed", "proof"))
    best_start = 0
    if labels and job.bench.protocol:
        seen = labels.seen_in(job.data.train, stored.scoring.searched, job.extractor)
        starts = [_score_start(job, row, labels) for row in rows[:-1]]
        checkpoint = _train(job, stored, _scoring_seconds(job, stored.plan, labels, starts))
        say(f"Scoring {summary.TITLES[trained]}.")
        ours = scoring.score(_trained_model(checkpoint), labels, job.extractor)
        proof = labels.facts(job.bench.protocol) | ours.counts | {"in_pretraining_data": seen}
        result |= scoring.judge(ours, starts) | {"metric": labels.scored.task.metric}
        result["proof"], best_start = proof, scoring.best_of(starts)
        rows = [row | its.scores for row, its in zip(rows, [*starts, ours], strict=True)]
    else:
        checkpoint = _train(job, stored, 0)
    # A student is wanted for its size, so it is handed over whatever the verdict.
    kept = result["verdict"] == "better" or not job.command.trains_the_start
    winner = rows[-1 if kept else best_start]
    result |= {"winner": winner["model"], "models": [r | {"winner": r is winner} for r in rows]}
    return job.on_main(lambda: _finish(job, result | _facts(job, stored.plan, checkpoint)))


def _score_start(job: Job, row: dict[str, Any], labels: HeldOut) -> scoring.Scored:
    say(f"Scoring the {summary.name_of(row)}.")
    model = job.bench.start.at(row["image_size"], row["bands"])
    return scoring.score(model, labels, job.extractor)


def _scoring_seconds(job: Job, plan: Plan, labels: HeldOut, starts: list[scoring.Scored]) -> float:
    """Return what the trained model's score will take: its fits as long as the start's did."""
    decoding = speed.decoding_seconds(job.bench.start.own, labels.scored.source, job.extractor)
    machine, network = speed.Machine.of(job.extractor.world), 1 / plan.trained.images_per_second
    embedding = labels.images * machine.seconds_per_image(network, decoding, None)
    return distributed.slowest(embedding + max(start.seconds for start in starts))


def _train(job: Job, stored: StoredPlan, reserve: float) -> Path:
    """Train until `reserve` seconds of the budget are left, and return the last checkpoint."""
    run, plan = RunFolder(job.folder.run), stored.plan
    began = job.on_main(run.latest_checkpoint)
    if not (began and stored.is_trained):
        end = max(_AIM * job.seconds - reserve - _CLOSING_SECONDS, 1)
        minutes = read_state(began)["settings"]["train.minutes"] if began else end / 60
        limits = Limits(plan.least_steps, plan.most_steps, end + _OVERTIME * job.seconds)
        data = replace(job.data, train=plan.training_set(job.data.train))
        runner.run(plan.applied_to(job.bench.recipe, minutes), data, limits=limits)
        job.on_main(lambda: job.folder.write_plan(replace(stored, is_trained=True)))
    return job.on_main(run.saved_checkpoints)[-1]


def _trained_model(checkpoint: Path) -> Backbone:
    model = load_weights(checkpoint)
    return with_spec(model, model.spec.seen_whole())


def _facts(job: Job, plan: Plan, checkpoint: Path) -> summary.Result:
    """Return what was done, which may be less than was planned."""
    state = read_state(checkpoint)
    return {
        "start": public_name(job.bench.start.model),
        "choices": plan.reasons,
        "images": state["data_samples"],
        "views": state["step"] * plan.batch_size,
        "steps": state["step"],
        "planned_steps": state["settings"]["train.steps"],
        "at_epoch_limit": state["step"] == plan.most_steps,
        "device": job.extractor.world.device.type,
        "precision": job.extractor.precision,
        "budget_minutes": job.minutes,
        "minutes": clock.elapsed() / 60,
    }


def _finish(job: Job, result: summary.Result) -> summary.Result:
    _write_model(job, result)
    _write_report(job, result)
    ADAPTATION.write(job.folder.result, result)
    return ADAPTATION.read(job.folder.result)


def _write_model(job: Job, result: summary.Result) -> None:
    start, (winner,) = job.bench.start, [row for row in result["models"] if row["winner"]]
    if winner["model"] == "start":
        bands = winner.get("bands") and tuple(winner["bands"])
        model, descent = start.at(tuple(winner["image_size"]), bands), descent_of(start.model)
    else:
        checkpoint = RunFolder(job.folder.run).saved_checkpoints()[-1]
        model, descent = _trained_model(checkpoint), descent_of(checkpoint)
    if job.folder.model.exists():  # of other labels, or of an attempt that was killed
        storage.remove_folder(job.folder.model)
    stage = f"The verdict of `sslvit {result['command']}`: {summary.headline(result)}"
    saving.save(model, job.folder.model, [*descent, stage])


def _write_report(job: Job, result: summary.Result) -> None:
    from sslvit.jobs import report  # matplotlib is slow to import

    report.write(result, job.folder.report)
