"""Training from Python: a recipe as it is, or a job that plans its own within a budget."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from sslvit.api.opening import (
    PRETRAINED,
    ImageSize,
    as_options,
    open_split,
    start_ranks,
    with_shared_arguments,
)
from sslvit.data.labels.attach import with_groups
from sslvit.data.labels.options import LabelKeywords
from sslvit.data.sources.opening import Data, open_data
from sslvit.data.sources.source import Source
from sslvit.errors import require
from sslvit.evaluation import probing
from sslvit.evaluation.eval_split import EvalSplit
from sslvit.evaluation.labels import check_mask_classes
from sslvit.features import fitting
from sslvit.features.extraction import SMALLER_JOB
from sslvit.jobs.adapt import AdaptJob
from sslvit.jobs.base import Job
from sslvit.jobs.distill import DistillJob
from sslvit.jobs.fit.folder import FitFolder
from sslvit.jobs.fit.job import FitJob, SmallFitJob, student_recipe
from sslvit.jobs.fit.mask_survey import by_rarest_class
from sslvit.jobs.fit.masks import MaskFitJob, MaskFitRunner
from sslvit.jobs.fit.runner import FitRunner
from sslvit.jobs.folder import JobFolder
from sslvit.jobs.label_free import LabelFreeRunner
from sslvit.jobs.pretrained import Pretrained
from sslvit.jobs.profiling import Profiler
from sslvit.jobs.runner import JobSettings
from sslvit.run import runner
from sslvit.run.config import load_config
from sslvit.run.datasets import Datasets, open_unlabelled
from sslvit.runtime import clock, faults
from sslvit.runtime.console import quiet, say
from sslvit.runtime.storage import Json

_LEAST_IMAGES = 8


@faults.explained_paths()
def train(config: str | Path, overrides: Iterable[str] = ()) -> Path:
    """Run or resume a recipe, and return its run folder.

    Args:
        config: A YAML file, or the name of a shipped recipe such as "mae_vit_b".
        overrides: Settings as on the command line, such as `["data.train=shards", "seed=1"]`.
    """
    return runner.run(load_config(config, overrides))


@with_shared_arguments
def fit(
    data: Data,
    labelled: Data | None = None,
    val: Data | None = None,
    *,
    start: str | Path = PRETRAINED,
    minutes: float = 20,
    image_size: ImageSize = None,
    small: bool = False,
    out: str | Path = "runs/fit",
    bands: Sequence[int] | None = None,
    metric: str | None = None,
    keep_leaks: bool = False,
    seed: int = 0,
    **label_options: Unpack[LabelKeywords],
) -> Json:
    """Run or resume `sslvit fit`, and return its `result.json`.

    Args:
        labelled: The images to learn from, if they are not those of `data` that have a label.
        val: Other labelled images, which only test the models. Without them, folds do.
        start: The pretrained model, which the command calls `--from`.
        image_size: The size to fine-tune at, in pixels. By default the images and budget decide.
        small: Whether to distil the result, on all of `data`, into a model of under 2M parameters.
        out: The job's folder, in which `model` predicts.
    """
    settings = JobSettings(minutes, image_size, metric, keep_leaks, any(label_options.values()))
    job = SmallFitJob() if small else FitJob()
    return _run(job, data, labelled, val, start, out, bands, seed, settings, label_options)


@with_shared_arguments
def adapt(
    data: Data,
    labelled: Data | None = None,
    val: Data | None = None,
    *,
    start: str | Path = PRETRAINED,
    minutes: float = 20,
    image_size: ImageSize = None,
    out: str | Path = "runs/adapt",
    bands: Sequence[int] | None = None,
    metric: str | None = None,
    keep_leaks: bool = False,
    seed: int = 0,
    **label_options: Unpack[LabelKeywords],
) -> Json:
    """Run or resume `sslvit adapt`, and return its `result.json`.

    Args:
        start: The pretrained model, which the command calls `--from`.
        image_size: The size to train at, in pixels. By default the images and budget decide.
        out: The job's folder, in which `model` is the winner.
    """
    settings = JobSettings(minutes, image_size, metric, keep_leaks, any(label_options.values()))
    return _run(AdaptJob(), data, labelled, val, start, out, bands, seed, settings, label_options)


@with_shared_arguments
def distill(
    data: Data,
    labelled: Data | None = None,
    val: Data | None = None,
    *,
    start: str | Path = PRETRAINED,
    student: str | Path = "vit",
    minutes: float = 20,
    image_size: ImageSize = None,
    out: str | Path = "runs/distill",
    bands: Sequence[int] | None = None,
    metric: str | None = None,
    keep_leaks: bool = False,
    seed: int = 0,
    **label_options: Unpack[LabelKeywords],
) -> Json:
    """Run or resume `sslvit distill`, and return its `result.json`.

    Args:
        start: The teacher, which the command calls `--from`.
        student: "vit" or "swin", built to suit the images; an architecture of timm's; or a model.
        image_size: The student's, in pixels. By default the images and budget decide.
        out: The job's folder, in which `model` is the student.
    """
    settings = JobSettings(minutes, image_size, metric, keep_leaks, any(label_options.values()))
    return _run(
        DistillJob(str(student)),
        data,
        labelled,
        val,
        start,
        out,
        bands,
        seed,
        settings,
        label_options,
    )


@clock.running()
@faults.explained(SMALLER_JOB)
@faults.explained_paths()
def _run(
    job: Job,
    data: Data,
    labelled: Data | None,
    val: Data | None,
    model: str | Path,
    out: str | Path,
    bands: Sequence[int] | None,
    seed: int,
    settings: JobSettings,
    keywords: LabelKeywords,
) -> Json:
    require(str(out), "--out is empty. Name a folder.")
    path, chosen, fits = Path(out).expanduser(), tuple(bands or ()) or None, isinstance(job, FitJob)
    with start_ranks("auto", None) as extractor:
        overrides = [f"output_dir={JobFolder(path).run}", f"seed={seed}"]
        overrides += [f"data.bands={list(bands)}"] if bands else []
        recipe = job.recipe(str(model), overrides)
        # Beside --labelled, only a student reads all of DATA, so that may be a stream.
        reader = student_recipe(recipe, str(model)) if fits and labelled is not None else recipe
        sets = open_unlabelled(reader, data)
        images = sets.train.preview()
        require(
            len(images) >= _LEAST_IMAGES,
            f"{images.name} has {len(images)} images, and sslvit {job.name} needs "
            f"{_LEAST_IMAGES} or more. Give all that you have as DATA, with or without labels. "
            "Cut large scenes with sslvit pack --tile.",
        )
        split = None
        if fits or _gives_labels(images, labelled, val, keywords):
            split = _open_labels(sets, labelled, val, keywords, seed, settings.metric)
            if fits:
                job, split = _for_fit(job, split)
                recipe = job.recipe(str(model), overrides)
        with quiet():  # of resized positions
            loaded = job.load(model)
        pretrained = Pretrained(model, loaded, images, chosen, sets.legacy)
        for part in filter(None, (split.train, split.val) if split else ()):
            fitting.check_second_dataset(pretrained.own.spec, images, part.source)
    recipe = replace(recipe, data=replace(recipe.data, train=sets.train.name))
    extractor = extractor.with_safe_precision([pretrained.own], images)
    profiler = Profiler(recipe, pretrained, sets.train, split, extractor)
    if fits:
        kind = MaskFitRunner if isinstance(job, MaskFitJob) else FitRunner
        return kind(job, profiler, sets, FitFolder(path), settings).run()
    return LabelFreeRunner(job, profiler, sets, JobFolder(path), settings).run()


def _gives_labels(
    data: Source, labelled: Data | None, val: Data | None, keywords: LabelKeywords
) -> bool:
    """Return whether there are labels to score by. DATA's subfolders may be dates, not classes."""
    if labelled is None and val is None and not any(keywords.values()):
        own = " If the classes of DATA are real ones, give it as --labelled too."
        say(f"Without --labels or --labelled, nothing is scored.{own * (len(data.classes) > 1)}")
        return False
    has_labels = labelled is not None or any(keywords.values()) or data.targets().names
    require(has_labels, "--val needs labels to learn from: --labels or --labelled.")
    return True


