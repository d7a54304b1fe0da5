"""The whole of either command: plan, score the start, train, score the result, hand one over.

The start is the model that `--from` names: the weights that are adapted, or the teacher.
"""

from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from sslvit.adapting import summary, verdict
from sslvit.adapting.folder import ADAPTATION, Folder
from sslvit.adapting.held_out import HeldOut, hold_out
from sslvit.adapting.plans.base import Cost, Plan, Setting
from sslvit.adapting.start import Start
from sslvit.backbones.spec import Size
from sslvit.data.sources.streamed import StreamedTars
from sslvit.evaluation.features import Extractor
from sslvit.evaluation.protocol import Protocol
from sslvit.interchange import saving
from sslvit.interchange.checksum import checksum_of
from sslvit.interchange.descent import descent_of, public_name
from sslvit.interchange.load import load_weights
from sslvit.run import runner
from sslvit.run.config import RunConfig
from sslvit.run.datasets import Datasets
from sslvit.runtime import clock, distributed, hardware, storage
from sslvit.runtime.console import say
from sslvit.runtime.run_folder import RunFolder, read_state

_SEARCH_SHARE = 0.04  # of the budget, to look for the held-out images in the pretraining data
# Shares of the budget. A run that is late can be cut short, so it aims a little past the end.
_AIM, _OVERTIME = 1.03, 0.04
_CLOSING_SECONDS = 5  # to write the model and the report


@dataclass(frozen=True)
class Job:
    kind: type[Plan]
    recipe: RunConfig  # with the start, the data and the seed, and not yet with what is chosen
    data: Datasets
    start: Start
    protocol: Protocol | None
    minutes: float
    image_size: Size | None
    folder: Folder
    extractor: Extractor
    student: str | None = None

    def request(self) -> dict[str, Any]:
        """What must stay the same when it resumes, by the flag that gives it."""
        sets = (self.protocol.train, self.protocol.val) if self.protocol else (None, None)
        labelled, val = (s and s.source.fingerprint() + s.source.checksum() for s in sets)
        return {
            "the command": self.kind.command,
            "DATA": self.data.train.fingerprint(),
            "--labelled": labelled,
            "--val": val,
            "--from": checksum_of(self.start.model),
            "--student": self.student,
            "--minutes": self.minutes,
            "--image-size": self.image_size and list(self.image_size),
            "--bands": self.recipe.data.bands,
            "--seed": self.recipe.seed,
        }


def run(job: Job) -> summary.Result:
    folder, world = job.folder, job.extractor.world
    if world.device.type == "cpu":  # as training will, so that all models are timed alike
        hardware.keep_freed_memory()
    with ExitStack() as held:
        distributed.on_main(world, lambda: held.enter_context(folder.claim(job.kind.command)))
        request = distributed.on_main(world, job.request)
        stored = distributed.on_main(world, lambda: folder.stored_plan(request))
        if distributed.on_main(world, folder.result.exists):
            say(f"The job in {folder.path} is finished.")
            return ADAPTATION.read(folder.result)

        labels = hold_out(job.protocol, job.extractor, job.minutes) if job.protocol else None
        if stored:
            plan = job.kind(**stored["plan"])
        else:
            plan = _plan(job, labels)
            content = {"request": request, "plan": asdict(plan)}
            distributed.on_main(world, lambda: ADAPTATION.write(folder.plan, content))
        say("\n".join(["Chose:", *(f"  {what}: {why}" for what, why in plan.reasons.items())]))
        data = replace(job.data, train=plan.training_set(job.data.train))
        return _carry_out(replace(job, data=data), plan, labels)


def _plan(job: Job, labels: HeldOut | None) -> Plan:
    say("Looking at the images and timing the machine.")
    quiet, seconds = replace(job.extractor, quiet=True), 60 * job.minutes
    images, streamed = job.data.train.at_hand(), isinstance(job.data.train, StreamedTars)
    plan = job.kind.make(
        Setting(job.recipe, job.start, images, streamed, labels, seconds, job.image_size, quiet)
    )
    return distributed.on_main(quiet.world, lambda: plan)  # ranks on unlike cards might differ


