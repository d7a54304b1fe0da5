"""The runs of `sslvit fit`: each fold's and a last one, on the labels and then on the pool."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.data.loading.order import Ints
from sslvit.data.sources.source import Subset
from sslvit.errors import require
from sslvit.evaluation import leaks
from sslvit.evaluation.labels import Labelled
from sslvit.interchange.provenance import provenance_of
from sslvit.interchange.tensors import read_tensors, write_tensors
from sslvit.jobs.fit import heads, pool
from sslvit.jobs.fit.comparison import Answers, judge, may_keep
from sslvit.jobs.fit.folder import FitFolder, write_model
from sslvit.jobs.fit.labels import FoldedLabels
from sslvit.jobs.fit.plan import LEAST_LEFT, FitPlan, PoolPlan
from sslvit.jobs.planning import ModelCost
from sslvit.jobs.result import HEAD, PoolGain
from sslvit.jobs.runner import OVERTIME, JobRunner, trained_model
from sslvit.run import runner
from sslvit.run.budget import Limits
from sslvit.run.config import RunConfig
from sslvit.run.datasets import Datasets
from sslvit.runtime import clock, distributed, storage
from sslvit.runtime.console import quiet, say, warn
from sslvit.runtime.run_folder import read_state

_LAST_RUN_SECONDS = 6  # for its report, and to average and save the models
_TRIAL_SECONDS = 5  # which only the first run spends
_UNWATCHED = {"train.report": False, "train.monitor_images": 0, "train.trackers": []}


@dataclass(frozen=True)
class FoldedTraining:
    job: JobRunner[FoldedLabels]
    folder: FitFolder

    def fine_tune(self, plan: FitPlan, labels: FoldedLabels) -> None:
        """Take all runs on the labels. The first is timed, and sets the epochs of the others."""
        job, parts = self.job, labels.parts
        shares = [len(part) / len(labels.train) for part in parts]
        recipes = [*map(self.recipe, range(1, len(parts))), self.recipe(None)]
        end = job.end(self.scoring_seconds(plan.trained, labels) + _LAST_RUN_SECONDS)
        end -= job.seconds - plan.seconds

        def announced(run: int) -> Datasets:
            part = parts[run]
            say(f"Run {run + 1} of {len(parts)}: fine-tuning on {len(part):,} labels.")
            return Datasets(part.source, part, None, listing=job.data.listing)

        now = distributed.max_seconds(clock.elapsed()) + _TRIAL_SECONDS
        first_end, most = now + max(end - now, 1) * shares[0] / sum(shares), plan.most_steps or 0
        shorter, data = replace(plan, most_steps=math.ceil(shares[0] * most)), announced(0)
        with quiet(keep_progress=True):
            job.train_until(first_end, shorter, recipes[0], data)
        first = read_state(job.last_checkpoint(recipes[0].folder.path))
        steps = min(round(first["settings"]["train.steps"] / shares[0]), most)
        limits = Limits(plan.least_steps, deadline=end + OVERTIME * job.seconds)
        for run in range(1, len(parts)):
            recipe = recipes[run].with_settings({"train.steps": math.ceil(shares[run] * steps)})
            data = announced(run)
            with quiet(keep_progress=True):
                runner.run(plan.applied_to(recipe, None), data, limits=limits)

        checkpoints = [job.last_checkpoint(recipe.folder.path) for recipe in recipes]
        self._write(self.folder.finetuned, checkpoints, labels, lambda: heads.averaged(checkpoints))

    def self_train(self, plan: PoolPlan, labels: FoldedLabels) -> None:
        """Let each run's model label the pool and then learn it, unless there is too little."""
        job, data, finetuned = self.job, self.job.grouped(), self.folder.finetuned
        samples = self.choose_pool(plan.images, labels)
        if len(samples) < LEAST_LEFT:
            return
        teachers = [job.last_checkpoint(self.recipe(k + 1).folder.path) for k in labels.folds]
        now = distributed.max_seconds(clock.elapsed())
        scoring = self.scoring_seconds(plan.trained, labels) * (2 if labels.val else 1)
        left = max(job.end(scoring + _LAST_RUN_SECONDS) - now, 1)
        ends = [now + left * share for share in accumulate(plan.time_shares(len(teachers)))]

        checkpoints, runs = [], zip([*teachers, finetuned], labels.parts, strict=True)
        for run, (teacher, part) in enumerate(runs):
            own, name = samples, "all"
            if run in labels.folds:
                # The held-out patients' other images would make them look too easy.
                held = labels.train.subset(np.flatnonzero(labels.fold_of == run))
                apart = ~leaks.in_groups_of(held.source, Subset(data, samples))
                own, name = pool.thinned(samples[apart], plan.fold_images), f"fold-{run + 1}"
            say(f"Run {run + 1} of {len(ends)}: self-training on {len(own):,} unlabelled images.")
            images = pool.training_set(part, data, self._pseudo_labels(name, teacher, part, own))
            recipe = self.starting_from(teacher, self.recipe(f"pool-{name}"))
            with quiet(keep_progress=True):
                sets = Datasets(images, part, None, listing=job.data.listing)
                job.train_until(ends[run], plan, recipe, sets)
            checkpoints.append(job.last_checkpoint(recipe.folder.path))

        def last() -> tuple[Backbone, list[str]]:
            steps, learned = read_state(checkpoints[-1])["step"], len(self.samples("all"))
            stage = f"Self-trained for {steps:,} steps, on pseudo-labels of {learned:,} images."
            return trained_model(checkpoints[-1]), [*provenance_of(finetuned), stage]

        self._write(self.folder.selftrained, checkpoints, labels, last)

    def gain(self, alone: Answers, with_pool: Answers, labels: FoldedLabels) -> PoolGain:
        test = judge(with_pool, [alone], labels).tests[HEAD]
        counts = self.job.on_main(lambda: [len(self.samples(name)) for name in ("images", "all")])
        return PoolGain(counts[0], counts[1], test.start, test.trained, test.p, may_keep(test))

    def without_pool_leaks(self, labels: FoldedLabels) -> FoldedLabels:
        """Leave out the val images that are in the pool, as those of a later --val may be."""
        if not (labels.val and self.job.on_main(self.folder.pool_file("images").exists)):
            return labels
        samples = self.job.on_main(lambda: self.samples("images"))
        if len(samples) < LEAST_LEFT:
            return labels
        seen = Subset(self.job.grouped(), samples)
        val, found = leaks.remove_leaks(seen, labels.val, self.job.extractor)
        require(
            val,
            f"The model in {self.folder.path} has learned every image of --val, or its group, as "
            "an unlabelled one. Choose another --out, in which they stay out of the pool.",
        )
        left_out = labels.found.left_out + found.left_out
        return replace(labels, val=val, found=replace(labels.found, left_out=left_out))

    def scoring_seconds(self, cost: ModelCost, labels: FoldedLabels) -> float:
        """Return the time that a trained model takes to see the held-out images and val."""
        each = self.job.seconds_per_image(cost, labels.scored.source)
        return distributed.max_seconds((len(labels.held_out) + len(labels.val or ())) * each)

    def choose_pool(self, count: int, labels: FoldedLabels) -> Ints:
        split = self.job.profiler.split
        assert split

        def choose() -> dict[str, Tensor]:
            val = split.val.source if split.val else None  # all of it, even if only some is scored
            data, extractor = self.job.grouped(), self.job.extractor
            if (val or labels.train.source).groups() and not data.groups():
                warn(
                    f"The labels have groups and {data.name} has none. If it holds other images of "
                    "the scored groups, the score is too high: add its images to the table."
                )
            samples = pool.choose(data, count, labels.train.source, val, extractor)
            return {"samples": torch.from_numpy(samples)}

        return self.stored("images", choose)["samples"].numpy()

    def _pseudo_labels(
        self, name: str, teacher: Path, train: Labelled, samples: Ints
    ) -> pool.PseudoLabels:
        def spread() -> dict[str, Tensor]:
            model, data = trained_model(teacher), self.job.data.train
            return pool.pseudo_labels(model, train, data, samples, self.job.extractor)._asdict()

        return pool.PseudoLabels(**self.stored(name, spread))

    def stored(self, name: str, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Compute it only once, so that a run resumes on the very same images and labels."""
        path = self.folder.pool_file(name)

        def write(tensors: dict[str, Tensor]) -> None:
            storage.make_folder(path.parent)
            with storage.new_file(path) as partial:
                write_tensors(partial, tensors)

        if not self.job.on_main(path.exists):
            tensors = compute()
            self.job.on_main(lambda: write(tensors))
        return self.job.on_main(lambda: {k: t.clone() for k, t in read_tensors(path).items()})

    def samples(self, name: str) -> Ints:
        return read_tensors(self.folder.pool_file(name))["samples"].numpy()

    def _write(
        self,
        path: Path,
        checkpoints: list[Path],
        labels: FoldedLabels,
        build: Callable[[], tuple[Backbone, list[str]]],
    ) -> None:
        """Write the model that `build` gives, calibrated by the folds' `checkpoints`."""
        logits = heads.held_out_logits(checkpoints, labels, self.job.extractor)
        temperature = labels.train.task.temperature(logits, labels.held_out.labels)

        def write() -> None:
            model, provenance = build()
            model.temperature = heads.temperature_after(temperature, labels)
            write_model(path, model, provenance, logits / temperature)

        self.job.on_main(write)

    def starting_from(self, teacher: Path, recipe: RunConfig) -> RunConfig:
        """Return the recipe with those weights, by the path that any begun run has stored."""
        began = self.job.on_main(recipe.folder.latest_checkpoint)
        weights = read_state(began)["settings"]["backbone.weights"] if began else str(teacher)
        return recipe.with_settings({"backbone.weights": weights})

    def recipe(self, name: int | str | None) -> RunConfig:
        """Return the recipe of a run in `folds`, or of the last on the labels, which reports."""
        profiler = self.job.profiler
        assert profiler.split
        settings = {"data.train": profiler.split.train.source.name, "train.keep_checkpoints": 1}
        recipe = profiler.recipe.with_settings(settings)
        if name is None:
            return recipe
        folder = self.folder.folds / str(name)
        return replace(recipe.with_settings(_UNWATCHED), output_dir=str(folder))