def _open_labels(
    sets: Datasets,
    labelled: Data | None,
    val: Data | None,
    keywords: LabelKeywords,
    seed: int,
    metric: str | None,
) -> EvalSplit:
    data = sets.train.preview()
    known = data if labelled is None else open_data(labelled, "--labelled", sets.listing)
    split = open_split(known, val, keywords, seed, metric, listing=sets.listing)
    probing.check(split, "linear")
    has_groups = any(part.source.groups() for part in filter(None, (split.train, split.val)))
    if has_groups and known is not data:  # so that a scored patient's other images are known
        split = replace(split, whole=with_groups(data, as_options(keywords)))
    return split


def _for_fit(asked: Job, split: EvalSplit) -> tuple[Job, EvalSplit]:
    """Return the job that suits the labels, and those as it takes them, or refuse them."""
    train = split.train
    require(
        len(train) >= _LEAST_IMAGES,
        f"{len(train)} images of {train.source.name} have a label, and sslvit fit needs "
        f"{_LEAST_IMAGES} or more.",
    )
    if not train.task.dense:
        return asked, split
    require(not isinstance(asked, SmallFitJob), "--small does not take masks. Leave it out.")
    check_mask_classes(train, split.val)
    val = split.val and by_rarest_class(split.val)
    return MaskFitJob(), replace(split, train=by_rarest_class(train), val=val)