def _carry_out(job: Job, plan: Plan, labels: HeldOut | None) -> summary.Result:
    given, trained = summary.NAMES[plan.command]
    rows = [{"model": given, **cost} for cost in plan.costs]
    rows[-1]["model"] = trained
    result: summary.Result = {"command": plan.command, "verdict": "not scored", "tests": {}}
    result |= dict.fromkeys(("metric", "needed", "proof"))
    if not (labels and job.protocol):
        return _finish(job, _train(job, plan, 0), result, rows, rows[-1], plan)

    held, seconds = labels.within(plan.scored_images), _SEARCH_SHARE * 60 * job.minutes
    seen = labels.seen_in(job.data.train, job.extractor, seconds)
    starts, reserve = _score_start(job, plan, held)
    checkpoint = _train(job, plan, reserve)
    say(f"Scoring {summary.TITLES[trained]}.")
    ours = verdict.score(plan.as_scored(load_weights(checkpoint), job.start), held, job.extractor)

    proof = held.facts(job.protocol) | ours.counts | {"in_pretraining_data": seen}
    result |= verdict.judge(ours, starts) | {"metric": held.scored.task.metric, "proof": proof}
    rows = [row | its.scores for row, its in zip(rows, [*starts, ours], strict=True)]
    # A student is wanted for its size, so it is handed over whatever the verdict.
    kept = result["verdict"] == "better" or trained == "student"
    winner = rows[-1 if kept else verdict.best_of(starts)]
    return _finish(job, checkpoint, result, rows, winner, plan)


def _score_start(job: Job, plan: Plan, held: HeldOut) -> tuple[list[verdict.Scored], float]:
    """At each size. Also the seconds that the trained model will take, which has no cache."""
    starts, fitting = [], []
    for cost in plan.costs[:-1]:
        size = tuple(cost["image_size"])
        say("Scoring the {} at {}x{}.".format(summary.NAMES[plan.command][0], *size))
        began = clock.elapsed()
        starts.append(verdict.score(job.start.at(size), held, job.extractor))
        fitting.append(clock.elapsed() - began - _embedding_time(job, held, cost))
    reserve = max(0, *fitting) + _embedding_time(job, held, plan.costs[-1])
    return starts, distributed.slowest(reserve)


def _embedding_time(job: Job, held: HeldOut, cost: Cost) -> float:
    return held.images / cost["images_per_second"] / job.extractor.world.num_processes


def _train(job: Job, plan: Plan, reserve: float) -> Path:
    """Leaves `reserve` seconds of the budget, and returns the last checkpoint."""
    run, budget = RunFolder(job.folder.run), 60 * job.minutes
    minutes = max(_AIM * budget - reserve - _CLOSING_SECONDS, budget / 2) / 60
    if began := distributed.on_main(job.extractor.world, run.latest_checkpoint):
        minutes = read_state(began)["settings"]["train.minutes"]
    config = plan.applied_to(job.recipe, minutes)
    runner.run(config, job.data, deadline=60 * minutes + _OVERTIME * budget)
    return distributed.on_main(job.extractor.world, run.saved_checkpoints)[-1]


def _finish(
    job: Job,
    checkpoint: Path,
    result: summary.Result,
    rows: list[dict[str, Any]],
    winner: dict[str, Any],
    plan: Plan,
) -> summary.Result:
    state = read_state(checkpoint)
    result = result | {
        "winner": winner["model"],
        "start": public_name(job.start.model),
        "models": [row | {"winner": row is winner} for row in rows],
        "choices": plan.reasons,
        "images": len(job.data.train),
        "steps": state["step"],
        "planned_steps": state["settings"]["train.steps"],
        "device": job.extractor.world.device.type,
        "precision": job.extractor.precision,
        "budget_minutes": job.minutes,
        "minutes": clock.elapsed() / 60,
    }

    def write() -> summary.Result:
        from sslvit.adapting import report  # matplotlib is slow to import

        if winner["model"] == "start":
            model, descent = job.start.at(tuple(winner["image_size"])), descent_of(job.start.model)
        else:
            model = plan.as_scored(load_weights(checkpoint), job.start)
            descent = descent_of(checkpoint)
        if job.folder.model.exists():  # of an attempt that was killed before its result
            storage.remove_folder(job.folder.model)
        stage = f"The verdict of `sslvit {plan.command}`: {summary.headline(result)}"
        saving.save(model, job.folder.model, [*descent, stage])
        report.write(result, job.folder.report)
        ADAPTATION.write(job.folder.result, result)
        return ADAPTATION.read(job.folder.result)

    return distributed.on_main(job.extractor.world, write)
